"""The Laplace approximation, from a Fisher matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts import penalties
from jaxconcepts._core import (
    Array,
    ArrayLike,
    Model,
    PyTree,
    as_float,
    as_float_tree,
    cast_like,
    compiled,
    is_none,
    nan_unless,
    positive,
    precise,
    refuse_if,
    with_auto_axes,
)
from jaxconcepts._core.numerics import nonzero
from jaxconcepts._network import INTERACTION, compared
from jaxconcepts.gradients import inverse_of
from jaxconcepts.inference._posterior._evidence import best_precision, curvatures_of, occam_penalty
from jaxconcepts.inference._posterior._linearised import OutputDistribution, traced_outputs
from jaxconcepts.inference._precision import in_data_precision
from jaxconcepts.likelihoods import Bernoulli, Binomial, Likelihood
from jaxconcepts.matrices import (
    CLASSES,
    INDEPENDENT_LABELS,
    StoredMatrix,
    decomposed,
    mask_of,
    template_of,
    total_count,
    without_frozen,
)

ROUNDING = (
    "the posterior rests on eigenvalues of the matrix that rounding has destroyed; centre and scale the "
    "inputs, raise prior_precision, or work in 64 bits, as `inference.posterior` does with float64 NumPy "
    "data"
)


class Laplace(NamedTuple):
    """The posterior `N(params, Σ)` with `Σ = (nF + τI)⁻¹`, where τ is `prior_precision`.

    Leaves that the matrix's mask has frozen are in `params` too, and have no variance.
    """

    matrix: StoredMatrix
    params: PyTree
    prior_precision: Array
    dispersion: PyTree = None
    """The noise that `posterior` has estimated, shaped like the likelihood. A Gaussian's is its variance."""

    def sample(self, key: Array) -> PyTree:
        """One draw of the parameters. For several, `vmap` over keys."""
        return self._in_own_precision(_sample, key)

    def predict(self, model: Model, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """The mean and the variance `diag(JΣJᵀ)` of the linearised model's outputs, each shaped like them.

        The variance leaves out the likelihood's own noise. A model whose examples interact is refused.
        """
        mean, variance, interacts, lost = self._in_own_precision(
            functools.partial(_predict, model=model), inputs=inputs
        )
        refuse_if(interacts, INTERACTION)
        refuse_if(lost, ROUNDING)
        return mean, variance

    def sample_outputs(self, key: Array, model: Model, inputs: PyTree) -> PyTree:
        """One draw of the linearised model, at all the inputs. For several, `vmap` over keys."""
        return self._in_own_precision(functools.partial(_sample_outputs, model=model), key, inputs=inputs)

    def probabilities(
        self, key: Array, model: Model, inputs: PyTree, *, likelihood: Likelihood | None = None
    ) -> Array:
        """The mean class probabilities of at least 512 draws of the linearised model, which gives one array.

        They come from a sigmoid if the `likelihood`, by default the matrix's, is a Bernoulli or a binomial,
        and otherwise from a softmax over the last axis.
        """
        assumed = getattr(self.matrix, "assumed", None) or {}
        if likelihood is None and {CLASSES, INDEPENDENT_LABELS} <= set(assumed):
            raise ValueError("likelihood must be given for a posterior with heads of both kinds, got None")
        each = (
            INDEPENDENT_LABELS in assumed
            if likelihood is None
            else isinstance(likelihood, Bernoulli | Binomial)
        )
        return self._in_own_precision(
            functools.partial(_probabilities, model=model, each=each), key, inputs=inputs
        )

    def log_evidence(self, log_likelihood: ArrayLike) -> Array:
        """`log p(data) ≈ log_likelihood − ½τ‖θ‖² − ½ log det(I + nF/τ)`.

        `log_likelihood` is the scalar sum over all observations at `params`, such as `−n · risk.nll(…)`.
        """
        return self._in_own_precision(_log_evidence, log_likelihood)

    def _in_own_precision(self, function: Callable[..., Any], *args: Any, **data: Any) -> Any:
        """A posterior that was made in 64 bits goes on in them, whatever JAX's setting."""
        return in_data_precision(
            lambda cast: function(cast(self), *args, **cast(data)), self.matrix, (args, data)
        )


def laplace(matrix: StoredMatrix, params: PyTree, prior_precision: ArrayLike | None = None) -> Laplace:
    """The Laplace approximation to the posterior, under the prior `N(0, I/τ)`.

    It is exact for a linear model with Gaussian noise, a dense matrix and `params` at the posterior's mode.

    Args:
        matrix: The Fisher of all the training data at `params`, in any stored structure. Its likelihood must
            know its noise.
        params: The trained parameters, frozen ones included.
        prior_precision: τ, a positive scalar. By default it maximises `log_evidence` with `params` held
            fixed, solving `τ‖θ‖² = Σ nλ/(nλ + τ)` over the eigenvalues λ of the Fisher. For a neural
            classifier, choose it on held-out data with `posterior`.

    Examples:
        >>> model, params, inputs = jnp.multiply, jnp.array(2.0), jnp.ones(3)
        >>> matrix = jc.fisher.dense(model, jc.likelihoods.gaussian(1.0), params, (inputs, None))
        >>> mean, variance = jc.inference.laplace(matrix, params, 1.0).predict(model, [1.0, 4.0])
        >>> print(mean, variance.round(4))
        [2. 8.] [0.25 4.  ]
    """
    if not hasattr(matrix, "eigenvalues"):
        raise ValueError(
            "matrix must be a stored Fisher (dense, low_rank, diagonal, kfac or ekfac), got "
            f"{type(matrix).__name__}"
        )
    total_count(matrix)
    mask_of(matrix, params)
    check_prior(prior_precision)
    params, precision, lost = in_data_precision(
        lambda _: _prior(matrix, params, prior_precision), matrix, params
    )
    refuse_if(lost, ROUNDING)
    return Laplace(matrix, params, precision)


def check_prior(precision: ArrayLike | None) -> None:
    """Refuse a wrong number before any work is done. A wrong array gives NaN."""
    if isinstance(precision, int | float) and not 0 < precision < math.inf:
        raise ValueError(f"prior_precision must be positive and finite, got {precision!r}")


@compiled()
def squared_norm(matrix: Any, params: PyTree) -> Array:
    """Of the leaves that count."""
    return penalties.l2(without_frozen(params, template_of(matrix)))


@precise()
def is_destroyed(matrix: Any, precision: Array) -> Array:
    return inverse_of(matrix, precision / nonzero(matrix.num_observations)).is_destroyed()


@precise()
def _prior(matrix: Any, params: PyTree, precision: Any) -> tuple[PyTree, Array, Array]:
    def as_floats(like: Any, leaf: Any) -> Any:
        return leaf if like is None else cast_like(as_float_tree("params", leaf), leaf)

    params = jax.tree.map(as_floats, template_of(matrix), params, is_leaf=is_none)
    spectral = decomposed(matrix)
    if precision is None:
        precision = best_precision(curvatures_of(spectral), squared_norm(matrix, params))
    precision, allowed = positive("prior_precision", precision)
    lost = is_destroyed(spectral, precision)
    return params, nan_unless(allowed & ~lost, precision), lost


@compiled()
def _sample(posterior: Laplace, key: Array) -> PyTree:
    count = nonzero(posterior.matrix.num_observations)  # Without data the posterior is the prior.
    noise = posterior.matrix.sample(key, damping=posterior.prior_precision / count)

    def moved(z: Array | None, mean: Any) -> Any:
        return mean if z is None else cast_like(mean + z / jnp.sqrt(count), mean)

    return jax.tree.map(moved, noise, posterior.params, is_leaf=is_none)


@compiled()
def _log_evidence(posterior: Laplace, log_likelihood: ArrayLike) -> Array:
    fit, (matrix, params, precision, _) = as_float("log_likelihood", log_likelihood), posterior
    if fit.ndim:
        raise ValueError(f"log_likelihood must be a scalar, the sum over observations, got {fit.shape}")
    return fit - occam_penalty(curvatures_of(matrix), squared_norm(matrix, params), precision)


def distribution_of(posterior: Laplace, model: Any) -> OutputDistribution:
    count = nonzero(posterior.matrix.num_observations)
    return OutputDistribution(model, posterior.matrix, count, posterior.prior_precision)


@precise("model")
def _predict(posterior: Laplace, model: Model, inputs: PyTree) -> tuple[PyTree, PyTree, Any, Array]:
    def run(posterior: Laplace, model: Model, inputs: PyTree) -> tuple[PyTree, PyTree, Any, Array]:
        traced, structure = traced_outputs(model, *posterior[:2], inputs)
        traced = compared(traced)
        mean, variance, lost = distribution_of(posterior, traced).moments()
        return structure.unflatten(mean), structure.unflatten(variance), traced.interacts, lost

    return with_auto_axes(run, posterior, model, inputs)


@precise("model")
def _sample_outputs(posterior: Laplace, key: Array, model: Model, inputs: PyTree) -> PyTree:
    def run(posterior: Laplace, key: Array, model: Model, inputs: PyTree) -> PyTree:
        traced, structure = traced_outputs(model, *posterior[:2], inputs)
        return structure.unflatten(distribution_of(posterior, traced).draw(key))

    return with_auto_axes(run, posterior, key, model, inputs)


@precise("model")
def _probabilities(posterior: Laplace, key: Array, model: Model, inputs: PyTree, each: bool) -> Array:
    def run(posterior: Laplace, key: Array, model: Model, inputs: PyTree) -> Array:
        traced, structure = traced_outputs(model, *posterior[:2], inputs)
        if not jax.tree_util.treedef_is_leaf(structure):
            raise ValueError(
                f"model must return one array of logits, got {structure}; pick the head in a lambda"
            )
        link = jax.nn.log_sigmoid if each or traced.shapes[0][-1:] in ((), (1,)) else jax.nn.log_softmax
        return jnp.exp(
            distribution_of(posterior, traced).log_mean_exp(key, lambda outputs, _: link(outputs[0]))
        )

    return with_auto_axes(run, posterior, key, model, inputs)

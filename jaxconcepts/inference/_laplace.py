"""A Gaussian posterior around trained parameters."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts import fisher, penalties
from jaxconcepts._core import (
    Array,
    ArrayLike,
    Model,
    PyTree,
    as_float,
    as_float_tree,
    cast_like,
    check_like,
    compiled,
    count_examples,
    nan_unless,
    positive,
    with_auto_axes,
)

_GRADIENT_ENTRIES_AT_ONCE = 2**22
_MOST_GRADIENTS_AT_ONCE = 256


class Laplace(NamedTuple):
    """The posterior `N(params, Σ)` with `Σ = (nF + τI)⁻¹`, where τ is `prior_precision`."""

    matrix: fisher.StoredMatrix
    params: PyTree
    prior_precision: Array

    @compiled()
    def sample(self, key: Array) -> PyTree:
        """One draw of the parameters. For several, `vmap` over keys."""
        count = _count(self.matrix)
        noise = self.matrix.sample(key, damping=self.prior_precision / count)
        return jax.tree.map(lambda mean, z: cast_like(mean + z / jnp.sqrt(count), mean), self.params, noise)

    @compiled("model")
    def predict(self, model: Model, inputs: PyTree) -> tuple[Array, Array]:
        """The mean and the variance `diag(JΣJᵀ)` of the linearised model's outputs, each shaped like them.

        The variance leaves out the likelihood's own noise. Each example goes through the model alone, so use
        its evaluation mode. An output costs a backward pass and a solve; working memory is bounded.
        """
        with jax.default_matmul_precision("highest"):
            return with_auto_axes(lambda *args: _predict(model, *args), self, inputs)

    @compiled()
    def log_evidence(self, log_likelihood: ArrayLike) -> Array:
        """`log p(data) ≈ log_likelihood − ½τ‖θ‖² − ½ log det(I + nF/τ)`.

        `log_likelihood` is the scalar sum over all observations at `params`, such as `−n · risk.nll(…)`.
        """
        fit = as_float("log_likelihood", log_likelihood)
        if fit.ndim:
            raise ValueError(f"log_likelihood must be a scalar, the sum over observations, got {fit.shape}")
        # Not `logdet`, from which P·log τ would have to cancel.
        volume = jnp.sum(jnp.log1p(_curvatures(self.matrix) / self.prior_precision))
        return fit - (self.prior_precision * penalties.l2(self.params) + volume) / 2


@compiled("prior_precision")
def laplace(matrix: fisher.StoredMatrix, params: PyTree, prior_precision: ArrayLike | None = None) -> Laplace:
    """The Laplace approximation to the posterior, under the prior `N(0, I/τ)`.

    It is exact for a linear model with Gaussian noise, a dense matrix and `params` at the posterior's mode.

    Args:
        matrix: The Fisher of all the training data at `params`: dense, diagonal, kfac or ekfac.
        params: The trained parameters.
        prior_precision: τ, a positive scalar. By default it maximises `log_evidence` with `params` held
            fixed, solving `τ‖θ‖² = Σ nλ/(nλ + τ)` over the eigenvalues λ of the Fisher.

    Examples:
        >>> model, params, inputs = jnp.multiply, jnp.array(2.0), jnp.ones(3)
        >>> matrix = jc.fisher.dense(model, jc.likelihoods.gaussian(), params, (inputs, None))
        >>> mean, variance = jc.inference.laplace(matrix, params, 1.0).predict(model, [1.0, 4.0])
        >>> print(mean, variance.round(4))
        [2. 8.] [0.25 4.  ]
    """
    if not hasattr(matrix, "eigenvalues"):
        raise ValueError(
            f"matrix must be a stored Fisher (dense, diagonal, kfac or ekfac), got {type(matrix).__name__}"
        )
    check_like("params", params, "the matrix's parameters", jax.eval_shape(matrix.diagonal))
    params = jax.tree.map(cast_like, as_float_tree("params", params), params)
    if prior_precision is None:
        return Laplace(matrix, params, _best_precision(_curvatures(matrix), penalties.l2(params)))
    precision, allowed = positive("prior_precision", prior_precision)
    return Laplace(matrix, params, nan_unless(allowed, precision))


def _count(matrix: fisher.StoredMatrix) -> Array:
    """n, or 1 for the zero matrix of no data, whose posterior is the prior."""
    return jnp.where(matrix.num_observations == 0, 1, matrix.num_observations)


def _curvatures(matrix: fisher.StoredMatrix) -> Array:
    return matrix.num_observations * matrix.eigenvalues()


def _best_precision(curvatures: Array, squared_norm: Array) -> Array:
    """MacKay's fixed point, in `t = log τ`. Without weights or curvature it runs off, and is cut short."""
    limit = math.log(jnp.finfo(curvatures.dtype).max) / 2

    def improve(_: int, t: Array) -> Array:
        well_determined = jnp.sum(curvatures / (curvatures + jnp.exp(t)))
        excess = t + jnp.log(squared_norm) - jnp.log(well_determined)
        # The slope of `excess` lies between 1 and 2, so each step leaves at most a third of the error.
        flat = (squared_norm == 0) & (well_determined == 0)
        return jnp.clip(t - jnp.where(flat, 0, excess) / 1.5, -limit, limit).astype(t.dtype)

    return jnp.exp(jax.lax.fori_loop(0, 40, improve, jnp.zeros((), curvatures.dtype)))


def _predict(model: Model, posterior: Laplace, inputs: PyTree) -> tuple[Array, Array]:
    matrix, stored, precision = posterior
    params, count, examples = (
        as_float_tree("params", stored),
        _count(matrix),
        count_examples("inputs", inputs),
    )
    outputs = jax.eval_shape(model, stored, inputs)
    if getattr(outputs, "shape", ())[:1] != (examples,):
        raise ValueError(f"model must return one array with {examples} examples along axis 0, got {outputs}")
    if outputs.size == 0:
        empty = as_float("outputs", jnp.zeros(outputs.shape, outputs.dtype))
        return empty, empty
    width = outputs.size // examples

    # Linearising the solve does its factorisation once, outside the loop.
    def damped_solve(vector: PyTree) -> PyTree:
        return matrix.solve(vector, damping=precision / count)

    _, solve = jax.linearize(damped_solve, optax.tree.ones_like(params))

    def output(params: PyTree, index: Array) -> Array:
        example = jax.tree.map(lambda leaf: leaf[index // width][None], inputs)
        result = model(jax.tree.map(cast_like, params, stored), example)
        return as_float("outputs", result).ravel()[index % width]

    def moments(index: Array) -> tuple[Array, Array]:
        mean, gradient = jax.value_and_grad(output)(params, index)
        return mean, jnp.asarray(optax.tree.vdot(gradient, solve(gradient))) / count

    entries = sum(leaf.size for leaf in jax.tree.leaves(params)) + width
    chunk = min(max(_GRADIENT_ENTRIES_AT_ONCE // entries, 1), _MOST_GRADIENTS_AT_ONCE)
    mean, variance = jax.lax.map(moments, jnp.arange(outputs.size), batch_size=chunk)
    return mean.reshape(outputs.shape), variance.reshape(outputs.shape)

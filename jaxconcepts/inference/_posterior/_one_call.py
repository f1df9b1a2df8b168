"""A posterior from a model and its data, with the noise and the prior chosen."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxconcepts import fisher
from jaxconcepts._core import (
    Array,
    ArrayLike,
    Batch,
    Model,
    PyTree,
    as_arrays,
    as_batch,
    check_choice,
    compiled,
    freeze,
    nan_where,
    positive,
    refuse_if,
    static_mask,
    thaw,
    with_auto_axes,
)
from jaxconcepts.fisher.estimators import Exact, Problem
from jaxconcepts.gradients import batches_of
from jaxconcepts.inference._posterior import _scores
from jaxconcepts.inference._posterior._evidence import (
    best_noise,
    best_precision,
    curvatures_of,
    occam_penalty,
)
from jaxconcepts.inference._posterior._laplace import Laplace, is_destroyed, laplace, squared_norm
from jaxconcepts.inference._posterior._search import maximise
from jaxconcepts.inference._precision import in_data_precision
from jaxconcepts.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Likelihood,
    has_exact_fisher,
    has_unknown_dispersion,
    is_likelihood,
)
from jaxconcepts.matrices import decomposed

MAX_AUTO_DENSE = 2048
"""Up to here, decomposing a dense matrix takes about a second."""
MAX_AUTO_EXACT = 32
"""With more outputs than this an example, a Kronecker or diagonal matrix is probed."""

_STRUCTURES = "auto", *(name for name in fisher.STRUCTURES if name != "operator")
_DECADE = math.log(10)
_NEEDS_VALIDATION = (
    "validation must be given for this classifier, got None: it makes too few mistakes on its own data for "
    "the evidence to choose a calibrated prior; pass held-out examples as validation=, or a prior_precision"
)


def posterior(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    data: Any,
    *,
    structure: str = "auto",
    mask: Any = None,
    validation: Any = None,
    prior_precision: ArrayLike | None = None,
    key: Array | None = None,
    **options: Any,
) -> Laplace:
    """The Laplace approximation around trained parameters, in one call.

    A noise that the likelihood leaves open is the one that maximises the evidence, and is the result's
    `dispersion`. So is the prior, unless it is given or there is `validation`. A classifier that has fitted
    its data too well for that is refused. Float64 NumPy data are worked on in 64 bits.

    Args:
        model: `model(params, inputs) -> outputs`. Several outputs add their total information.
        likelihood: The distribution of a target given its outputs.
        params: The trained parameters.
        data: The training data, as a batch or an iterable of batches, which are kept in memory.
        structure: A stored structure of `fisher`. `"auto"` is dense up to 2,048 parameters, and else
            `"ekfac"`.
        mask: As in optax, the leaves that are uncertain, such as the last layer's.
        validation: Held-out data. The prior is then the one whose linearised model predicts them best.
        prior_precision: τ in the prior `N(0, I/τ)`.
        key: For the draws that probe many outputs or score `validation`. The default is a fixed one.
        **options: For `fisher.accumulate`, such as `progress` or `kind`. That is `"exact"` for a whole matrix
            or up to 32 outputs an example, and else `"probed"`.

    Examples:
        >>> x, y = np.array([1.0, 2.0, 3.0, 4.0]), np.array([2.1, 3.9, 6.2, 7.9])
        >>> result = jc.inference.posterior(jnp.multiply, jc.likelihoods.gaussian(), 2.0, (x, y))
        >>> mean, variance = result.predict(jnp.multiply, [10.0])
        >>> print(f"{mean[0]:.1f} ± {variance[0] ** 0.5:.2f}, noise {result.dispersion**0.5:.2f}")
        20.0 ± 0.28, noise 0.15
    """
    check_choice("structure", structure, _STRUCTURES)
    if prior_precision is not None and validation is not None:
        raise ValueError("validation chooses the prior, so prior_precision must be None with it, got both")
    if isinstance(prior_precision, int | float):
        positive("prior_precision", prior_precision)
    batches = list(batches_of("data", data, likelihood))
    held_out = None if validation is None else list(batches_of("validation", validation, likelihood))
    if not batches or held_out == []:
        raise ValueError("data and validation must hold at least one batch, got none")
    key = jax.random.key(0) if key is None else key

    def run(cast: Callable[[PyTree], PyTree]) -> Laplace:
        def converted(batches: Sequence[Batch]) -> list[Batch]:
            return [cast(as_batch(batch)) for batch in batches]

        own = cast(as_arrays(params))
        setup = _Setup(
            model, likelihood, own, converted(batches), {"mask": static_mask(mask, own), "key": key} | options
        )
        setup = setup.with_structure(structure)
        given = None if prior_precision is None else as_arrays(prior_precision)
        if held_out is not None:
            given = setup.validated_precision(converted(held_out), key)
        overfits = setup.overfits() if given is None else jnp.array(False)
        refuse_if(overfits, _NEEDS_VALIDATION)
        fitted = setup.fitted(given)
        fitted = fitted._replace(prior_precision=nan_where(overfits, fitted.prior_precision))
        return laplace(*fitted[:3])._replace(dispersion=fitted.dispersion)

    return in_data_precision(run, batches, (params, held_out, prior_precision))


@dataclasses.dataclass(frozen=True)
class _Setup:
    """A model with its training data."""

    model: Any
    likelihood: Any
    params: PyTree
    batches: Sequence[Batch]
    options: dict[str, Any]
    structure: str = "auto"
    size: int = 0
    """How many parameters count."""

    def with_structure(self, structure: str) -> "_Setup":
        """With the structure and the kind of its matrix settled."""
        size, outputs = _sizes(
            self.model, self.likelihood, self.params, self.batches[0], self.options["mask"]
        )
        if structure == "auto":
            structure = "dense" if size <= MAX_AUTO_DENSE else "ekfac"
        is_cheap = outputs <= MAX_AUTO_EXACT or structure in ("dense", "low_rank")
        kind = (
            ("exact" if is_cheap else "probed")
            if all(map(has_exact_fisher, self._likelihoods))
            else "sampled"
        )
        return dataclasses.replace(
            self, structure=structure, size=size, options={"kind": kind} | self.options
        )

    def fitted(self, precision: Array | None) -> Laplace:
        """The posterior whose noise, and prior unless it is given, maximise the evidence."""
        unknown = sum(map(has_unknown_dispersion, self._likelihoods))
        if not unknown:
            return self._with_prior(self._unit_matrix, precision, [])
        if self._is_one_gaussian:
            variance, precision = best_noise(*self._spectrum, *self._residuals, precision)
            return self._with_prior(_scaled(self._unit_matrix, 1 / variance), precision, [variance])

        # Any other matrix depends on its noise in its own way, and is built anew for each trial.
        def log_evidence(index: int, logs: Array, own: Array) -> Array:
            dispersions = list(jnp.exp(logs.at[index].set(own)))
            matrix, params, prior, _ = self._with_prior(self._matrix(dispersions), precision, dispersions)
            penalty = occam_penalty(curvatures_of(matrix), squared_norm(matrix, params), prior)
            return self._total(_scores.log_likelihood, dispersions) - penalty

        def log_likelihood(index: int, own: Array) -> Array:
            return self._total(_scores.log_likelihood, list(jnp.ones(unknown).at[index].set(jnp.exp(own))))

        wide, near = _DECADE * jnp.arange(-16.0, 17, 2), jnp.arange(-1.0, 4)
        logs = jnp.stack([maximise(functools.partial(log_likelihood, i), wide, 12) for i in range(unknown)])
        for index in list(range(unknown)) * min(unknown, 2):
            logs = logs.at[index].set(
                maximise(functools.partial(log_evidence, index, logs), logs[index] + near, 14)
            )
        return self._with_prior(self._matrix(dispersions := list(jnp.exp(logs))), precision, dispersions)

    def validated_precision(self, batches: Sequence[Batch], key: Array) -> Array:
        """The prior that predicts these batches best, from 10⁻⁴ to 10⁸ times the evidence's."""
        start = self.fitted(None)
        dispersions = jax.tree.leaves(start.dispersion)

        def score(log_precision: Array) -> Array:
            trial, own = start._replace(prior_precision=jnp.exp(log_precision)), dispersions
            if self._is_one_gaussian:
                trial = self.fitted(trial.prior_precision)
                own = jax.tree.leaves(trial.dispersion)
            likelihood = self._likelihood(own)
            total = sum(
                _scores.log_predictive(trial, key, self.model, likelihood, batch) for batch in batches
            )
            return nan_where(is_destroyed(trial.matrix, trial.prior_precision), total)

        return jnp.exp(maximise(score, jnp.log(start.prior_precision) + _DECADE * jnp.arange(-4.0, 9), 6))

    def overfits(self) -> Array:
        """Whether it is a classifier with under two mistakes a parameter, or 5 points from calibrated.

        Then its own data cannot say how sure it should be. A logistic regression on ample data passes.
        """
        if not any(isinstance(own, Bernoulli | Categorical) for own in self._likelihoods):
            return jnp.array(False)
        count, mistakes, expected = self._total(_scores.classifications, [])
        is_few = mistakes < 2 * self.size
        return is_few | (jnp.abs(mistakes - expected) > 0.05 * count)

    @property
    def _likelihoods(self) -> list[Any]:
        return jax.tree.leaves(self.likelihood, is_leaf=is_likelihood)

    @property
    def _is_one_gaussian(self) -> bool:
        """Then the matrix is inversely proportional to the variance, and serves for any."""
        return len(self._likelihoods) == 1 and isinstance(self._likelihoods[0], Gaussian)

    def _by_likelihood(
        self, dispersions: Sequence[Array], known: Callable[..., Any], unknown: Callable[..., Any]
    ) -> PyTree:
        remaining = iter(dispersions)

        def of(own: Any) -> Any:
            return (
                unknown(own, next(remaining)) if has_unknown_dispersion(own) and dispersions else known(own)
            )

        return jax.tree.map(of, self.likelihood, is_leaf=is_likelihood)

    def _likelihood(self, dispersions: Sequence[Array]) -> Any:
        return self._by_likelihood(
            dispersions, lambda own: own, lambda own, value: own.with_dispersion(value)
        )

    def _matrix(self, dispersions: Sequence[Array]) -> Any:
        arguments = self.model, self._likelihood(dispersions), self.params, self.batches
        matrix = fisher.accumulate(self.structure, *arguments, pool_heads=True, **self.options)
        return decomposed(matrix)

    def _total(self, statistic: Callable[..., PyTree], dispersions: Sequence[Array]) -> PyTree:
        arguments = self.model, self._likelihood(dispersions), self.params
        return functools.reduce(optax.tree.add, (statistic(*arguments, batch) for batch in self.batches))

    def _with_prior(self, matrix: Any, precision: Array | None, dispersions: Sequence[Array]) -> Laplace:
        if precision is None:
            precision = best_precision(curvatures_of(matrix), squared_norm(matrix, self.params))
        noise = (
            self._by_likelihood(dispersions, lambda _: None, lambda _, value: value) if dispersions else None
        )
        return Laplace(matrix, self.params, precision, noise)

    @functools.cached_property
    def _unit_matrix(self) -> Any:
        return self._matrix([1.0] * sum(map(has_unknown_dispersion, self._likelihoods)))  # type: ignore[list-item]

    @functools.cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        return curvatures_of(self._unit_matrix), squared_norm(self._unit_matrix, self.params)

    @functools.cached_property
    def _residuals(self) -> tuple[Array, Array]:
        return self._total(_scores.residual_squares, [])


@compiled()
def _scaled(matrix: Any, factor: Array) -> Any:
    return matrix.scaled(factor)


@compiled("model", "likelihood", "mask")
def _sizes(model: Any, likelihood: Any, params: PyTree, batch: Batch, mask: Any) -> tuple[int, int]:
    """How many parameters count, and the most outputs that an example has."""

    def sizes(*arguments: Any) -> PyTree:
        problem = Problem.of(*arguments, directions=Exact(), mask=mask)  # type: ignore[misc]
        outputs = max(term.model.num_outputs for term in problem.terms)
        return freeze((optax.tree.size(problem.leaves), outputs))

    return thaw(with_auto_axes(sizes, model, likelihood, params, batch))

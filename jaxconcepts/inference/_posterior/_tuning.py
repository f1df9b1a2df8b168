"""Choosing a posterior's structure, noise and prior from the data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxconcepts import fisher
from jaxconcepts._core import Array, Batch, PyTree, added, compiled, freeze, nan_where, thaw, with_auto_axes
from jaxconcepts.fisher.estimators import Exact, Problem
from jaxconcepts.inference._posterior import _scores
from jaxconcepts.inference._posterior._evidence import (
    best_noise,
    best_precision,
    curvatures_of,
    occam_penalty,
)
from jaxconcepts.inference._posterior._golden_section import maximise
from jaxconcepts.inference._posterior._laplace import Laplace, is_destroyed, squared_norm
from jaxconcepts.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    has_exact_fisher,
    has_unknown_dispersion,
    is_likelihood,
)
from jaxconcepts.matrices import decomposed

MAX_AUTO_DENSE = 2048
"""Up to here, decomposing a dense matrix takes about a second."""
MAX_AUTO_EXACT = 32
"""With more outputs than this an example, a Kronecker or diagonal matrix is probed."""
_DECADE = math.log(10)


@dataclasses.dataclass(frozen=True)
class Tuner:
    """A model with its training data."""

    model: Any
    likelihood: Any
    params: PyTree
    batches: Sequence[Batch]
    options: dict[str, Any]
    structure: str = "auto"
    size: int = 0
    """How many parameters count."""

    def with_structure(self, structure: str) -> "Tuner":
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
        return added(statistic(*arguments, batch) for batch in self.batches)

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

"""The likelihood of a positive amount."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, as_float, compiled, only_valid, same_shape
from jaxconcepts._core.numerics import phi
from jaxconcepts.likelihoods._parameters import Family, checked_field, like_outputs
from jaxconcepts.likelihoods._protocol import per_observation
from jaxconcepts.likelihoods._sampling import unit_gamma
from jaxconcepts.likelihoods._stirling import LOG_ROOT_TWO_PI, stirling_error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gamma(Family):
    """The `Likelihood` that `gamma` returns."""

    dispersion: ArrayLike | None = None
    dispersion_estimator: ClassVar[str] = "pearson"

    @property
    def unknown_dispersion(self) -> bool:
        return self.dispersion is None

    def with_dispersion(self, dispersion: ArrayLike) -> "Gamma":
        """The likelihood with the variance `dispersion·μ²`."""
        return gamma(dispersion)

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        def least(y: Array) -> Array:
            dispersion = self._dispersion(y)  # Not through `only_valid`, so that a scalar stays one.
            return jnp.log(y) + jnp.log(dispersion) / 2 + LOG_ROOT_TWO_PI + stirling_error(dispersion)

        outputs, targets = same_shape(outputs=outputs, targets=targets)
        constants = only_valid(least, _is_valid(outputs, targets), targets)
        return self.deviance(outputs, targets) / 2 + per_observation(constants)

    @compiled()
    def deviance(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        """Twice the loss above its least value, for each observation."""

        def terms(log_mean: Array, y: Array, dispersion: Array) -> Array:
            return 2 * _kl(jnp.log(y), log_mean, dispersion)

        outputs, targets = same_shape(outputs=outputs, targets=targets)
        valid = _is_valid(outputs, targets)
        return per_observation(only_valid(terms, valid, outputs, targets, self._dispersion(outputs)))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        outputs = as_float("outputs", outputs)
        draws = jnp.exp(outputs) * unit_gamma(key, self._dispersion(outputs))
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        p, q = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(only_valid(_kl, jnp.isfinite(p) & jnp.isfinite(q), p, q, self._dispersion(p)))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return vector / self._dispersion(outputs)

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return vector * jax.lax.rsqrt(self._dispersion(outputs))

    def _dispersion(self, outputs: Array) -> Array:
        return like_outputs("dispersion", self.dispersion, outputs).astype(outputs.dtype)


def gamma(dispersion: ArrayLike | None = None) -> Gamma:
    """Independent positive targets of variance `φμ²`, from log means of the same shape.

    With the shape `k = 1/φ` the loss is `k·y/μ − k log(k·y/μ) + log y + log Γ(k)`, and the Fisher is `1/φ`.

    Args:
        dispersion: `φ`, the squared coefficient of variation. With `None`, losses and matrices use 1, which
            is the exponential distribution, and `inference.maximum_likelihood` takes Pearson's estimate.

    Examples:
        >>> print(jc.likelihoods.gamma(0.25).fisher_matvec([3.0], [1.0]))
        [4.]
    """
    return Gamma(None if dispersion is None else checked_field("dispersion", dispersion))


def _is_valid(log_mean: Array, y: Array) -> Array:
    return jnp.isfinite(log_mean) & (y > 0) & (y < jnp.inf)


def _kl(log_mean_p: Array, log_mean_q: Array, dispersion: Array) -> Array:
    return phi(log_mean_p - log_mean_q) / dispersion

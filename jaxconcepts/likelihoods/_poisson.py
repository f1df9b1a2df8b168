"""The likelihood of a count."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, as_float, compiled, only_valid, same_shape
from jaxconcepts._core.numerics import kl_terms, log_quotient, refined, times
from jaxconcepts.likelihoods._parameters import Family
from jaxconcepts.likelihoods._protocol import per_observation
from jaxconcepts.likelihoods._sampling import poisson_counts
from jaxconcepts.likelihoods._stirling import log_factorial, poisson_nll


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson(Family):
    """The `Likelihood` that `poisson` returns."""

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        valid = (targets >= 0) & (targets < jnp.inf) & ~jnp.isnan(outputs)
        return per_observation(only_valid(_nll, valid, outputs, targets))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        return poisson_counts(key, jnp.exp(as_float("outputs", outputs)))

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        a, b = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(only_valid(_kl, jnp.isfinite(jnp.exp(a)) & jnp.isfinite(jnp.exp(b)), a, b))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(outputs) * vector

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(outputs / 2) * vector


def poisson() -> Poisson:
    """Independent counts, from log rates of the same shape.

    With `λ = exp(output)` the loss is `λ − y log λ + log y!`, and the Fisher is `λ`.
    Counts need not be whole numbers.

    Examples:
        >>> print(jc.likelihoods.poisson().nll([0.0, 0.0], [0, -1]))
        [ 1. nan]
    """
    return Poisson()


def _nll(log_rate: Array, count: Array) -> Array:
    overflows = jnp.isinf(jnp.exp(log_rate))
    log_rate = jnp.where(overflows, 0, log_rate)
    rate = jnp.exp(log_rate)
    plain = rate - times(count, log_rate) + log_factorial(count)
    return jnp.where(overflows, jnp.inf, refined(plain, poisson_nll(rate, log_rate, count)))


def _kl(log_rate_p: Array, log_rate_q: Array) -> Array:
    p, q = jnp.exp(log_rate_p), jnp.exp(log_rate_q)
    return kl_terms(p, q - p, log_quotient(log_rate_p, log_rate_q))

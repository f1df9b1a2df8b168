"""The likelihood of a count."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxconcepts._core import Array, ArrayLike, as_float, compiled, only_valid, same_shape
from jaxconcepts._core.numerics import kl_terms, phi, polynomial, refined, times
from jaxconcepts.likelihoods._protocol import per_observation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson:
    """The `Likelihood` that `poisson` returns."""

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        valid = (targets >= 0) & (targets < jnp.inf) & ~jnp.isnan(outputs)
        return per_observation(only_valid(_nll, valid, outputs, targets))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        rate = jnp.exp(as_float("outputs", outputs))
        # JAX's rejection sampler weighs terms as large as λ log λ, which float32 cannot hold for large λ.
        # There the normal with its skewness corrected (Cornish-Fisher) is off by only O(1/λ).
        exact_key, normal_key = jax.random.split(key)
        exact = _draw(exact_key, jnp.where(rate < 1e4, rate, 0))
        z = jax.random.normal(normal_key, rate.shape, rate.dtype)
        corrected = jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
        return jax.lax.stop_gradient(jnp.where(rate < 1e4, exact, corrected))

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


def _draw(key: Array, rate: Array) -> Array:
    """`jax.random.poisson`, which by itself fails on rates sharded along Explicit axes."""
    sharding = jax.typeof(rate).sharding
    if not sharding.mesh.explicit_axes:
        return jax.random.poisson(key, rate)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(jax.random.poisson, out_sharding=sharding)(key, rate)


def _nll(log_rate: Array, count: Array) -> Array:
    overflows = jnp.isinf(jnp.exp(log_rate))
    log_rate = jnp.where(overflows, 0, log_rate)
    rate = jnp.exp(log_rate)
    plain = rate - times(count, log_rate) + gammaln(count + 1)
    large = count >= (3 if count.dtype == jnp.float32 else 20)
    accurate = jnp.where(large, _stirling_nll(log_rate, count), jnp.where(count == 0, rate, plain))
    return jnp.where(overflows, jnp.inf, refined(plain, accurate))


def _stirling_nll(log_rate: Array, count: Array) -> Array:
    """The plain terms, of size `y log y`, cancel down to `log y`. Stirling's series does so on paper."""
    excess = (jnp.exp(log_rate) - count) / count
    u = jnp.where(jnp.abs(excess) < 0.5, jnp.log1p(excess), log_rate - jnp.log(count))
    series = polynomial(count**-2, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])
    return count * phi(u) + (math.log(2 * math.pi) + jnp.log(count)) / 2 + series / count


def _kl(log_rate_p: Array, log_rate_q: Array) -> Array:
    p, q = jnp.exp(log_rate_p), jnp.exp(log_rate_q)
    u = jnp.where(log_rate_p == -jnp.inf, jnp.inf, log_rate_q - log_rate_p)
    return kl_terms(p, q - p, u)

"""The likelihood of a count that varies more than Poisson's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, as_float, compiled, not_negative, only_valid, same_shape
from jaxconcepts._core.numerics import (
    kl_terms,
    log,
    log_quotient,
    refined,
    sigmoid,
    softplus,
    softplus_both_ways,
    times,
)
from jaxconcepts.likelihoods._parameters import Family, checked_field, like_outputs
from jaxconcepts.likelihoods._protocol import per_observation
from jaxconcepts.likelihoods._sampling import poisson_counts, unit_gamma
from jaxconcepts.likelihoods._stirling import (
    least_poisson_nll,
    log1p_over,
    log_factorial,
    log_ratio,
    log_rising,
    stirling_error,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NegativeBinomial(Family):
    """The `Likelihood` that `negative_binomial` returns."""

    dispersion: ArrayLike | None = None

    @property
    def unknown_dispersion(self) -> bool:
        return self.dispersion is None

    def with_dispersion(self, dispersion: ArrayLike) -> "NegativeBinomial":
        """The likelihood with the variance `μ + dispersion·μ²`."""
        return negative_binomial(dispersion)

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        valid = (targets >= 0) & (targets < jnp.inf) & ~jnp.isnan(outputs)
        loss = functools.partial(_nll, dispersion=self._dispersion(outputs))
        return per_observation(only_valid(loss, valid, outputs, targets))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        outputs = as_float("outputs", outputs)
        rate_key, count_key = jax.random.split(key)
        return poisson_counts(count_key, jnp.exp(outputs) * unit_gamma(rate_key, self._dispersion(outputs)))

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        def terms(a: Array, b: Array, dispersion: Array) -> Array:
            return _kl(jnp.exp(a), a, b, log_quotient(a, b), dispersion)

        a, b = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        valid = jnp.isfinite(jnp.exp(a)) & jnp.isfinite(jnp.exp(b))
        return per_observation(only_valid(terms, valid, a, b, self._dispersion(a)))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(self._log_fisher(outputs)) * vector

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(self._log_fisher(outputs) / 2) * vector

    def _log_fisher(self, outputs: Array) -> Array:
        log_dispersion = log(self._dispersion(outputs))
        z = outputs + log_dispersion
        return jnp.where(z > 0, -log_dispersion - softplus(-z), outputs - softplus(z))

    def _dispersion(self, outputs: Array) -> Array:
        return like_outputs("dispersion", self.dispersion, outputs, not_negative).astype(outputs.dtype)


def negative_binomial(dispersion: ArrayLike | None = None) -> NegativeBinomial:
    """Independent counts of variance `μ + φμ²`, from log means of the same shape.

    With `r = 1/φ` the loss is `(y + r) log(1 + φμ) − y log(φμ) − log(Γ(y + r)/(Γ(r)·y!))`, and the Fisher is
    `μ/(1 + φμ)`. It becomes `poisson` smoothly as `φ` goes to 0, which is allowed.

    Args:
        dispersion: `φ`. With `None`, losses and matrices use 1, which is the geometric distribution, and
            `inference.maximum_likelihood` estimates it together with the parameters.

    Examples:
        >>> print(jc.likelihoods.negative_binomial(3.0).fisher_matvec([0.0], [1.0]))
        [0.25]
    """
    return NegativeBinomial(
        None if dispersion is None else checked_field("dispersion", dispersion, not_negative)
    )


def _nll(log_mean: Array, y: Array, dispersion: Array) -> Array:
    overflows = jnp.isinf(jnp.exp(log_mean))
    log_mean = jnp.where(overflows, 0, log_mean)
    mean = jnp.exp(log_mean)

    # Each form's slope cancels in the other's range, and only the first is smooth at a dispersion of 0.
    wide = dispersion * mean > 1
    t, positive = jnp.where(wide, 0, dispersion * mean), jnp.where(wide, dispersion, 1)
    z = jnp.where(wide, log_mean, 0) + jnp.log(positive)
    like_poisson = mean * log1p_over(t) + y * jnp.log1p(t) - times(y, log_mean)
    above, below = softplus_both_ways(z)
    like_gamma = above / positive + y * (below + jnp.log(positive))
    kernel = jnp.where(wide, like_gamma, like_poisson)
    plain = kernel - log_rising(y, dispersion) + log_factorial(y)
    accurate = _accurate_nll(*jax.lax.stop_gradient((mean, log_mean, y, dispersion)))
    return jnp.where(overflows, jnp.inf, refined(plain, jnp.where(y == 0, kernel, accurate)))


def _accurate_nll(mean: Array, log_mean: Array, y: Array, dispersion: Array) -> Array:
    """The terms of size y log y cancel on paper in the divergence from the mean that equals the count."""
    spread = y * dispersion
    errors = stirling_error(dispersion) - stirling_error(dispersion / (1 + spread))
    least = least_poisson_nll(y) + jnp.log1p(spread) / 2 + errors
    return _kl(y, log(y), log_mean, log_ratio(mean, log_mean, y), dispersion) + least


def _kl(p: Array, log_p: Array, log_q: Array, gap: Array, dispersion: Array) -> Array:
    """The divergence between the means `p` and `q`, given `gap = log(q/p)` with all its digits."""
    dispersion = jnp.maximum(dispersion, jnp.finfo(p.dtype).tiny ** 0.5)
    z_p, z_q = log_p + jnp.log(dispersion), log_q + jnp.log(dispersion)
    close = jnp.abs(gap) < 1
    small = jnp.where(close, gap, 0)

    # The logs of the ratios of the chances of a success, φμ/(1 + φμ), and of a failure.
    (above_p, below_p), (above_q, below_q) = softplus_both_ways(z_p), softplus_both_ways(z_q)
    failure = jnp.where(close, -jnp.log1p(sigmoid(z_p) * jnp.expm1(small)), above_p - above_q)
    far = jnp.where(z_p > 0, below_p - below_q, gap + failure)
    success = jnp.where(close, -jnp.log1p(sigmoid(-z_p) * jnp.expm1(-small)), far)
    shift = (jnp.exp(log_q) - p) * sigmoid(-z_q)
    return kl_terms(p, shift, success) + kl_terms(1 / dispersion, -shift, failure)

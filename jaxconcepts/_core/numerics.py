"""Elementwise functions whose values and derivatives keep their relative accuracy everywhere.

None leans on `custom_jvp`, whose rule JAX 0.10 forgets when it differentiates a `scan` twice.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxconcepts._core._types import Array

SERIES_RADIUS = 1.0


def finite_part(x: Array) -> Array:
    """`x` with zeros in place of NaN and infinities."""
    return jnp.where(jnp.isfinite(x), x, 0)


def nonzero(x: Array) -> Array:
    """`x` with 1 in place of 0, as a divisor for sums that are then 0 too."""
    return jnp.where(x == 0, 1, x)


def magnitude(x: Array) -> Array:
    """`|x|` with slope 0 at 0, where `jnp.abs` has 1."""
    return x * jnp.sign(x)


def refined(plain: Array, accurate: Array) -> Array:
    """The value of `accurate` with the derivatives of `plain`: two formulas for one quantity."""
    plain = finite_part(plain)
    return stop_gradient(accurate) - (stop_gradient(plain) - plain)


def expm1(x: Array) -> Array:
    """`eˣ − 1`. JAX takes its slope as `expm1(x) + 1`, which is 0 below −17."""
    return jnp.where(x < -1, jnp.exp(x) - 1, jnp.expm1(x))


def sigmoid(x: Array) -> Array:
    """`σ(x)`. JAX takes its slope as `σ(1 − σ)`, which is 0 above 17."""
    odds = _odds_of_the_rarer(x)
    return jnp.where(x > 0, 1, odds) / (1 + odds)


def tanh(x: Array) -> Array:
    """JAX takes its slope as `1 − tanh²`, which is 0 beyond ±9."""
    return refined(2 * sigmoid(2 * jnp.where(jnp.isnan(x), 0, x)), jnp.tanh(x))


def softplus(x: Array) -> Array:
    """`log(1 + eˣ)`. JAX's has no curvature above 17."""
    return softplus_both_ways(x)[0]


def softplus_both_ways(x: Array) -> tuple[Array, Array]:
    """`softplus(x)` and `softplus(−x)`, for the price of one."""
    shared = jnp.log1p(_odds_of_the_rarer(x))
    return jnp.where(x > 0, x, 0) + shared, jnp.where(x > 0, 0, -x) + shared


def _odds_of_the_rarer(x: Array) -> Array:
    return jnp.exp(jnp.where(x > 0, -x, x))  # Unlike `abs`, this takes the callers' side at 0.


def polynomial(x: Array, coefficients: list[float]) -> Array:
    """`Σ coefficients[k]·xᵏ` by Horner's rule, unrolled: `jnp.polyval` is a loop."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def phi_series(u: Array) -> Array:
    """`φ(u) = eᵘ − 1 − u` to the last digit by its Taylor series, and 0 beyond `SERIES_RADIUS`."""
    u = jnp.where(jnp.abs(u) < SERIES_RADIUS, u, 0)
    degree = 11 if u.dtype == jnp.float32 else 19
    return polynomial(u, [1 / math.factorial(power) for power in range(2, degree + 1)]) * u * u


def phi(u: Array) -> Array:
    """`φ(u) = eᵘ − 1 − u`, the term of which every KL divergence is made. It is never negative."""
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, phi_series(u), expm1(u) - u)


def kl_terms(p: Array, difference: Array, u: Array) -> Array:
    """`p·φ(u)`, given `q − p` and `u = log q − log p`. Far from 0 it is `q − p − p·u`: `eᵘ` may overflow."""
    far = jnp.where(u == -jnp.inf, jnp.inf, difference - p * finite_part(u))
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, p * phi_series(u), far)


def times(weight: Array, x: Array) -> Array:
    """`weight · x`, where `0 · inf = 0` and an infinite `x` leaves the derivatives finite."""
    infinite = stop_gradient(jnp.where(weight == 0, 0, weight * x))
    return jnp.where(jnp.isinf(x), infinite, weight * jnp.where(jnp.isinf(x), 0, x))


def log(x: Array) -> Array:
    """`log x`, with slope 0 rather than `inf` at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(nonzero(x)))


def log_quotient(log_p: Array, log_q: Array) -> Array:
    """`log(q/p)`, which is `inf` wherever `p` is 0."""
    return jnp.where(log_p == -jnp.inf, jnp.inf, log_q - log_p)


def two_difference(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded `a − b` and what the rounding lost (Knuth's two-sum)."""
    rounded = a - b
    taken = a - rounded
    return rounded, (a - (rounded + taken)) + (taken - b)


def minus_product(c: Array, a: Array, b: Array) -> Array:
    """`c − a·b` without rounding the product, which matters when the two nearly cancel (Dekker)."""

    def halves(x: Array) -> tuple[Array, Array]:
        info = jnp.finfo(x.dtype)
        high = jax.lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return c - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low


def standardize(residual: Array, log_std: Array) -> Array:
    """`residual / σ`, in two steps since `1/σ` may overflow where the quotient does not."""
    root = jnp.exp(-log_std / 2)
    return residual * root * root


def drop_unweighted(x: Array, weights: Array) -> Array:
    """`x`, safe to multiply by `weights`. Finite entries stay, being the slope in a weight even at 0."""
    return jnp.where((weights == 0) & ~jnp.isfinite(x), 0, x)


def only_valid(function: Callable[..., Array], valid: Array, *arrays: Array) -> Array:
    """An elementwise `function(*arrays)` where `valid`, else NaN with zero derivatives."""
    return nan_unless(valid, function(*(jnp.where(valid, array, 1) for array in arrays)), *arrays)


def nan_unless(valid: Array, result: Array, *sources: Array) -> Array:
    """`result` where `valid`, else NaN with slopes of 0 in the `sources`, or by default in `result`.

    Those zeros are factors, not cuts: a weight of 0 leaves a clean gradient, but a NaN risk's NaN passes.
    """
    ties = (0 * source.astype(result.dtype) for source in sources) if sources else [0 * result]
    return jnp.where(valid, result, sum(ties, jnp.nan))


def spread_nan(x: Array) -> Array:
    """`x`, with NaN derivatives where it is NaN: a wrong value may otherwise leave them plausible."""
    return x * jnp.where(jnp.isnan(stop_gradient(x)), jnp.nan, jnp.ones((), x.dtype))

"""Elementwise functions whose values and derivatives keep their relative accuracy everywhere."""

import math

import jax
import jax.numpy as jnp

from jaxconcepts._types import Array


@jax.custom_jvp
def refined(plain: Array, accurate: Array) -> Array:
    """The value of `accurate` with the derivatives of `plain`: two formulas for one quantity."""
    return accurate


@refined.defjvp
def _refined_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return refined(*primals), tangents[0]


@jax.custom_jvp
def expm1(x: Array) -> Array:
    """`eˣ − 1`. JAX takes its slope as `expm1(x) + 1`, which is 0 below −17."""
    return jnp.expm1(x)


expm1.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    """`σ(x)`. JAX takes its slope as `σ(1 − σ)`, which is 0 above 17."""
    return jax.nn.sigmoid(x)


sigmoid.defjvps(lambda tangent, value, x: tangent * (value * sigmoid(-x)))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """`log(1 + eˣ)`, whose slope is the `sigmoid` above."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * sigmoid(x))

SERIES_RADIUS = 0.5


def phi_series(u: Array) -> Array:
    """`φ(u) = eᵘ − 1 − u` by its Taylor series, to the last digit for `|u| ≤ SERIES_RADIUS`."""
    degree = 8 if u.dtype == jnp.float32 else 15
    total = jnp.zeros_like(u)
    for power in range(degree, 1, -1):
        total = total * u + 1 / math.factorial(power)
    return total * u * u


@jax.custom_jvp
def phi(u: Array) -> Array:
    """`φ(u) = eᵘ − 1 − u`, the term of which every KL divergence is made. It is never negative."""
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, phi_series(u), jnp.expm1(u) - finite_part(u, below=-jnp.inf))


phi.defjvps(lambda tangent, _, u: tangent * expm1(u))


def finite_part(x: Array, below: float = 0.0) -> Array:
    """`x` with NaN and `inf` replaced by 0, and `-inf` by `below`."""
    finite = jnp.where(jnp.isfinite(x), x, 0)
    return jnp.where(x == -jnp.inf, below, finite) if below else finite


def times(weight: Array, x: Array) -> Array:
    """`weight · x`, where `0 · inf = 0` and an infinite `x` leaves the derivatives finite."""
    infinite = jax.lax.stop_gradient(jnp.where(weight == 0, 0, weight * x))
    return jnp.where(jnp.isinf(x), infinite, weight * jnp.where(jnp.isinf(x), 0, x))


def log(x: Array) -> Array:
    """`log x`, with slope 0 rather than `inf` at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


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

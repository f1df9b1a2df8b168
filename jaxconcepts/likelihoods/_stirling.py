"""Log factorials without their large terms, which would cancel in a loss and take its digits along."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, align
from jaxconcepts._core.numerics import kl_terms, nonzero, polynomial

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _elementwise(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """With each derivative as one factor. Otherwise every tangent and cotangent repeats the long formula."""

    def slope(x: Array) -> Array:
        return jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

    factored = jax.custom_jvp(function)
    factored.defjvps(lambda tangent, _, x: tangent * _elementwise(slope)(x))
    return factored


def log_factorial(x: Array) -> Array:
    """`log x!` for `x ≥ 0`. Unlike `gammaln` it pays for no sine, which only negative numbers need."""
    z, rest = _shifted(x)
    return (x + 0.5) * jnp.log(z) - z + LOG_ROOT_TWO_PI + rest


@_elementwise
def stirling_error(inverse: Array) -> Array:
    """`log x! − (x log x − x + log √(2πx))` at `x = 1/inverse`, which is smooth as `inverse` goes to 0."""
    large = inverse <= 1 / _series_start(inverse)
    x = 1 / jnp.where(large, 1, inverse)
    z, rest = _shifted(x)
    by_recurrence = (x + 0.5) * (jnp.log(z) - jnp.log(x)) - _series_start(x) + rest
    return jnp.where(large, _series(jnp.where(large, inverse, 0)), by_recurrence)


def _series_start(x: Array) -> int:
    """From here on, Stirling's series has all the type's digits."""
    return 3 if x.dtype == jnp.float32 else 10


def _series(inverse: Array) -> Array:
    terms = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
    return inverse * polynomial(inverse**2, terms[:5] if inverse.dtype == jnp.float32 else terms)


def _shifted(x: Array) -> tuple[Array, Array]:
    """`z = x + k` within the series' reach, and the series there less `log(z!/(x!·zᵏ))`."""
    z = x + _series_start(x)
    inverse = 1 / z
    return z, _series(inverse) - _log_falling(inverse)


@jax.custom_jvp
def _log_falling(inverse: Array) -> Array:
    """`Σ log(1 − i·inverse)` for i below the series' start."""
    return jnp.log(math.prod(1 - i * inverse for i in range(1, _series_start(inverse))))


def _log_falling_slope(tangent: Array, _: Array, inverse: Array) -> Array:
    """As one sum, which compiles far sooner than the product rule's terms."""
    i = align(jnp.arange(1, _series_start(inverse), dtype=inverse.dtype), inverse.ndim + 1)
    return jnp.sum(i / (i * inverse[None] - 1), 0) * tangent


_log_falling.defjvps(_log_falling_slope)


def least_poisson_nll(count: Array) -> Array:
    """`log y! − y log y + y`: the loss of a count at the rate that equals it."""
    y = nonzero(count)
    return jnp.where(count == 0, 0, jnp.log(y) / 2 + LOG_ROOT_TWO_PI + stirling_error(1 / y))


def log_ratio(rate: Array, log_rate: Array, count: Array) -> Array:
    """`log(rate/count)`, which keeps its digits near 0. It is `inf` for a count of 0."""
    excess = (rate - count) / count
    near = jnp.where(jnp.abs(excess) < 0.5, jnp.log1p(excess), log_rate - jnp.log(count))
    return jnp.where(count == 0, jnp.inf, near)


def poisson_nll(rate: Array, log_rate: Array, count: Array) -> Array:
    """The value alone of `λ − y log λ + log y!`, whose terms of size `y log y` cancel down to `log y`."""
    return kl_terms(count, rate - count, log_ratio(rate, log_rate, count)) + least_poisson_nll(count)


@_elementwise
def log1p_over(t: Array) -> Array:
    """`log(1 + t)/t`, with its derivatives at 0. There the series of `2 artanh(t/(2 + t))/t` is short."""
    near = t < 0.125
    small, far = jnp.where(near, t, 0), jnp.where(near, 1, t)
    terms = [2 / (2 * power + 1) for power in range(4 if t.dtype == jnp.float32 else 8)]
    inverse = 1 / (2 + small)
    return jnp.where(near, inverse * polynomial((small * inverse) ** 2, terms), jnp.log1p(far) / far)


def log_rising(y: Array, inverse: Array) -> Array:
    """`log(Γ(r + y)/(Γ(r)·rʸ))` at `r = 1/inverse`, which is smooth as `inverse` goes to 0."""
    t = y * inverse
    errors = stirling_error(inverse / (1 + t)) - stirling_error(inverse)
    return y * (log1p_over(t) - 1) + (y - 0.5) * jnp.log1p(t) + errors

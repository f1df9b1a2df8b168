"""The prior precision and the noise that maximise the evidence, with the parameters held fixed."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, compiled


def curvatures_of(matrix: Any) -> Array:
    """The eigenvalues of the total information."""
    return matrix.num_observations * matrix.eigenvalues()


@compiled()
def occam_penalty(curvatures: Array, squared_norm: Array, precision: Array) -> Array:
    """`½τ‖θ‖² + ½ log det(I + nF/τ)`, which the log evidence lies below the log likelihood."""
    # Not from `logdet`, out of which P·log τ would have to cancel.
    return (precision * squared_norm + jnp.sum(jnp.log1p(curvatures / precision))) / 2


@compiled()
def best_precision(curvatures: Array, squared_norm: Array) -> Array:
    """The τ with `τ‖θ‖² = γ` (MacKay, 1992). With neither weights nor curvature it is 1."""
    ratio = _fixed_point(curvatures, lambda determined: determined / squared_norm)
    return jnp.where((squared_norm == 0) & jnp.all(curvatures == 0), 1, ratio)


@compiled()
def best_noise(
    curvatures: Array, squared_norm: Array, residual_squares: Array, count: Array, precision: Array | None
) -> tuple[Array, Array]:
    """A Gaussian's variance `RSS/(count − γ)` and τ, given or not, from the curvatures at a variance of 1."""

    def both(determined: Array) -> tuple[Array, Array]:
        variance = residual_squares / jnp.maximum(count - determined, 0)
        return variance, determined / squared_norm if precision is None else precision

    ratio = _fixed_point(curvatures, lambda determined: jnp.multiply(*both(determined)))
    return both(_well_determined(curvatures, ratio))


def _well_determined(curvatures: Array, ratio: Array) -> Array:
    """γ, the number of parameters that the data and not the prior determine."""
    return jnp.sum(curvatures / (curvatures + ratio))


def _fixed_point(curvatures: Array, function: Callable[[Array], Array]) -> Array:
    """The ratio of the prior's precision to the data's that equals `function(γ)`, which rises with γ."""
    info = jnp.finfo(curvatures.dtype)
    limit = math.log(info.max) / 2

    def excess(log_ratio: Array) -> Array:
        return log_ratio - jnp.log(function(_well_determined(curvatures, jnp.exp(log_ratio))))

    def bisect(excess: Callable[[Array], Array], start: Array) -> Array:
        def halve(step: Array, middle: Array) -> Array:
            return (middle - jnp.sign(excess(middle)) * limit * 0.5 ** (step + 1.0)).astype(middle.dtype)

        return jax.lax.fori_loop(0, info.nmant + 10, halve, start)

    start = jnp.zeros((), curvatures.dtype)
    return jnp.exp(jax.lax.custom_root(excess, start, bisect, lambda linear, y: y / linear(jnp.ones_like(y))))

"""The two rules of a weighted mean: zero weight removes anything, and no weight at all gives 0."""

import jax.numpy as jnp

from jaxconcepts._core import Array, AxisName, psum
from jaxconcepts._core.numerics import nonzero


def drop_unweighted(x: Array, weights: Array) -> Array:
    """`x`, safe to multiply by `weights`. Finite entries stay, being the slope in a weight even at 0."""
    return jnp.where((weights == 0) & ~jnp.isfinite(x), 0, x)


def divisor(weights: Array, axis_name: AxisName) -> Array:
    """`Σ w` over all devices, or 1 in place of 0."""
    return nonzero(psum(jnp.sum(weights), axis_name))

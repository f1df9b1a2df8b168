"""What all risks share: no weight at all gives 0, and a NaN shows in the gradient."""

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, AxisName, psum
from jaxconcepts._core.numerics import nonzero


def spread_nan(risk: Array) -> Array:
    """If the risk is NaN, make its derivatives NaN too: a loss has none at a wrong value."""
    return risk * jnp.where(jnp.isnan(jax.lax.stop_gradient(risk)), jnp.nan, jnp.ones((), risk.dtype))


def divisor(weights: Array, axis_name: AxisName) -> Array:
    """`Σ w` over all devices, or 1 in place of 0."""
    return nonzero(psum(jnp.sum(weights), axis_name))

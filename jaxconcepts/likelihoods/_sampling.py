"""JAX's samplers, mended where sharding or float32 defeats them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array


def draw(sampler: Callable[..., Array], key: Array, *arrays: Array) -> Array:
    """`sampler(key, *arrays)`. JAX's rejection samplers fail on arrays sharded along Explicit axes."""
    arrays = jax.lax.stop_gradient(arrays)
    shardings = (jax.typeof(array).sharding for array in arrays)
    sharding = next((sharding for sharding in shardings if sharding.mesh.explicit_axes), None)
    if sharding is None:
        return sampler(key, *arrays)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(sampler, out_sharding=sharding)(key, *arrays)


def skewed_normal(key: Array, mean: Array, variance: Array, skew: Array | float) -> Array:
    """Counts from a normal corrected for a third cumulant of `skew·variance` (Cornish-Fisher)."""
    z = jax.random.normal(key, mean.shape, mean.dtype)
    return jnp.round(mean + jnp.sqrt(variance) * z + skew * (z**2 - 1) / 6)


def poisson_counts(key: Array, rate: Array) -> Array:
    # JAX's rejection sampler weighs terms as large as λ log λ, which float32 cannot hold for large λ.
    # There the corrected normal is off by only O(1/λ).
    exact_key, normal_key = jax.random.split(key)
    exact = draw(jax.random.poisson, exact_key, jnp.where(rate < 1e4, rate, 0))
    return jax.lax.stop_gradient(jnp.where(rate < 1e4, exact, skewed_normal(normal_key, rate, rate, 1)))


def unit_gamma(key: Array, variance: Array) -> Array:
    """Gamma draws of mean 1. One that would underflow is the least positive number instead."""
    info = jnp.finfo(variance.dtype)
    shape = 1 / jnp.where(variance > info.eps**2, variance, info.eps**2)
    draws = draw(lambda key, shape: jax.random.gamma(key, shape, dtype=shape.dtype) / shape, key, shape)
    return jnp.where(jnp.isnan(variance), jnp.nan, jnp.maximum(draws, info.tiny))

"""Two primitives with the same derivatives in another form, whose own backward passes crawl on XLA's CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxconcepts._core import Array


def _convolution(image: Array, kernel: Array, **params: Any) -> Array:
    """Inside a loop, only `NHWC` images with `HWIO` kernels get a fast kernel: 15 times as fast.

    A backward pass exchanges `I` and `O`, so the tangent is written with `HWOI`.
    """
    (batch, channels, *space), (outputs, inputs, *window), result_spec = params["dimension_numbers"]
    rank = image.ndim
    channels_last, spatial = (0, rank - 1, *range(1, rank - 1)), range(rank - 2)

    def convolve(image: Array, kernel: Array, *, exchanged: bool = False) -> Array:
        features = (rank - 2, rank - 1) if exchanged else (rank - 1, rank - 2)
        numbers = lax.ConvDimensionNumbers(channels_last, (*features, *spatial), channels_last)
        kernel = kernel.mT if exchanged else kernel
        return lax.conv_general_dilated_p.bind(image, kernel, **params | {"dimension_numbers": numbers})

    tuned = jax.custom_jvp(lambda image, kernel: convolve(image, kernel))
    tuned.defjvps(
        lambda tangent, _, image, kernel: convolve(tangent, kernel, exchanged=True),
        lambda tangent, _, image, kernel: convolve(image, tangent),
    )
    result = tuned(
        jnp.transpose(image, (batch, *space, channels)), jnp.transpose(kernel, (*window, inputs, outputs))
    )
    return result.transpose(np.argsort([result_spec[0], *result_spec[2:], result_spec[1]]))


def _max_pool(x: Array, **params: Any) -> Array:
    """Where windows tile the input, a mask replaces a scatter that each direction would work out anew."""
    pool = functools.partial(lax.reduce_window_max_p.bind, **params)
    window = params["window_dimensions"]
    plain = set(params["base_dilation"]) | set(params["window_dilation"]) == {1} and not np.any(
        params["padding"]
    )
    if not plain or tuple(window) != tuple(params["window_strides"]):
        return pool(x)

    def tangent_of(tangent: Array, peaks: Array, x: Array) -> Array:
        def tiles(array: Array) -> Array:
            covered = lax.slice(array, (0,) * x.ndim, np.multiply(peaks.shape, window).tolist())
            return covered.reshape([size for pair in zip(peaks.shape, window, strict=True) for size in pair])

        within = tuple(range(1, 2 * x.ndim, 2))
        places = jnp.arange(math.prod(window)).reshape([size for length in window for size in (1, length)])
        # Among equal values the first takes the derivative, as in JAX's own rule.
        candidates = jnp.where(tiles(x) == jnp.expand_dims(peaks, within), places, places.size)
        return jnp.sum(jnp.where(places == candidates.min(within, keepdims=True), tiles(tangent), 0), within)

    tuned = jax.custom_jvp(lambda x: pool(x))
    tuned.defjvps(tangent_of)
    return tuned(x)


CPU_FORMS: dict[Primitive, Callable[..., Array]] = {
    lax.conv_general_dilated_p: _convolution,
    lax.reduce_window_max_p: _max_pool,
}

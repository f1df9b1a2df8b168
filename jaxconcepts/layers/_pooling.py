"""Pooling by a factor that need not be a whole number."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import Array, ArrayLike, check_count, compiled


@compiled("output_shape", "window")
def fractional_max_pool(
    key: Array, x: ArrayLike, output_shape: int | Sequence[int], *, window: int | Sequence[int] = 2
) -> Array:
    """Max pooling to any smaller size, with windows at pseudo-random places.

    Along each axis window `i` starts at `⌊(i + u)α⌋ − ⌊uα⌋`, where `α = (in − window)/(out − 1)` and `u` is
    uniform. The last window starts at `in − window`. All examples and channels share an axis's `u`.

    Args:
        key: A random key.
        x: Shape `(..., *spatial, channels)`.
        output_shape: The new spatial sizes, each at most `in − window + 1`.
        window: The window's size, for all spatial axes or for each.

    Returns:
        Shape `(..., *output_shape, channels)`. Tied maxima share a window's gradient equally.

    Examples:
        >>> jc.layers.fractional_max_pool(jax.random.key(0), jnp.ones((8, 14, 14, 3)), (10, 10)).shape
        (8, 10, 10, 3)
    """
    x = jnp.asarray(x)
    outputs = tuple(output_shape) if isinstance(output_shape, Sequence) else (output_shape,)
    windows = tuple(window) if isinstance(window, Sequence) else (window,) * len(outputs)
    if not 0 < len(outputs) < x.ndim:
        raise ValueError(
            f"output_shape must size the axes before the channels of x, of shape {x.shape}, got {outputs}"
        )
    if len(windows) != len(outputs):
        raise ValueError(f"window must be one size or {len(outputs)} sizes, got {windows}")

    first = x.ndim - 1 - len(outputs)
    axes = range(first, x.ndim - 1 + len(outputs), 2)  # Each pooled axis becomes two: (output, window).
    for axis, output, width in zip(axes, outputs, windows, strict=True):
        check_count("output_shape", output)
        check_count("window", width)
        if output > x.shape[axis] - width + 1:
            raise ValueError(
                f"output_shape must be at most {x.shape[axis] - width + 1} along an axis of "
                f"{x.shape[axis]} with a window of {width}, got {output}"
            )
        starts = _window_starts(jax.random.fold_in(key, axis - first), x.shape[axis] - width, output)
        x = jnp.take(x, starts[:, None] + np.arange(width)[None, :], axis, mode="clip")
    within = tuple(axis + 1 for axis in axes)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.max(x, within)
    return jnp.where(
        jnp.isnan(x).any(within), jnp.nan, jnp.max(x, within)
    )  # XLA's CPU maximum may skip a NaN.


def _window_starts(key: Array, last: int, count: int) -> Array:
    """The formula in integers, where only `⌊u·last⌋` matters. In floats a start could round off by one."""
    if count == 1:
        return jnp.array([last])
    whole, rest = np.divmod(np.arange(count, dtype=np.int64) * last, count - 1)
    phase = jax.random.randint(key, (), 0, last, jnp.int32) % (count - 1)
    return whole + (rest + phase) // (count - 1)

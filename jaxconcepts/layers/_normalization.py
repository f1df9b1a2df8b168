"""Normalisation over the batch and over neighbouring channels."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    Shape,
    align,
    as_float,
    axis_size,
    cast_like,
    check_count,
    check_flag,
    compiled,
    in_range,
    psum,
)


class BatchNormParams(NamedTuple):
    """What batch norm learns by gradient, each of shape `(features,)`."""

    scale: Array
    shift: Array


class BatchNormState(NamedTuple):
    """Batch norm's running statistics, each of shape `(features,)`. The variance is unbiased."""

    mean: Array
    variance: Array


@compiled("features")
def batch_norm_init(features: int) -> tuple[BatchNormParams, BatchNormState]:
    """Parameters (scale 1, shift 0) and running statistics (mean 0, variance 1) for `batch_norm`.

    Examples:
        >>> params, state = jc.layers.batch_norm_init(2)
        >>> print(params.scale, state.mean)
        [1. 1.] [0. 0.]
    """
    check_count("features", features)
    zeros, ones = jnp.zeros(features), jnp.ones(features)
    return BatchNormParams(ones, zeros), BatchNormState(zeros, ones)


@compiled("training", "feature_axis", "decay", "epsilon", "axis_name")
def batch_norm(
    x: ArrayLike,
    params: BatchNormParams,
    state: BatchNormState,
    *,
    training: bool,
    feature_axis: int = -1,
    decay: ArrayLike = 0.9,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> tuple[Array, BatchNormState]:
    """Batch normalisation, `scale·(x − mean)/√(variance + ε) + shift`, per feature over all other axes.

    Args:
        x: Activations, with `features` entries along `feature_axis`.
        params: Scale and shift, from `batch_norm_init`.
        state: Running mean and variance, from `batch_norm_init` or the last call.
        training: Whether to use the batch's statistics and update the running ones, or use the running ones.
        feature_axis: The axis that is not reduced.
        decay: `running ← decay·running + (1 − decay)·batch`. PyTorch's `momentum` is `1 − decay`.
        epsilon: Added to the variance.
        where: Which entries are real, in a leading part of `x`'s shape, or in its rank with axes of length 1.
            The others may hold anything, and come out as 0.
        axis_name: Under `shard_map`, the mesh axis to pool statistics over. Sharded arrays need none.

    Returns:
        The output, shaped like `x`, and the new state. One value has no variance: training on it raises
        `ValueError`, or, where `where` leaves just one, gives NaN there and keeps the running statistics.

    Examples:
        >>> params, state = jc.layers.batch_norm_init(1)
        >>> y, state = jc.layers.batch_norm([[9.0], [11.0]], params, state, training=True, epsilon=0)
        >>> print(y[:, 0], state.mean, state.variance)
        [-1.  1.] [1.] [1.1]
    """
    check_flag("training", training)
    values = as_float("x", x)
    axes = _other_axes(values.shape, feature_axis)
    features = values.shape[feature_axis]
    scale, shift = _per_feature("params", params, features)
    running_mean, running_variance = _per_feature("state", state, features)
    keep, floor = in_range("decay", decay, 0, 1), in_range("epsilon", epsilon)
    real = None if where is None else _real_entries(where, values.shape)

    def masked(array: Array) -> Array:
        return array if real is None else jnp.where(real, array, 0)

    def spread(per_feature: Array) -> Array:
        return jnp.expand_dims(per_feature, axes)

    if training:
        count = _count(values, real, axes, axis_name)

        def average(array: Array) -> Array:
            return psum(jnp.sum(array, axes), axis_name) / jnp.maximum(count, 1)

        # The first mean is rounded at the scale of x, which may dwarf its spread. The second mends that.
        rough = jax.lax.stop_gradient(average(masked(values)))
        deviation = masked(values - spread(rough))
        correction = average(deviation)
        centred = masked(deviation - spread(correction))
        variance = average(centred**2)

        def blend(running: Array, batch: Array, like: Any) -> Array:
            return cast_like(jnp.where(count > 1, keep * running + (1 - keep) * batch, running), like)

        state = BatchNormState(
            blend(running_mean, rough + correction, state[0]),
            blend(running_variance, variance * (count / jnp.maximum(count - 1, 1)), state[1]),
        )
        variance = jnp.where(count > 1, variance, jnp.where(count == 1, jnp.nan, 1))
    else:
        centred, variance = masked(values - spread(running_mean)), running_variance

    y = centred * spread(scale / jnp.sqrt(variance + floor)) + spread(shift)
    return cast_like(masked(y), x), state


def _other_axes(shape: Shape, feature_axis: int) -> tuple[int, ...]:
    if not isinstance(feature_axis, int) or not -len(shape) <= feature_axis < len(shape):
        raise ValueError(f"feature_axis must be a static axis of x, of shape {shape}, got {feature_axis!r}")
    return tuple(axis for axis in range(len(shape)) if axis != feature_axis % len(shape))


def _per_feature(name: str, pair: Any, features: int) -> list[Array]:
    shapes = [jnp.shape(part) for part in pair] if isinstance(pair, tuple | list) else type(pair).__name__
    if shapes != [(features,)] * 2:
        raise ValueError(
            f"{name} must be a pair of arrays of shape ({features},), as from "
            f"`batch_norm_init({features})`, since x has {features} features; got {shapes}"
        )
    return [as_float(name, part) for part in pair]


def _real_entries(where: ArrayLike, shape: Shape) -> Array:
    mask = jnp.asarray(where)
    if mask.ndim > len(shape) or any(got not in (1, n) for got, n in zip(mask.shape, shape, strict=False)):
        raise ValueError(
            f"where must have x's shape {shape} or a leading part, with any axes of length 1, "
            f"got {mask.shape}"
        )
    return align(mask != 0, len(shape))


def _count(x: Array, real: Array | None, axes: tuple[int, ...], axis_name: AxisName) -> Array:
    """How many values each feature has, on all devices together."""
    size = axis_size(axis_name) * math.prod(x.shape[axis] for axis in axes)
    if size == 1:
        raise ValueError(
            f"x must hold more than one value per feature to train on, got shape {x.shape}; "
            "use a larger batch, or training=False"
        )
    if real is None:
        return jnp.asarray(float(size), x.dtype)
    repeats = math.prod(x.shape[axis] for axis in axes if real.shape[axis] == 1)
    return repeats * psum(jnp.sum(real, axes, dtype=x.dtype), axis_name)


@compiled("size", "alpha", "beta", "k")
def local_response_norm(
    x: ArrayLike, *, size: int = 5, alpha: ArrayLike = 1e-4, beta: ArrayLike = 0.75, k: ArrayLike = 2.0
) -> Array:
    """AlexNet's local response normalisation, `x / (k + α Σx²)^β`, with that paper's defaults.

    Args:
        x: Activations, channels last.
        size: How many channels the sum spans: `size // 2` before each one and the rest from it on, cut off
            at both ends.
        alpha: The weight of the sum. PyTorch divides its `alpha` by `size`; this does not.
        beta: The exponent.
        k: The offset.

    Examples:
        >>> print(jc.layers.local_response_norm([3.0, 4.0], size=3, alpha=1, beta=0.5, k=0))
        [0.6 0.8]
    """
    check_count("size", size)
    values = as_float("x", x)
    if values.ndim == 0:
        raise ValueError("x must have a channel axis, got shape ()")
    channels = values.shape[-1]
    squares = jnp.pad(values**2, [(0, 0)] * (values.ndim - 1) + [(size // 2, (size - 1) // 2)])
    # Differences of a cumulative sum would lose the small channels that follow a large one.
    total = sum(squares[..., start : start + channels] for start in range(size))
    return cast_like(
        values / (in_range("k", k) + in_range("alpha", alpha) * total) ** in_range("beta", beta), x
    )

"""Risks of a linear last layer whose logits are too many to hold."""

import jax.numpy as jnp

from jaxconcepts import information
from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    as_float,
    compiled,
    expand_weights,
    is_number,
    positive,
    psum,
)
from jaxconcepts._core.numerics import spread_nan
from jaxconcepts.losses import LinearLosses
from jaxconcepts.risk._means import divisor


@compiled("label_smoothing", "soft_cap", "z_loss", "chunk_size", "axis_name")
def linear_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`empirical(losses.linear_cross_entropy(features, kernel, labels, ...), weights)`, in one pass.

    Value and gradients take three matrix products, and working memory does not grow with the rows.

    Args:
        features: Shape `(..., D)`. Half precision is accumulated in float32.
        kernel: Shape `(D, C)`.
        labels: Integers of shape `(...)`.
        weights: As in `empirical`. A row of zero weight may hold any label and any features.
        bias: Shape `(C,)`. `-inf` masks a class.
        label_smoothing: As in `losses.softmax_cross_entropy`.
        soft_cap: As in `losses.linear_cross_entropy`.
        z_loss: Likewise.
        chunk_size: Likewise.
        axis_name: Under `shard_map`, the axis over which the rows are split.

    Examples:
        >>> features, kernel, labels = np.ones((3, 2)), np.zeros((2, 4)), np.array([0, 3, -100])
        >>> print(f"{jc.risk.linear_cross_entropy(features, kernel, labels, weights=labels != -100):.5f}")
        1.38629
    """
    options = bias, label_smoothing, soft_cap, z_loss, chunk_size
    return _mean(LinearLosses.of_labels(features, kernel, labels, *options), weights, axis_name)


@compiled("temperature", "chunk_size", "axis_name")
def linear_kl(
    teacher_features: ArrayLike,
    teacher_kernel: ArrayLike,
    features: ArrayLike,
    kernel: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The weighted mean of `kl_from_logits(teacher_features @ teacher_kernel, features @ kernel)`, in chunks.

    The teacher is differentiable too, at no cost unless its gradient is asked for.

    Args:
        teacher_features: Shape `(..., E)`.
        teacher_kernel: Shape `(E, C)`.
        features: The student's, of shape `(..., D)`.
        kernel: Shape `(D, C)`.
        weights: As in `linear_cross_entropy`.
        temperature: `T`, which divides both sets of logits. The result is not multiplied by `T²`.
        chunk_size: As in `linear_cross_entropy`.
        axis_name: Under `shard_map`, the axis over which the rows are split.

    Examples:
        >>> print(f"{jc.risk.linear_kl([[1.0]], [[0.0, 0.0]], [[1.0, 1.0]], [[0.0, 1.0], [0.0, 1.0]]):.5f}")
        0.43378
    """
    positive("temperature", temperature)
    extra = None if is_number(temperature, 1) else as_float("temperature", temperature)
    layers = {"teacher_": (teacher_features, teacher_kernel), "": (features, kernel)}
    return _mean(LinearLosses.of(_divergences, layers, extra, chunk_size), weights, axis_name)


def _divergences(logits: list[Array], _: None, temperature: Array | None) -> Array:
    return information.kl_from_logits(*logits, temperature=1 if temperature is None else temperature)


def _mean(losses: LinearLosses, weights: ArrayLike | None, axis_name: AxisName) -> Array:
    weights = expand_weights(weights, losses.shape).astype(losses.dtype)
    # Weights that sum to 1 would let float16 slopes underflow before any loss scale reached them.
    scale = max(weights.size, 1) if any(x.dtype == jnp.float16 for x in losses.features) else 1
    total = losses.weighted_sum(weights * (scale / divisor(weights, axis_name)))
    return spread_nan(psum(total, axis_name) / scale)

"""Risks of a linear last layer whose logits are too many to hold."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts import information, losses
from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    PyTree,
    Shape,
    as_float,
    as_labels,
    check_count,
    compiled,
    count_devices,
    expand_weights,
    fraction,
    is_number,
    positive,
    psum,
    varying_like,
    with_auto_axes,
)
from jaxconcepts.risk._chunked import RowLosses, Rows, Shared, weighted_sum
from jaxconcepts.risk._weights import divisor


@compiled("label_smoothing", "chunk_size", "axis_name")
def linear_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`empirical(softmax_cross_entropy(features @ kernel + bias, labels), weights)`, a chunk at a time.

    Value and gradients take three matrix products, and working memory does not grow with the rows.

    Args:
        features: Shape `(..., D)`. Half precision is accumulated in float32.
        kernel: Shape `(D, C)`.
        labels: Integers of shape `(...)`.
        weights: As in `empirical`. A row of zero weight may hold any label and any features.
        bias: Shape `(C,)`. `-inf` masks a class.
        label_smoothing: As in `losses.softmax_cross_entropy`.
        chunk_size: How many rows' logits are held at once. By default each device holds about as many
            logits as the kernel has entries.
        axis_name: Under `shard_map`, the axis over which the rows are split.

    Examples:
        >>> features, kernel, labels = np.ones((3, 2)), np.zeros((2, 4)), np.array([0, 3, -100])
        >>> print(f"{jc.risk.linear_cross_entropy(features, kernel, labels, weights=labels != -100):.5f}")
        1.38629
    """
    features, kernel = _layer("", features, kernel)
    classes = kernel.shape[1]
    labels, valid = as_labels("labels", labels, features.shape[:-1], classes)
    bias = None if bias is None else as_float("bias", bias)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(f"bias must have the shape ({classes},), one entry a class, got {bias.shape}")
    fraction("label_smoothing", label_smoothing)
    smoothing = None if is_number(label_smoothing, 0) else as_float("label_smoothing", label_smoothing)
    rows = Rows((features,), jnp.where(valid, labels, -1), expand_weights(weights, labels.shape))
    return _mean(_cross_entropies, rows, Shared((kernel,), (bias, smoothing)), chunk_size, axis_name)


def _cross_entropies(products: list[Array], labels: Array, extra: PyTree) -> Array:
    (logits,), (bias, smoothing) = products, extra
    logits = logits if bias is None else logits + bias[None]
    return losses.softmax_cross_entropy(logits, labels, label_smoothing=0 if smoothing is None else smoothing)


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
    teacher_features, teacher_kernel = _layer("teacher_", teacher_features, teacher_kernel)
    features, kernel = _layer("", features, kernel)
    if _logits_shape(teacher_features, teacher_kernel) != _logits_shape(features, kernel):
        raise ValueError(
            f"teacher_features @ teacher_kernel must have the shape of features @ kernel, "
            f"{_logits_shape(features, kernel)}, got {_logits_shape(teacher_features, teacher_kernel)}"
        )
    positive("temperature", temperature)
    extra = None if is_number(temperature, 1) else as_float("temperature", temperature)
    rows = Rows((teacher_features, features), None, expand_weights(weights, features.shape[:-1]))
    return _mean(_divergences, rows, Shared((teacher_kernel, kernel), extra), chunk_size, axis_name)


def _divergences(logits: list[Array], _: None, temperature: Array | None) -> Array:
    return information.kl_from_logits(*logits, temperature=1 if temperature is None else temperature)


def _layer(prefix: str, features: ArrayLike, kernel: ArrayLike) -> tuple[Array, Array]:
    def floating(name: str, value: Any) -> Array:
        """Half precision stays, since a float32 copy would be as large as the input."""
        value = jnp.asarray(value)
        return value if value.dtype in (jnp.bfloat16, jnp.float16) else as_float(prefix + name, value)

    features, kernel = floating("features", features), floating("kernel", kernel)
    if kernel.ndim != 2 or features.shape[-1:] != kernel.shape[:1] or not kernel.shape[1]:
        raise ValueError(
            f"{prefix}features and {prefix}kernel must have the shapes (..., D) and (D, C) with C ≥ 1, "
            f"got {features.shape} and {kernel.shape}"
        )
    return features, kernel


def _logits_shape(features: Array, kernel: Array) -> Shape:
    return (*features.shape[:-1], kernel.shape[1])


def _mean(
    row_losses: RowLosses, rows: Rows, shared: Shared, chunk_size: int | None, axis_name: AxisName
) -> Array:
    size, leading = rows.weights.size, rows.weights.ndim
    chunk_size = _default_chunk_size(rows, shared) if chunk_size is None else chunk_size
    check_count("chunk_size", chunk_size)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((rows.features, shared.kernels)))
    # Weights that sum to 1 would let float16 slopes underflow before any loss scale reached them.
    scale = max(size, 1) if any(features.dtype == jnp.float16 for features in rows.features) else 1

    def mean(rows: Rows, shared: Shared) -> Array:
        rows = jax.tree.map(lambda leaf: leaf.reshape(size, *leaf.shape[leading:]), rows)
        weights = rows.weights.astype(dtype)
        rows = rows._replace(weights=weights * (scale / divisor(weights, axis_name)))
        shared = shared._replace(extra=jax.tree.map(lambda leaf: leaf.astype(dtype), shared.extra))
        # Marked here, the kernel's gradient is summed over devices once rather than once a chunk.
        rows, shared = varying_like((rows, shared), (rows, shared))
        return psum(weighted_sum(row_losses, chunk_size, rows, shared), axis_name) / scale

    return with_auto_axes(mean, rows, shared)


def _default_chunk_size(rows: Rows, shared: Shared) -> int:
    """Fewer rows would spend the time adding up the kernel's gradient, or going round the loop."""
    width, classes = shared.kernels[-1].shape
    return (count_devices((rows, shared)) or 1) * max(width, 128, 2**20 // classes)

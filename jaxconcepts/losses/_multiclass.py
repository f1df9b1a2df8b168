"""Losses for any number of classes."""

import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    as_data,
    as_float,
    as_labels,
    classes_last,
    compiled,
    fraction,
    is_number,
    masked_logits,
    nan_unless,
    numerics,
    same_shape,
)
from jaxconcepts.losses import _labels, _soft_targets


def zero_one(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """1 where `f ≠ y` and 0 elsewhere, on arrays of one shape. Predictions are labels, not scores.

    Examples:
        >>> print(jc.losses.zero_one([2, 0, 1], [2, 1, 1]))
        [0. 1. 0.]
    """
    labels = as_data("predictions and targets", (predictions, targets))
    return _zero_one(*labels)


@compiled()
def _zero_one(predictions: ArrayLike, targets: ArrayLike) -> Array:
    f, y = same_shape(predictions=predictions, targets=targets, scalars=True)
    # Float32 cannot tell large integers apart, so the originals are compared as well.
    differ = (f != y) | (jnp.asarray(predictions) != jnp.asarray(targets))
    return nan_unless(~jnp.isnan(f) & ~jnp.isnan(y), differ.astype(f.dtype))


@compiled("axis")
def log_loss(probabilities: ArrayLike, labels: ArrayLike, *, axis: int = -1) -> Array:
    """`−log p[y]`, unclipped.

    Args:
        probabilities: Shape `(..., C)`, used as they are. An entry outside [0, 1] gives NaN.
        labels: Integers of shape `(...)`. One outside `range(C)` gives NaN.
        axis: The class axis.

    Examples:
        >>> print(f"{jc.losses.log_loss([0.25, 0.75], 0):.5f}")
        1.38629
    """
    p = classes_last("probabilities", as_float("probabilities", probabilities), axis)
    labels, valid = as_labels("labels", labels, p.shape[:-1], p.shape[-1])
    valid &= jnp.all((p >= 0) & (p <= 1), axis=-1)
    return numerics.only_valid(lambda own: 0 - numerics.log(own), valid, _labels.pick(p, labels)[..., 0])


@compiled("label_smoothing", "axis")
def softmax_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    label_smoothing: ArrayLike = 0.0,
    axis: int = -1,
    where: ArrayLike | None = None,
) -> Array:
    """`−Σ t log softmax(z)`, which for a label `y` is `−log softmax(z)[y]`.

    Args:
        logits: `z`, of shape `(..., C)`. `-inf` masks a class.
        targets: Integer labels of shape `(...)`, or probabilities `t` shaped like `logits`.
        label_smoothing: `ε` between 0 and 1. The targets become `(1 − ε)·t + ε·uniform`, uniform over the
            classes that are not masked.
        axis: The class axis.
        where: The classes to keep, as booleans that broadcast to `logits`.

    Returns:
        Shape `(...)`. A label out of range or a negative probability gives NaN, and a target on a masked
        class gives `inf`.

    Examples:
        >>> print(f"{jc.losses.softmax_cross_entropy([30.0, 0.0, -np.inf], 0):.4e}")
        9.3576e-14
        >>> print(f"{jc.losses.softmax_cross_entropy([0.0, 0.0], [0.25, 0.75]):.5f}")
        0.69315
    """
    shape, targets = jnp.asarray(logits).shape, jnp.asarray(targets)
    logits = masked_logits("logits", logits, axis, where)
    smoothing, allowed = fraction("label_smoothing", label_smoothing)
    smooth = not is_number(label_smoothing, 0)
    if targets.shape == shape:
        targets = classes_last("targets", as_float("targets", targets).astype(logits.dtype), axis)
        valid = _soft_targets.in_domain(targets)
        if smooth:
            targets = (1 - smoothing) * numerics.finite_part(targets) + smoothing * _labels.uniform(logits)
        return nan_unless(allowed & valid, _soft_targets.loss_and_slope(logits, targets)[0])
    if targets.shape != logits.shape[:-1]:
        raise ValueError(
            f"targets must be labels of shape {logits.shape[:-1]} or probabilities of shape {shape}, "
            f"got {targets.shape}"
        )
    labels, valid = as_labels("targets", targets, logits.shape[:-1], logits.shape[-1])
    logits += jnp.zeros_like(labels, logits.dtype)[..., None]  # Takes on the sharding of the labels.
    loss, _ = _labels.loss_and_slope(logits, labels)
    if smooth:
        loss += numerics.times(smoothing, _labels.smoothing_cost(logits, labels))
    return nan_unless(allowed & valid, loss)

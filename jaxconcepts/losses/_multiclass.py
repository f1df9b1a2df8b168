"""Losses for any number of classes."""

import jax
import jax.numpy as jnp

from jaxconcepts import _numerics, _simplex
from jaxconcepts._arguments import (
    as_labels,
    classes_last,
    fraction,
    is_number,
    masked_logits,
    nan_unless,
    same_shape,
)
from jaxconcepts._checks import as_float
from jaxconcepts._compile import compiled
from jaxconcepts._types import Array, ArrayLike


@compiled()
def zero_one(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """1 where `f ≠ y` and 0 elsewhere, on arrays of one shape. Predictions are labels, not scores.

    Examples:
        >>> print(jc.losses.zero_one([2, 0, 1], [2, 1, 1]))
        [0. 1. 0.]
    """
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
    return nan_unless(valid, 0 - _numerics.log(jnp.where(valid, _pick(p, labels), 1)))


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
    logits, targets = as_float("logits", logits), jnp.asarray(targets)
    shifted = _simplex.shift(masked_logits("logits", logits, axis, where))
    *rows, classes = shifted.logits.shape
    _, log_p = _simplex.softmax(shifted.logits)
    if targets.shape == logits.shape:
        targets = classes_last("targets", as_float("targets", targets), axis)
        allowed = (targets >= 0) & (targets < jnp.inf)
        valid = jnp.all(allowed, axis=-1)
        loss = _simplex.expectation(jnp.where(allowed, targets, 0), -log_p)
    elif targets.shape == tuple(rows):
        labels, valid = as_labels("targets", targets, tuple(rows), classes)
        loss = _label_loss(shifted.logits, labels)
    else:
        raise ValueError(
            f"targets must be labels of shape {tuple(rows)} or probabilities of shape {logits.shape}, "
            f"got {targets.shape}"
        )
    if not is_number(label_smoothing, 0):
        smoothing, allowed = fraction("label_smoothing", label_smoothing)
        kept = shifted.logits > -jnp.inf
        uniform_loss = jnp.sum(jnp.where(kept, -log_p, 0), axis=-1) / jnp.maximum(jnp.sum(kept, axis=-1), 1)
        loss = _numerics.times(1 - smoothing, loss) + smoothing * uniform_loss
        valid &= allowed
    return nan_unless(valid & shifted.valid[..., 0], loss)


def _is_label(labels: Array, classes: int) -> Array:
    return labels[..., None] == jax.lax.broadcasted_iota(
        labels.dtype, (1,) * labels.ndim + (classes,), labels.ndim
    )


def _pick(x: Array, labels: Array) -> Array:
    return jnp.sum(jnp.where(_is_label(labels, x.shape[-1]), x, 0), axis=-1)


def _label_loss(shifted: Array, labels: Array) -> Array:
    return -_pick(_simplex.softmax(shifted)[1], labels)

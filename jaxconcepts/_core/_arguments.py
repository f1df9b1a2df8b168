"""The arguments that losses and divergences share: paired arrays, class axes, masks and labels."""

from typing import Any

import jax.numpy as jnp

from jaxconcepts._core._checks import as_float, spread
from jaxconcepts._core._types import Array, ArrayLike, Shape


def same_shape(*, scalars: bool = False, **named: ArrayLike) -> list[Array]:
    """Float arrays of one shape and type. With `scalars`, a scalar stands for an array filled with it."""
    arrays = {name: as_float(name, value) for name, value in named.items()}
    shaped = [(name, array.shape) for name, array in arrays.items() if array.ndim or not scalars]
    for name, shape in shaped[1:]:
        if shape != shaped[0][1]:
            raise ValueError(f"{name} must have the shape of {shaped[0][0]}, {shaped[0][1]}, got {shape}")
    dtype = float_type(*named.values())
    return list(jnp.broadcast_arrays(*(array.astype(dtype) for array in arrays.values())))


def float_type(*values: ArrayLike) -> Any:
    """The type to compute in: at least float32, and not widened by integers or Python numbers."""
    return as_float("", jnp.zeros((), jnp.result_type(*map(jnp.asarray, values)))).dtype


def classes_last(name: str, array: Array, axis: int) -> Array:
    """Move the class axis to the end."""
    if isinstance(axis, bool) or not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
        raise ValueError(
            f"axis must be a static integer naming an axis of {name} {array.shape}, got {axis!r}"
        )
    if array.shape[axis] == 0:
        raise ValueError(f"{name} must have at least one class along axis {axis}, got {array.shape}")
    return jnp.moveaxis(array, axis, -1)


def masked_logits(name: str, logits: ArrayLike, axis: int, where: ArrayLike | None) -> Array:
    """Float logits with the classes last, and `-inf` outside `where`."""
    logits = as_float(name, logits)
    if where is not None:
        where = jnp.asarray(where)
        if jnp.issubdtype(where.dtype, jnp.inexact):  # An additive mask would be read the wrong way round.
            raise ValueError(f"where must be boolean, true for the classes to keep, got {where.dtype}")
        logits = jnp.where(spread("where", where, logits.shape), logits, -jnp.inf)
    return classes_last(name, logits, axis)


def as_labels(name: str, labels: ArrayLike, shape: Shape, classes: int) -> tuple[Array, Array]:
    """Class labels as int32, with 0 for those out of range, and which were in range."""
    labels = jnp.asarray(labels)
    if labels.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, one label an observation, got {labels.shape}")
    if labels.size and not (jnp.issubdtype(labels.dtype, jnp.integer) or labels.dtype == bool):
        raise ValueError(f"{name} must be integers to serve as class labels, got {labels.dtype}")
    if labels.dtype.itemsize < 4:  # A narrow type may not hold `classes`.
        labels = labels.astype(jnp.int32)
    valid = (labels >= 0) & (labels < classes)
    return jnp.where(valid, labels, 0).astype(jnp.int32), valid

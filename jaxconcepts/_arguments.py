"""The arguments that losses and divergences share: paired arrays, class axes, masks, labels, options."""

import numbers
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxconcepts._checks import as_float
from jaxconcepts._types import Array, ArrayLike, Shape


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


def spread(name: str, array: Array, shape: Shape) -> Array:
    """Broadcast `array` to `shape`, which it must not enlarge."""
    trailing = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in trailing):
        raise ValueError(f"{name} must broadcast to the shape {shape}, got {array.shape}")
    return jnp.broadcast_to(array, shape)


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


def option(
    name: str, value: Any, expected: str, allowed: Callable[[Any], Any], *, shape: Shape = ()
) -> tuple[Array, Array]:
    """A numeric option and whether it is `allowed`: a wrong number raises, a wrong array is replaced by 1."""
    if not isinstance(value, numbers.Real | list | tuple) and not hasattr(value, "dtype"):
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    if isinstance(value, numbers.Real) and not allowed(value):
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    array = as_float(name, float(value) if isinstance(value, numbers.Real) else value)
    if array.ndim and not shape:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}")
    array = spread(name, array, shape) if array.ndim else array
    return jnp.where(allowed(array), array, 1), allowed(array)


def is_number(value: Any, number: float) -> bool:
    """Whether an option is known while tracing to be `number`, so that its arithmetic can be left out."""
    return isinstance(value, numbers.Real) and value == number


def positive(name: str, value: Any, *, shape: Shape = ()) -> tuple[Array, Array]:
    return option(name, value, "positive and finite", lambda x: (x > 0) & (x < jnp.inf), shape=shape)


def fraction(name: str, value: Any) -> tuple[Array, Array]:
    return option(name, value, "between 0 and 1", lambda x: (x >= 0) & (x <= 1))


def only_valid(function: Callable[..., Array], valid: Array, *arrays: Array) -> Array:
    """An elementwise `function(*arrays)` where `valid`, else NaN with zero derivatives."""
    return nan_unless(valid, function(*(jnp.where(valid, array, 1) for array in arrays)))


def nan_unless(valid: Array, result: Array) -> Array:
    return jnp.where(valid, result, jnp.nan)

"""Conversions and checks of arguments. Errors name the argument, what came and what was expected."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core._inputs import is_concrete, is_key
from jaxconcepts._core._types import Array, ArrayLike, PyTree, Shape
from jaxconcepts._core.numerics import nan_unless

REFUSED_TYPES = TypeError, ValueError, IndexError
"""What tracing a user's function may raise if it insists on a type, such as integers for its indices."""


def as_float(name: str, value: ArrayLike) -> Array:
    """A real array of at least float32."""
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError(f"{name} must be real, got {array.dtype}")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def as_float_tree(name: str, tree: PyTree) -> PyTree:
    """`as_float` of every leaf."""

    def convert(path: Any, leaf: Any) -> Array:
        if is_key(leaf) or not (isinstance(leaf, numbers.Number) or hasattr(leaf, "dtype")):
            got = "a random key" if is_key(leaf) else type(leaf).__name__
            raise ValueError(
                f"{name} must hold only arrays of numbers, got {got} at {jax.tree_util.keystr(path)}; "
                "filter an Equinox model with `eqx.partition`, split an nnx model with `nnx.split`"
            )
        return as_float(name, leaf)

    return jax.tree.map_with_path(convert, tree)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: Any, *, minimum: int = 1) -> None:
    """Require a static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a static integer of at least {minimum}, got {value!r}")


def check_like(name: str, tree: PyTree, reference_name: str, reference: PyTree) -> None:
    """Require the structure and shapes of `reference`."""
    got: Any = jax.tree.structure(tree)
    expected = jax.tree.structure(reference)
    if got != expected:
        raise ValueError(f"{name} must have the structure of {reference_name}, {expected}, got {got}")
    for (path, leaf), other in zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(reference), strict=True):
        if jnp.shape(leaf) != jnp.shape(other):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must have the shape it has in {reference_name}, "
                f"{jnp.shape(other)}, got {jnp.shape(leaf)}"
            )


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be a static True or False, got {value!r}")


def refuse_if(fault: ArrayLike | None, message: str) -> None:
    """Raise if the fault is known now. Under `jit` it is not, and the caller's result must be NaN."""
    if fault is not None and is_concrete(fault) and np.asarray(fault).any():
        raise ValueError(message)


def spread(name: str, array: Array, shape: Shape) -> Array:
    """Broadcast `array` to `shape`, which it must not enlarge."""
    trailing = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in trailing):
        raise ValueError(f"{name} must broadcast to the shape {shape}, got {array.shape}")
    return jnp.broadcast_to(array, shape)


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


def not_negative(name: str, value: Any, *, shape: Shape = ()) -> tuple[Array, Array]:
    return option(name, value, "finite and at least 0", lambda x: (x >= 0) & (x < jnp.inf), shape=shape)


def fraction(name: str, value: Any) -> tuple[Array, Array]:
    return option(name, value, "between 0 and 1", lambda x: (x >= 0) & (x <= 1))


def in_range(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float | Array:
    """A scalar in `[low, high]`. Outside it, a Python number is an error and an array becomes NaN."""
    if isinstance(value, numbers.Real) and low <= float(value) <= high:
        return float(value)
    array, allowed = option(name, value, f"in [{low:g}, {high:g}]", lambda x: (low <= x) & (x <= high))
    return nan_unless(allowed, array)

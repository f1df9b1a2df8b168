"""Conversions and checks of arguments. Errors name the argument, what came and what was expected."""

import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._types import Array, ArrayLike, PyTree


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
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if is_key or not (isinstance(leaf, numbers.Number) or hasattr(leaf, "dtype")):
            got = "a random key" if is_key else type(leaf).__name__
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

"""Pytrees that mix arrays with what JAX cannot trace: options, strings and functions."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconcepts._core._types import PyTree


@jax.tree_util.register_static
class Static:
    """A value that JAX holds fixed, compared by value, or by identity if it has no hash."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self.identity = type(value), value
        except TypeError:
            self.identity = type(value), id(value)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.identity == other.identity


class Skeleton(NamedTuple):
    """All of a pytree but its arrays, which have `None` among `leaves`."""

    treedef: Any
    leaves: tuple[Static | None, ...]

    def filled(self, arrays: Sequence[Any]) -> PyTree:
        if len(arrays) == len(self.leaves):
            return self.treedef.unflatten(arrays)
        remaining = iter(arrays)
        return self.treedef.unflatten(next(remaining) if leaf is None else leaf.value for leaf in self.leaves)

    def is_plain(self) -> bool:
        """Whether it holds only values, and no object whose behaviour could change."""
        return all(leaf is None or is_plain(leaf.value) for leaf in self.leaves)


def partition(tree: PyTree) -> tuple[list[Any], Skeleton]:
    leaves, treedef = jax.tree.flatten(tree)
    fixed = tuple(None if is_array(leaf) else Static(leaf) for leaf in leaves)
    return [leaf for leaf in leaves if is_array(leaf)], Skeleton(treedef, fixed)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def is_plain(value: Any) -> bool:
    return isinstance(value, str | numbers.Number | np.generic | np.dtype | type | jax.ShapeDtypeStruct)


def freeze(tree: PyTree) -> PyTree:
    """Hide from JAX's transformations every leaf that is not an array."""
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else Static(leaf), tree)


def thaw(tree: PyTree) -> PyTree:
    """Undo `freeze`."""

    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda node: node.value if is_static(node) else node, tree, is_leaf=is_static)

"""A user's parameters as the leaves that count, in at least float32, and the frozen rest."""

import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxconcepts._core import REFUSED_TYPES, Array, PyTree, as_float_tree, is_floating, is_key, static_mask

R = TypeVar("R")


class Parameters:
    """The leaves that count are `leaves`, all of one type, and `treedef` has `None` for the others."""

    def __init__(self, params: PyTree, mask: Any, *, widen: bool, count_integers: bool) -> None:
        self._whole_treedef: Any
        self.treedef: Any
        self._given, self._whole_treedef = jax.tree.flatten(params)
        self._widen = widen
        chosen = [True] * len(self._given) if mask is None else jax.tree.leaves(static_mask(mask, params))
        self._counts = [
            flag and not _is_flag_or_key(leaf) and (count_integers or not _is_integer(leaf))
            for flag, leaf in zip(chosen, self._given, strict=True)
        ]
        self._floats, self.treedef = jax.tree.flatten(as_float_tree("params", self.select(params)))
        if not self._floats:
            raise ValueError(
                f"params must hold at least one array of numbers that counts, got {self.treedef}"
            )
        self.leaves = [leaf.astype(jnp.result_type(*self._floats)) for leaf in self._floats]

    def select(self, tree: PyTree) -> PyTree:
        """A tree like the parameters, with `None` for the frozen leaves."""
        pairs = zip(jax.tree.leaves(tree), self._counts, strict=True)
        return self._whole_treedef.unflatten(leaf if counts else None for leaf, counts in pairs)

    def template(self) -> PyTree:
        """Zeros shaped like the leaves that count."""
        return self.treedef.unflatten(jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves)

    def whole(self, leaves: Sequence[Array]) -> PyTree:
        """The parameters for the model, with these in place of `leaves`."""
        remaining = zip(leaves, self._floats, strict=True)

        def restored(given: Any, counts: bool) -> Any:
            if not counts:
                return self.widened(given)
            leaf, wide = next(remaining)
            return leaf.astype(given.dtype if _is_narrow(given) and not self._widen else wide.dtype)

        return self._whole_treedef.unflatten(map(restored, self._given, self._counts))

    def widened(self, tree: PyTree) -> PyTree:
        """Inputs in types that go with those of `whole`."""
        return jax.tree.map(lambda x: x.astype(jnp.float32) if self._widen and _is_narrow(x) else x, tree)


def with_parameters(use: Callable[[Parameters], R], params: PyTree, mask: Any, inputs: PyTree = None) -> R:
    """`use(parameters)`, which traces the model, in the first form that the model takes.

    Half precision is widened and integers become floats, unless the model insists on their types. Then the
    first stay narrow, and the second, which must be indices or counters, are frozen.
    """
    leaves = jax.tree.leaves(params)
    has_narrow = any(map(_is_narrow, jax.tree.leaves((leaves, inputs))))
    is_mixed = {_is_integer(leaf) for leaf in leaves if not _is_flag_or_key(leaf)} == {True, False}
    *forms, last = (
        {"widen": widen, "count_integers": integers}
        for widen, integers in itertools.product(
            [True, False][: 1 + has_narrow], [True, False][: 1 + is_mixed]
        )
    )
    for form in forms:
        try:
            return use(Parameters(params, mask, **form))
        except REFUSED_TYPES:
            continue
    return use(Parameters(params, mask, **last))


def _is_narrow(leaf: Any) -> bool:
    return is_floating(leaf) and leaf.dtype.itemsize < 4


def _is_integer(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Integral) or (
        hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.integer)
    )


def _is_flag_or_key(leaf: Any) -> bool:
    return is_key(leaf) or getattr(leaf, "dtype", type(leaf)) == bool  # noqa: E721

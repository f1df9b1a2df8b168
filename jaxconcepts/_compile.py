"""`jax.jit` for public functions, whose arguments mix arrays, lists, options and models."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._types import PyTree

P = ParamSpec("P")
R = TypeVar("R")


def compiled(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function, tracing its arrays and holding all else (models, strings, flags) fixed.

    Numbers and lists of numbers become arrays, except in the arguments named in `static`. Those keep
    their Python numbers, so that the function can check them or branch on them, and still take arrays.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        def run(treedef: Any, fixed: tuple[_Fixed | None, ...], traced: list[Any]) -> R:
            leaves = [
                array if held is None else held.value for held, array in zip(fixed, traced, strict=True)
            ]
            call: Callable[..., R] = function
            return call(**jax.tree.unflatten(treedef, leaves))

        run.__name__ = run.__qualname__ = function.__name__
        jitted = jax.jit(run, static_argnums=(0, 1))

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = {
                name: jax.tree.map(_as_option, value) if name in static else as_arrays(value)
                for name, value in signature.bind(*args, **kwargs).arguments.items()
            }
            leaves, treedef = jax.tree.flatten(arguments)
            fixed = tuple(None if _is_traceable(leaf) else _Fixed(leaf) for leaf in leaves)
            return jitted(treedef, fixed, [leaf if _is_traceable(leaf) else None for leaf in leaves])

        return wrapper

    return decorate


def as_arrays(tree: PyTree) -> PyTree:
    """Make an array of each list of numbers, data frame or NumPy value in a pytree. Other lists stay."""
    return jax.tree.map(_as_array, tree, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(node: Any) -> bool:
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, numbers.Number | np.bool_) for item in node):
        return True
    return all(map(_is_list_of_numbers, node)) and len({np.shape(item) for item in node}) == 1


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) or type(leaf) is bool:
        return leaf
    if type(leaf) is float or (type(leaf) is int and abs(leaf) < 2**31):
        return jnp.asarray(leaf)  # Weakly typed, as a Python number is.
    if not (isinstance(leaf, list | int) or hasattr(leaf, "__array__")):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "OSU":
        raise ValueError(f"expected numbers, got an array of {array.dtype}")
    if array.dtype == np.longdouble:
        return array.astype(float)
    if array.dtype.kind in "iu" and array.size:
        # JAX would wrap a 64-bit count around without a word.
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.min() < limits.min or array.max() > limits.max:
            return array.astype(float)
    return array


def _as_option(leaf: Any) -> Any:
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _is_traceable(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


class _Fixed:
    """A static argument, compared by value, or by identity if it has no hash."""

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
        return isinstance(other, _Fixed) and self.identity == other.identity

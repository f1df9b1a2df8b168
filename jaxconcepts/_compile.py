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

        def run(arguments: PyTree) -> R:
            call: Callable[..., R] = function
            return call(**thaw(arguments))

        run.__name__ = run.__qualname__ = function.__name__
        jitted = jax.jit(run)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = {
                name: jax.tree.map(_as_option, value) if name in static else as_arrays(value)
                for name, value in signature.bind(*args, **kwargs).arguments.items()
            }
            return jitted(freeze(arguments))

        return wrapper

    return decorate


def freeze(tree: PyTree) -> PyTree:
    """Hide from JAX's transformations every leaf that is not an array."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array | np.ndarray) else _Fixed(leaf), tree)


def thaw(tree: PyTree) -> PyTree:
    """Undo `freeze`."""

    def is_fixed(node: Any) -> bool:
        return isinstance(node, _Fixed)

    return jax.tree.map(lambda node: node.value if is_fixed(node) else node, tree, is_leaf=is_fixed)


def is_concrete(value: Any) -> bool:
    """Whether Python can read the value now, which it cannot under `jit` or `vmap`."""
    try:
        np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return False
    return True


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


@jax.tree_util.register_static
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

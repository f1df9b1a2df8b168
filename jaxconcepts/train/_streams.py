"""Batches from an iterator: checked, copied, and stacked into blocks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxconcepts._core import Array, PyTree, Shape, is_key, on_cpu
from jaxconcepts.train._batches import as_numbers
from jaxconcepts.train._result import Position

MAX_BLOCK_ROWS, _BLOCK_BYTES = 32, 2**22


class StackedBatches(NamedTuple):
    """The batches of the steps from `first` on, stacked. A compiled loop reads it as it does a `Dataset`."""

    data: PyTree
    first: Array | np.ndarray

    def batch(self, position: Position) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[position.step - self.first], self.data)

    def after(self, position: Position) -> Position:
        return position._replace(step=position.step + 1)


def is_stream(data: Any) -> bool:
    """Whether `data` gives batches when iterated, rather than being arrays or a pytree of them."""
    if hasattr(data, "__array__") or isinstance(data, str | bytes | Mapping):
        return False
    return isinstance(data, Iterable) and jax.tree_util.all_leaves([data])


def checked(batch: PyTree) -> PyTree:
    """A stream's batch as arrays."""
    if all(map(_needs_no_check, jax.tree.leaves(batch))):
        return batch
    batch = as_numbers(batch)
    if others := [x for x in jax.tree.leaves(batch) if not (hasattr(x, "dtype") or isinstance(x, bool))]:
        raise ValueError(f"data must yield pytrees of arrays, got one with a {type(others[0]).__name__}")
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf), batch)


def copied(batch: PyTree) -> PyTree:
    """With copies of the arrays that a loader may refill while a step runs."""

    def copy(array: Any) -> Any:
        if isinstance(array, jax.Array) and isinstance(array.sharding, NamedSharding):
            return jax.device_put(array, may_alias=False).block_until_ready()
        own = _empty(array.shape, array.dtype)
        own[...] = array
        return own

    return jax.tree.map(lambda leaf: copy(leaf) if _is_on_host(leaf) else leaf, batch)


def block_rows(shapes: Iterable[tuple[Shape, Any]]) -> int:
    """How many batches with arrays of these shapes and types make a block."""
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
    return max(1, min(MAX_BLOCK_ROWS, _BLOCK_BYTES // max(size, 1)))


def blocks(batches: Iterator[PyTree]) -> Iterator[tuple[PyTree, int]]:
    """Consecutive batches of one shape, copied into the rows of a block, and how many rows they fill."""

    def kind(flat: tuple[list[Any], Any]) -> Any:
        return flat[1], [(leaf.shape, leaf.dtype, _is_on_host(leaf)) for leaf in flat[0]]

    for (structure, types), group in itertools.groupby(map(jax.tree.flatten, batches), kind):
        filled = rows = block_rows((shape, dtype) for shape, dtype, _ in types)
        while filled == rows:
            stacks: list[Any] = [
                _empty((rows, *shape), dtype) if on_host else [None] * rows for shape, dtype, on_host in types
            ]
            filled = 0
            for filled, (leaves, _) in enumerate(itertools.islice(group, rows), 1):
                for stack, leaf in zip(stacks, leaves, strict=True):
                    stack[filled - 1] = leaf
            if filled:
                yield jax.tree.unflatten(structure, [_as_array(stack, filled) for stack in stacks]), filled


def _is_on_host(leaf: Any) -> bool:
    """On a CPU, `jax.device_put` may leave an array in NumPy's memory."""
    return isinstance(leaf, np.ndarray) or (on_cpu() and not is_key(leaf))


def _as_array(stack: np.ndarray | list[Any], filled: int) -> np.ndarray | Array:
    """Rows on a device are stacked there."""
    if isinstance(stack, np.ndarray):
        return stack
    return _stacked(stack[:filled] + stack[:1] * (len(stack) - filled))


_stacked = jax.jit(jnp.stack)


def _empty(shape: Shape, dtype: Any) -> np.ndarray:
    """In JAX's type and, if it is large, at a multiple of 64, which spares JAX a second copy on a CPU."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if (size := math.prod(shape) * dtype.itemsize) < 2**16:
        return np.empty(shape, dtype)
    room = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % 64)


def _needs_no_check(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return leaf.itemsize <= 4 and leaf.dtype.kind in "biuf"
    return isinstance(leaf, jax.Array)

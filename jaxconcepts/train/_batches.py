"""Full batches cut from an endless stream of shuffled epochs."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import Array, PyTree, as_data, check_count, compiled, count_examples, is_none
from jaxconcepts.train._result import Position
from jaxconcepts.train._shuffle import seed_of, shuffled_batch

BatchSize: TypeAlias = int | dict[Any, int | None] | None


def batches(
    key: Array, data: PyTree, batch_size: BatchSize, *, steps: int | None = None, start: int = 0
) -> Iterator[PyTree]:
    """Shuffled batches, all of full size, with nothing dropped or padded.

    Each epoch is a fresh permutation of the examples, and a batch may end one epoch and begin the next.
    These are the batches that `fit` trains on with the same key.

    Args:
        key: A random key.
        data: A pytree of arrays with examples along axis 0. It is held on the device.
        batch_size: At most the number of examples. If `data` is a dictionary of terms with their own
            examples, a dictionary of sizes, in which `None` takes a term whole.
        steps: How many batches to yield. By default the stream never ends.
        start: How many batches to skip, at no cost.

    Examples:
        >>> stream = jc.train.batches(jax.random.key(0), jnp.arange(3), 2, steps=3)
        >>> print(jnp.bincount(jnp.concatenate(list(stream))))
        [2 2 2]
    """
    if not isinstance(batch_size, dict):
        check_count("batch_size", batch_size)
    dataset = Dataset.of(data, batch_size)
    start = int(start) if isinstance(start, jax.Array | np.ndarray) and start.dtype.kind in "iu" else start
    check_count("start", start, minimum=0)
    if steps is not None:
        check_count("steps", steps, minimum=0)
    key_data, sizes = seed_of(key), dataset.sizes()

    def batch(number: int) -> PyTree:
        epoch, offset = _divmod(jax.tree.map(lambda size: np.array(number * size), dataset.batch_size), sizes)
        return _batch(dataset.data, dataset.batch_size, Position(None, epoch, offset, key_data))  # type: ignore[arg-type]

    return map(batch, itertools.islice(itertools.count(int(start)), steps))


class Dataset(NamedTuple):
    """Arrays on the device, and the size of their batches: one, one for each term, or `None` for all."""

    data: PyTree
    batch_size: BatchSize

    @classmethod
    def of(cls, data: PyTree, batch_size: BatchSize) -> "Dataset":
        """The checked arrays, copied to the device now rather than at each call."""
        data = jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if hasattr(leaf, "dtype") else leaf, as_numbers(data)
        )
        if isinstance(batch_size, dict):
            if not isinstance(data, dict) or data.keys() != batch_size.keys():
                terms = list(data) if isinstance(data, dict) else "none"
                raise ValueError(f"batch_size must name the terms of data, {terms}, got {list(batch_size)}")
            for term, own in batch_size.items():
                _check_batch_size(f"[{term!r}]", data[term], own)
        else:
            _check_batch_size("", data, batch_size)
        return cls(data, jax.tree.map(int, batch_size))

    def sizes(self) -> PyTree:
        """The numbers of examples, shaped like `batch_size`."""
        return self._by_term(lambda _, data: count_examples("data", data))

    def steps_per_epoch(self) -> int:
        steps = jax.tree.map(lambda size, own: -(-size // own), self.sizes(), self.batch_size)
        return max(jax.tree.leaves(steps), default=1)

    def batch(self, position: Position) -> PyTree:
        if self.batch_size is None:
            return self.data

        def cut(batch_size: int, data: PyTree, epoch: Array, offset: Array) -> PyTree:
            return shuffled_batch(position.key_data, data, epoch, offset, batch_size)  # type: ignore[arg-type]

        batch = self._by_term(cut, position.epoch, position.offset)
        if not isinstance(self.batch_size, dict):
            return batch
        return {term: self.data[term] if own is None else own for term, own in batch.items()}

    def after(self, position: Position) -> Position:
        """The position after one more batch."""
        step, epoch, offset, key_data = position
        if self.batch_size is None:
            return Position(step + 1, epoch + 1, offset, key_data)
        epochs, offset = _divmod(jax.tree.map(jnp.add, offset, self.batch_size), self.sizes())
        return Position(step + 1, jax.tree.map(jnp.add, epoch, epochs), offset, key_data)

    def _by_term(self, function: Any, *rest: PyTree) -> PyTree:
        def call(batch_size: int | None, *args: Any) -> Any:
            return None if batch_size is None else function(batch_size, *args)

        return jax.tree.map(call, self.batch_size, self.data, *rest, is_leaf=is_none)


def as_numbers(data: PyTree) -> PyTree:
    if any(map(np.ma.is_masked, jax.tree.leaves(data))):
        raise ValueError(
            "data must have no masked entries, since only the objective knows how to leave them out; "
            "fill them, and give them a weight of 0, as in (inputs, targets.filled(0), ~targets.mask)"
        )
    return as_data("data", data)


def _check_batch_size(term: str, data: PyTree, batch_size: int | None) -> None:
    if batch_size is None:
        return
    check_count(f"batch_size{term}", batch_size)
    if isinstance(data, dict) and all(isinstance(own, tuple | list) for own in data.values()):
        sizes = {name: count_examples(f"data[{name!r}]", own) for name, own in data.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(
                f"batch_size must be a dictionary with a size for each term of data, whose numbers of "
                f"examples differ, {sizes}, got {batch_size}"
            )
    if batch_size > (size := count_examples(f"data{term}", data)):
        raise ValueError(f"batch_size{term} must be at most the {size} examples of data, got {batch_size}")


def _divmod(used: PyTree, sizes: PyTree) -> tuple[PyTree, PyTree]:
    return jax.tree.map(operator.floordiv, used, sizes), jax.tree.map(operator.mod, used, sizes)


@compiled("batch_size")
def _batch(data: PyTree, batch_size: BatchSize, position: Position) -> PyTree:
    return Dataset(data, batch_size).batch(position)

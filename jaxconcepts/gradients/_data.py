"""Data as one batch or as many."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax

from jaxconcepts._core import Batch, batch_bar

R = TypeVar("R")


def batches_of(name: str, data: Any, likelihood: Any) -> Iterable[Any]:
    """`data` if it is an iterable of batches, or else a list of that one batch."""
    if isinstance(data, Mapping):
        return [data]
    if isinstance(data, tuple | list):
        # Tuples of inputs and of heads look like a pair of batches.
        is_pair = isinstance(data, tuple) and isinstance(likelihood, tuple | list)
        return data if all(map(_looks_like_a_batch, data)) and not is_pair else [data]
    if hasattr(data, "shape") or not isinstance(data, Iterable):
        raise ValueError(
            f"{name} must be a batch (inputs, targets) or an iterable of batches, got {type(data).__name__}"
        )
    return data


def over_batches(function: Callable[[Batch], R], batches: Iterable[Batch], progress: bool) -> list[R]:
    results = []
    with batch_bar(progress, batches) as advance:
        for batch in batches:
            results.append(function(batch))
            # Waiting for the one before keeps the loader, and the bar, from running ahead of the device.
            jax.block_until_ready(results[-2:-1])
            advance()
    if not results:
        raise ValueError("data must hold at least one batch, got none")
    return results


def _looks_like_a_batch(item: Any) -> bool:
    if isinstance(item, Mapping):
        return all(map(_looks_like_a_batch, item.values()))
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        return False
    return isinstance(item, tuple) or not all(
        isinstance(leaf, numbers.Number) for leaf in jax.tree.leaves(item)
    )

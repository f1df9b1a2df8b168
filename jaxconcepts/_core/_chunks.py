"""The one loop over chunks of rows, which bounds working memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import jaxprs
from jaxconcepts._core._batch import align
from jaxconcepts._core._sharding import count_devices, varying_like
from jaxconcepts._core._types import Array, PyTree

_CPU_CHUNK_ENTRIES = 2**24  # 64 MiB in float32.
_ACCELERATOR_CHUNK_ENTRIES = 2**29  # 2 GiB: an eighth of the smallest cards in use for training.


def on_cpu() -> bool:
    """Whether programs run on a CPU unless told otherwise. It chooses sizes and forms, never results."""
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def chunk_entries() -> int:
    """How many numbers a default chunk may hold on each device."""
    return _CPU_CHUNK_ENTRIES if on_cpu() else _ACCELERATOR_CHUNK_ENTRIES


def over_stacks(function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
    """`vmap`, but a stack of one runs in its own shapes.

    XLA then transposes a matrix without copying it, and shares work with a model's other passes.
    """
    if len(jax.tree.leaves(stacks)[0]) != 1:
        return jax.vmap(function)(*stacks)
    return jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda leaf: leaf[0], stacks)))


def over_chunks(
    function: Callable[[PyTree, Array], tuple[PyTree, PyTree]], data: PyTree, chunk_size: int
) -> tuple[PyTree, PyTree]:
    """Run `function(chunk, fresh) -> (totals, rows)` on at most `chunk_size` rows of `data` at a time.

    It returns the sum of the totals, and the rows in their order. Nothing is copied or padded: the last chunk
    overlaps the one before, and `fresh` is false on its repeated rows, which the totals must leave out. Each
    chunk takes equally from every device's share, at least one row, since consecutive rows would gather them.
    """
    size, chunk_size = len(jax.tree.leaves(data)[0]), max(chunk_size, 1)
    shards = math.gcd(size, count_devices(data) or jax.device_count())
    if count_devices(data) is None:  # Only `in_shardings` can have split them.
        shards = math.gcd(shards, chunk_size) if chunk_size < 8 * shards else shards
    share = size // max(shards, 1)
    steps = -(-share // max(chunk_size // shards, 1))
    if steps <= 1:
        return function(data, jnp.ones(size, bool))
    width = -(-share // steps)

    def by_shard(leaf: Array) -> Array:
        return leaf.reshape(shards, len(leaf) // shards, *leaf.shape[1:])

    def flat(leaf: Array) -> Array:
        return leaf.reshape(shards * leaf.shape[1], *leaf.shape[2:])

    def place(step: Array) -> tuple[Array, Array]:
        start = jnp.minimum(step * width, share - width)
        return start, jnp.tile(start + jnp.arange(width) >= step * width, shards)

    def cut(leaf: Array, start: Array) -> Array:
        return flat(jax.lax.dynamic_slice_in_dim(by_shard(leaf), start, width, axis=1))

    @jax.jit  # So that it is traced once, for the shapes and the loop.
    def of_step(step: Array) -> tuple[PyTree, PyTree]:
        start, fresh = place(step)
        return function(jax.tree.map(lambda leaf: cut(leaf, start), data), fresh)

    def advance(carry: tuple[PyTree, PyTree], step: Array) -> tuple[tuple[PyTree, PyTree], None]:
        (start, fresh), (totals, rows) = place(step), of_step(step)

        def paste(whole: Array, part: Array) -> Array:
            if share % width:
                part = jnp.where(align(fresh, part.ndim), part, cut(whole, start))
            return flat(jax.lax.dynamic_update_slice_in_dim(by_shard(whole), by_shard(part), start, axis=1))

        return (jax.tree.map(jnp.add, carry[0], totals), jax.tree.map(paste, carry[1], rows)), None

    totals, rows = of_step(jnp.zeros((), int))  # The compiler drops this call.
    rows = jax.tree.map(lambda leaf: varying_like(jnp.zeros((size, *leaf.shape[1:]), leaf.dtype), leaf), rows)
    # The checkpoint keeps a reverse pass from storing every chunk's intermediate values.
    body = jax.checkpoint(advance, prevent_cse=False)
    return jax.lax.scan(body, (jax.tree.map(jnp.zeros_like, totals), rows), jnp.arange(steps))[0]


def sum_over_chunks(function: Callable[[PyTree, Array], PyTree], data: PyTree, chunk_size: int) -> PyTree:
    """`over_chunks` for a function that gives only totals."""
    return over_chunks(lambda chunk, fresh: (function(chunk, fresh), None), data, chunk_size)[0]


def over_steps(function: Callable[[Array], tuple[PyTree, PyTree]], steps: int) -> tuple[PyTree, PyTree]:
    """Sum the first results of `function(step)` over `range(steps)`, and stack the second.

    What does not depend on the step is computed once.
    """
    if steps == 1:
        totals, own = function(jnp.zeros((), int))
        return totals, jax.tree.map(lambda leaf: leaf[None], own)
    traced = jaxprs.trace(function, jnp.zeros((), int))
    function, known = jaxprs.hoisted(traced)
    like, structure = jax.tree.flatten(traced.results.filled(traced.types)[0])

    def add(totals: list[Any], step: Array) -> tuple[list[Any], PyTree]:
        new, own = function(step)
        pairs = zip(totals, jax.tree.leaves(new), strict=True)
        return [None if total is None else total + leaf for total, leaf in pairs], own

    zeros = [
        jnp.zeros_like(aval) if value is None else None for aval, value in zip(like, known, strict=False)
    ]
    totals, stacked = jax.lax.scan(add, zeros, jnp.arange(steps))
    pairs = zip(totals, known, strict=False)
    totals = [steps * value if total is None else total for total, value in pairs]
    return jax.tree.unflatten(structure, totals), stacked


def sum_over_steps(function: Callable[[Array], PyTree], steps: int) -> PyTree:
    """`over_steps` for a function that gives only totals."""
    return over_steps(lambda step: (function(step), None), steps)[0]

"""A weighted sum of losses of `features @ kernel`, holding the logits of one chunk of rows at a time.

The gradient is formed while a chunk's logits are at hand, so they are neither stored nor computed twice.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxconcepts._core import Array, PyTree, align, count_devices, varying_like
from jaxconcepts.risk._weights import drop_unweighted


class Rows(NamedTuple):
    """What is cut into chunks. There is one `(N, D)` array of features for each model."""

    features: tuple[Array, ...]
    labels: Array | None
    weights: Array


class Shared(NamedTuple):
    """What all rows have in common."""

    kernels: tuple[Array, ...]
    extra: PyTree
    """Whatever else the loss depends on, such as a bias or a temperature."""


RowLosses = Callable[[list[Array], Any, PyTree], Array]
"""`(features @ kernel of each model, labels, extra) -> one loss a row`."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def weighted_sum(row_losses: RowLosses, chunk_size: int, rows: Rows, shared: Shared) -> Array:
    nothing = jax.tree.map(lambda _: False, (rows, shared))
    return _sweep(row_losses, chunk_size, rows, shared, nothing)[0]


@functools.partial(weighted_sum.defjvp, symbolic_zeros=True)
def _weighted_sum_jvp(
    row_losses: RowLosses, chunk_size: int, primals: tuple[Rows, Shared], tangents: tuple[Rows, Shared]
) -> tuple[Array, Array]:
    wanted = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    value, slopes = _sealed(functools.partial(_sweep, row_losses, chunk_size, wanted=wanted))(*primals)
    pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(_keep(wanted, tangents)), strict=True)
    products = (jnp.sum(slope.astype(value.dtype) * tangent.astype(value.dtype)) for slope, tangent in pairs)
    return value, sum(products, jnp.zeros_like(value))


def _sealed(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Hide a loop from `grad`, which in JAX 0.10 would strip the `custom_jvp` rules inside it."""
    sealed = jax.custom_jvp(function)
    sealed.defjvp(functools.partial(jax.jvp, function))
    return sealed


def _sweep(
    row_losses: RowLosses, chunk_size: int, rows: Rows, shared: Shared, wanted: PyTree
) -> tuple[Array, PyTree]:
    """The sum, and its slopes in the `wanted` leaves of `(rows, shared)`."""
    # Each chunk takes equally from every device's share: consecutive rows would gather a sharded batch.
    size = len(rows.weights)
    shards = math.gcd(size, count_devices((rows, shared)) or jax.device_count())
    share = size // shards
    steps = -(-share // max(chunk_size // shards, 1))
    if steps <= 1:
        value, slopes = _value_and_slopes(row_losses, rows, shared)
        return value, _keep(wanted, slopes)
    width = -(-share // steps)

    def by_shard(leaf: Array) -> Array:
        return leaf.reshape(shards, len(leaf) // shards, *leaf.shape[1:])

    def flat(leaf: Array) -> Array:
        return leaf.reshape(shards * leaf.shape[1], *leaf.shape[2:])

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Lest a second reverse pass store all the logits.
    def add_chunk(totals: PyTree, step: Array) -> tuple[PyTree, None]:
        start = jnp.minimum(step * width, share - width)  # The last chunk overlaps, so nothing is padded.
        fresh = jnp.tile(start + jnp.arange(width) >= step * width, shards)

        def cut(leaf: Array) -> Array:
            return flat(jax.lax.dynamic_slice_in_dim(by_shard(leaf), start, width, axis=1))

        def paste(whole: Array, part: Array) -> Array:
            part = jnp.where(align(fresh, part.ndim), part.astype(whole.dtype), cut(whole))
            return flat(jax.lax.dynamic_update_slice_in_dim(by_shard(whole), by_shard(part), start, axis=1))

        chunk = jax.tree.map(cut, rows)
        chunk = chunk._replace(weights=jnp.where(fresh, chunk.weights, 0))
        value, slopes = _value_and_slopes(row_losses, chunk, shared)
        (pasted, summed), (row_slopes, shared_slopes) = totals, _keep(wanted, slopes)
        summed = jax.tree.map(jnp.add, summed, (value, shared_slopes))
        return (jax.tree.map(paste, pasted, row_slopes), summed), None

    wanted_rows, wanted_shared = _keep(wanted, (rows, shared))
    pasted = jax.tree.map(jnp.zeros_like, wanted_rows)
    summed = jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf), rows.weights.dtype), (0, wanted_shared))
    zeros = varying_like((pasted, summed), rows)
    (pasted, (value, shared_slopes)), _ = jax.lax.scan(add_chunk, zeros, jnp.arange(steps))
    return value, (pasted, shared_slopes)


def _value_and_slopes(row_losses: RowLosses, rows: Rows, shared: Shared) -> tuple[Array, PyTree]:
    """Of one chunk, in the type of the weights. The compiler drops the slopes that go unused."""
    product = functools.partial(jnp.einsum, preferred_element_type=rows.weights.dtype)
    features = [drop_unweighted(x, rows.weights[:, None]) for x in rows.features]
    logits = [product("nd,dc->nc", x, kernel) for x, kernel in zip(features, shared.kernels, strict=True)]
    losses, pull_back = jax.vjp(lambda z, extra: row_losses(z, rows.labels, extra), logits, shared.extra)
    losses = drop_unweighted(losses, rows.weights)
    slopes, extra_slopes = pull_back(rows.weights)
    feature_slopes = (
        product("nc,dc->nd", g, kernel) for g, kernel in zip(slopes, shared.kernels, strict=True)
    )
    kernel_slopes = (product("dn,nc->dc", _transposed(x), g) for x, g in zip(features, slopes, strict=True))
    row_slopes = Rows(tuple(feature_slopes), rows.labels, losses)
    return jnp.sum(rows.weights * losses), (row_slopes, Shared(tuple(kernel_slopes), extra_slopes))


def _transposed(x: Array) -> Array:
    """`x.T`, made in full: XLA's CPU product is far slower if it reads its left operand transposed."""
    return jax.lax.optimization_barrier(x.T)


def _keep(wanted: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda keep, leaf: leaf if keep else None, wanted, tree)

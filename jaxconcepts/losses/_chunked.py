"""Losses of `features @ kernel`, holding the logits of one chunk of rows at a time.

Derivatives are formed while a chunk's logits are at hand. Only those of each row's own loss in a kernel need
the logits a second time, since the rows' cotangents are not known before all losses are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxconcepts._core import Array, PyTree, completed, on_cpu, only_flagged, over_chunks, restricted
from jaxconcepts._core.numerics import drop_unweighted


class Rows(NamedTuple):
    """What is cut into chunks. There is one `(N, D)` array of features for each model."""

    features: tuple[Array, ...]
    labels: Array | None
    weights: Array
    """In the type that sums are formed in."""


class Shared(NamedTuple):
    """What all rows have in common."""

    kernels: tuple[Array, ...]
    extra: PyTree
    """Whatever else the loss depends on, such as a bias or a temperature."""


RowLosses = Callable[[list[Array], Any, PyTree], Array]
"""`(features @ kernel of each model, labels, extra) -> one loss a row`."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def weighted_sum(row_losses: RowLosses, chunk_size: int, rows: Rows, shared: Shared) -> Array:
    return _sweep(row_losses, chunk_size, _nothing((rows, shared)), rows, shared)[0]


@functools.partial(weighted_sum.defjvp, symbolic_zeros=True)
def _weighted_sum_jvp(
    row_losses: RowLosses, chunk_size: int, primals: tuple[Rows, Shared], tangents: tuple[Rows, Shared]
) -> tuple[Array, Array]:
    wanted = _moving(tangents)
    value, slopes = _sealed(functools.partial(_sweep, row_losses, chunk_size, wanted))(*primals)
    pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(only_flagged(wanted, tangents)), strict=True)
    products = (jnp.sum(slope.astype(value.dtype) * tangent.astype(value.dtype)) for slope, tangent in pairs)
    return value, sum(products, jnp.zeros_like(value))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def each_loss(row_losses: RowLosses, chunk_size: int, rows: Rows, shared: Shared) -> Array:
    """The rows' losses. Their weights must be constant ones."""
    wanted = _nothing(rows)._replace(weights=True), _nothing(shared)
    return _sweep(row_losses, chunk_size, wanted, rows, shared)[1][0].weights  # A loss is its weight's slope.


@functools.partial(each_loss.defjvp, symbolic_zeros=True)
def _each_loss_jvp(
    row_losses: RowLosses, chunk_size: int, primals: tuple[Rows, Shared], tangents: tuple[Rows, Shared]
) -> tuple[Array, Array]:
    rows_move, shared_moves = _moving(tangents)
    wanted = rows_move._replace(weights=True), _nothing(shared_moves)
    _, (slopes, _) = _sealed(functools.partial(_sweep, row_losses, chunk_size, wanted))(*primals)
    losses, change = slopes.weights, jnp.zeros_like(slopes.weights)
    for slope, tangent in zip(slopes.features, tangents[0].features, strict=True):
        if slope is not None:
            change += jnp.sum(slope.astype(losses.dtype) * tangent.astype(losses.dtype), axis=1)
    if any(jax.tree.leaves(shared_moves)):
        # Widened here, a half-precision kernel's gradient is summed over the chunks in float32.
        moves = jax.tree.map(
            lambda tangent: tangent.astype(losses.dtype), only_flagged(shared_moves, tangents[1])
        )
        change += over_chunks(
            lambda chunk, _: (None, _changes(row_losses, chunk, primals[1], moves)), primals[0], chunk_size
        )[1]
    return losses, change


def _sealed(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Hide a loop from `grad`, which in JAX 0.10 would strip the `custom_jvp` rules inside it."""
    sealed = jax.custom_jvp(function)
    sealed.defjvp(functools.partial(jax.jvp, function))
    return sealed


def _sweep(
    row_losses: RowLosses, chunk_size: int, wanted: PyTree, rows: Rows, shared: Shared
) -> tuple[Array, tuple[Rows, Shared]]:
    """The weighted sum, and its slopes in the `wanted` leaves of `(rows, shared)`."""

    def of_chunk(chunk: Rows, fresh: Array) -> tuple[PyTree, PyTree]:
        weights = jnp.where(fresh, chunk.weights, 0)
        features = [drop_unweighted(x, weights[:, None]) for x in chunk.features]
        logits = [
            _product("nd,dc->nc", *pair, weights) for pair in zip(features, shared.kernels, strict=True)
        ]
        losses, pull_back = jax.vjp(lambda z, extra: row_losses(z, chunk.labels, extra), logits, shared.extra)
        losses = drop_unweighted(losses, weights)
        slopes, extra_slopes = pull_back(weights)
        feature_slopes, kernel_slopes = [], []
        for x, kernel, slope in zip(features, shared.kernels, slopes, strict=True):
            slope = slope.astype(_operand_type(x, kernel, weights))
            feature_slopes.append(_product("nc,dc->nd", slope, kernel, weights).astype(x.dtype))
            kernel_slopes.append(_product("dn,nc->dc", _laid_out(x.T), slope, weights))
        own = Rows(tuple(feature_slopes), chunk.labels, losses), Shared(tuple(kernel_slopes), extra_slopes)
        row_slopes, shared_slopes = only_flagged(wanted, own)  # The compiler drops the others.
        return (jnp.sum(weights * losses), shared_slopes), row_slopes

    (value, shared_slopes), row_slopes = over_chunks(of_chunk, rows, chunk_size)
    return value, (row_slopes, shared_slopes)


def _changes(row_losses: RowLosses, rows: Rows, shared: Shared, moves: Shared) -> Array:
    """How the rows' losses change as the shared arrays move, written so that its transpose is one product."""
    pairs = zip(rows.features, shared.kernels, strict=True)
    logits = [_product("nd,dc->nc", *pair, rows.weights) for pair in pairs]
    (slopes,) = jax.vjp(lambda z: row_losses(z, rows.labels, shared.extra), logits)[1](rows.weights)
    change = jnp.zeros_like(rows.weights)
    for x, kernel, slope, move in zip(rows.features, shared.kernels, slopes, moves.kernels, strict=True):
        if move is not None:
            dtype = _operand_type(x, kernel, change)  # The result's too, or its cotangent would be wider.
            pulled = _laid_out(jnp.einsum("dc,nc->dn", move.astype(dtype), slope.astype(dtype)))
            change += jnp.sum(x.T.astype(change.dtype) * pulled.astype(change.dtype), axis=0)

    def of_extra(moved: PyTree) -> Array:
        return row_losses(logits, rows.labels, completed(moved, shared.extra))

    if jax.tree.leaves(moves.extra):
        change += jax.jvp(of_extra, (restricted(shared.extra, moves.extra),), (moves.extra,))[1]
    return change


def _product(subscripts: str, a: Array, b: Array, like: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=like.dtype)


def _operand_type(features: Array, kernel: Array, like: Array) -> Any:
    """What slopes are rounded to for their products. Small probabilities would underflow in float16."""
    return jnp.bfloat16 if features.dtype == kernel.dtype == jnp.bfloat16 else like.dtype


def _laid_out(x: Array) -> Array:
    """`x` as it stands in memory: XLA's CPU product is far slower if it reads its left operand transposed."""
    return jax.lax.optimization_barrier(x) if on_cpu() else x


def _moving(tangents: PyTree) -> PyTree:
    return jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)


def _nothing(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda _: False, tree)

"""K-FAC's factors, from the layers' inputs and cotangents.

In the einsums `e` counts examples, `k` directions, `b` blocks, `...` rows, and `i` and `j` features.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, added, align, divide, psum, weighted
from jaxconcepts._network import Chunk, LayerGradients, OuterProducts, is_index
from jaxconcepts.fisher._problem import Problem, TracedTerm
from jaxconcepts.fisher._sums import layers_of, sums
from jaxconcepts.matrices import Factors, Kronecker, add_factors

MAX_FACTOR = 4096
"""A wider axis gets a diagonal factor: a full one would take over 64 MiB, and seconds to decompose."""


def kronecker(problem: Problem, max_factor: int = MAX_FACTOR, with_bias: Collection[int] = ()) -> Kronecker:
    """K-FAC. The layers `with_bias` get a last input that is always 1."""
    layers = layers_of(problem)

    def statistic(term: TracedTerm, chunk: Chunk) -> dict[int, Any]:
        return {
            index: _moments_by_orientation(term, chunk, gradients, max_factor, index in with_bias)
            if isinstance(gradients, LayerGradients)
            else gradients.squares()
            for index, gradients in enumerate(chunk.gradients)
            if isinstance(gradients, LayerGradients) or index not in layers
        }

    totals = sums(problem, statistic, prefers="examples")

    def block(index: int) -> Factors | Array:
        if index not in layers:
            return problem.mean([total[index] for total in totals])
        found = [total[index] for total in totals if index in total]
        terms = []
        for transposed in sorted({flag for own in found for flag in own}):
            inputs, outputs, shares = zip(
                *(own[transposed] for own in found if transposed in own), strict=True
            )
            pair = add_factors(list(inputs)), add_factors(list(outputs))
            everywhere = len(shares) == len(totals) and not layers[index].is_routed()
            terms.append((*(pair[::-1] if transposed else pair), *([] if everywhere else [sum(shares)])))
        return Factors(layers[index].layout.stored(), problem.mean([tuple(terms)]))

    blocks = problem.treedef.unflatten(map(block, range(len(problem.leaves))))
    return Kronecker(blocks, problem.num_observations, problem.assumed)


def _moments_by_orientation(
    term: TracedTerm, chunk: Chunk, gradients: LayerGradients, max_factor: int, with_bias: bool
) -> dict[bool, tuple[Array, Array, Array]]:
    """The inputs' mean over rows, the cotangents' sum, and the weight of the rows that reach each block."""

    def of_inputs(inputs: Array, weights: Array) -> Array:
        if is_index(inputs):  # One-hot rows have a diagonal second moment: each token's frequency.
            return jax.vmap(gradients.table, 2)(inputs, jnp.broadcast_to(weights, inputs.shape))[..., 0]
        if with_bias:
            inputs = jnp.concatenate([inputs, reached(inputs).astype(inputs.dtype)], -1)
        return _moments(weighted(jnp.sqrt(weights), inputs), max_factor)

    def reached(inputs: Array) -> Array:
        if gradients.layer.is_routed():
            return jnp.any(inputs != 0, -1, keepdims=True)
        return jnp.ones((*inputs.shape[:-1], 1), bool)

    def of_uses(uses: list[OuterProducts]) -> tuple[Array, Array, Array]:
        pairs = list(
            zip(
                [use.inputs for use in uses],
                _row_weights(term, chunk, uses, gradients.whole_batch),
                strict=True,
            )
        )
        return (
            add_factors([of_inputs(*pair) for pair in pairs]),
            add_factors([_moments(use.cotangents, max_factor) for use in uses]),
            added([_by_block(weights * reached(inputs)) for inputs, weights in pairs]),
        )

    flags = {use.transposed for use in gradients.uses}
    return {flag: of_uses([use for use in gradients.uses if use.transposed == flag]) for flag in flags}


def _row_weights(
    term: TracedTerm, chunk: Chunk, uses: Sequence[OuterProducts], whole_batch: bool
) -> list[Array]:
    """What each row counts for in the input factor. All rows together have the term's weight.

    A row has its example's total weight, since a padded position may still feed others.
    """
    axis_name = term.model.axis_name
    weights = added([jnp.sum(h.weights, tuple(range(2, h.weights.ndim))) for h in chunk.data])
    if len(chunk.data) > 1:
        weights *= divide(
            term.weight, psum(sum(jnp.sum(head.weights) for head in term.observations), axis_name)
        )
    if not whole_batch:
        weights = weights[:, 0] * chunk.share / sum(use.num_rows for use in uses)
        return [align(weights, use.inputs.ndim) for use in uses]
    relative = divide(weights[0] * psum(jnp.sum(weights != 0), axis_name), term.weight)
    rows = [_within_a_batch(use, None if term.model.live is None else relative) for use in uses]
    scale = divide(term.weight * chunk.share[0], psum(sum(map(_by_block, rows)), axis_name))
    return [own * align(scale[None, None], own.ndim) for own in rows]


def _within_a_batch(use: OuterProducts, weights: Array | None) -> Array:
    """The rows' weights, from the examples' as multiples of the mean. Only a shape tells whose a row is.

    A row that has no weight of its own counts if it has a cotangent, as a graph's unlabelled nodes do.
    """
    if weights is None:
        return jnp.ones_like(use.cotangents[:, :1, ..., :1])
    feeds = jnp.any(use.cotangents != 0, (1, -1), keepdims=True).astype(weights.dtype)
    lengths = dict(enumerate(feeds.shape[3:-1], 3))
    axes = [axis for axis, length in lengths.items() if length == len(weights)]
    axes = axes or [axis for axis, length in lengths.items() if length % len(weights) == 0]
    if len(axes) != 1:
        return feeds
    own = jnp.repeat(weights, lengths[axes[0]] // len(weights))
    own = jnp.expand_dims(own, [axis for axis in range(feeds.ndim) if axis != axes[0]])
    return jnp.where(own == 0, feeds, own)


def _by_block(rows: Array) -> Array:
    return jnp.einsum("ekb...->b", rows)


def _moments(rows: Array, max_factor: int) -> Array:
    if rows.shape[-1] > max_factor:
        return jnp.einsum("ekb...i->bi", rows**2)
    if len(rows) > 1:  # One axis of rows spares XLA a transposition. A whole batch's may be sharded apart.
        rows = jnp.moveaxis(rows, 2, 0).reshape(rows.shape[2], -1, rows.shape[-1])
        return jnp.einsum("bri,brj->bij", rows, rows)
    return jnp.einsum("ekb...i,ekb...j->bij", rows, rows)

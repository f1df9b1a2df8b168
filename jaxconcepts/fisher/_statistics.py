"""From layer inputs and cotangents to the stored matrices.

In the einsums `e` counts examples, `k` directions, `b` blocks, `...` rows, `i` inputs and `o` outputs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, align, psum, varying_like
from jaxconcepts.fisher._finder import Layer, Network
from jaxconcepts.fisher._kronecker import Basis, EigenKronecker, Factors, Kronecker, add_factors
from jaxconcepts.fisher._layout import INPUT
from jaxconcepts.fisher._problem import Problem
from jaxconcepts.fisher._sweep import Signals, sweep


class _Rows(NamedTuple):
    """One use of a weight, whose gradient is the sum over rows of input ⊗ cotangent."""

    inputs: Array
    """`(E, 1, blocks, *rows, inputs)`, or for an embedding the integer index of a one-hot row."""
    cotangents: Array
    transposed: bool
    num_rows: int


def outer_products(problem: Problem, network: Network) -> tuple[Array, Array]:
    """The dense matrix's entries, and the weight behind them."""

    def statistic(signals: Signals) -> Array:
        gradients = zip(signals.backward, problem.leaves, strict=True)
        flat = jnp.concatenate([found.reshape(*found.shape[:2], leaf.size) for found, leaf in gradients], -1)
        return jnp.einsum("ekp,ekq->pq", flat, flat)

    size = sum(leaf.size for leaf in problem.leaves)
    return problem.mean(sweep(problem, dataclasses.replace(network, layers={}), statistic, 2 * size))


def squares(problem: Problem, network: Network, bases: Sequence[Basis | None] = ()) -> tuple[PyTree, Array]:
    """The diagonal, in the layers' `bases` if given, and the weight behind it."""

    def needs_gradients(layer: Layer) -> bool:
        """Rows of one example add before squaring, so only a single row or a lookup has a shortcut."""
        return network.whole_batch or not (layer.is_lookup() or sum(layer.rows) == 1)

    def of_layer(index: int, layer: Layer, uses: list[_Rows], _: Array) -> Array:
        if bases and (basis := bases[index]):
            uses = [_rotated(use, basis) for use in uses]
        if needs_gradients(layer):
            matrices = _sum_of_squares(
                problem, network, functools.reduce(jnp.add, (_gradients(layer, use) for use in uses))
            )
        elif layer.is_lookup():
            matrices = _lookup_squares(layer, uses)
        else:
            inputs, cotangents = uses[0].inputs, uses[0].cotangents
            summed = jnp.einsum("ekbo,ekbo->ebo", cotangents, cotangents)
            matrices = jnp.einsum("ebi,ebo->bio", inputs[:, 0] ** 2, summed)
        return layer.layout.from_matrices(matrices)

    formed = [index for index, layer in network.layers.items() if needs_gradients(layer)]
    return _by_leaf(problem, network, of_layer, sum(problem.leaves[index].size for index in formed))


def kronecker(problem: Problem, network: Network, with_bias: Collection[int] = ()) -> Kronecker:
    """K-FAC. The layers `with_bias` get a last input that is always 1."""
    max_factor = problem.options.max_factor

    def of_layer(index: int, layer: Layer, uses: list[_Rows], weights: Array) -> Factors:
        if index in with_bias:
            uses = [
                use._replace(inputs=jnp.concatenate([use.inputs, jnp.ones_like(use.inputs[..., :1])], -1))
                for use in uses
            ]
        terms = []
        for transposed in sorted(set(layer.transposed)):
            alike = [use for use in uses if use.transposed == transposed]
            row_weights = weights / sum(use.num_rows for use in alike)
            inputs = add_factors(
                [_input_moments(layer, use.inputs, row_weights, max_factor) for use in alike]
            )
            outputs = add_factors([_moments(use.cotangents, use.cotangents, max_factor) for use in alike])
            terms.append((outputs, inputs) if transposed else (inputs, outputs))
        return Factors(layer.layout.stored(), tuple(terms))

    return Kronecker(*_by_leaf(problem, network, of_layer, 0))


def eigen_kronecker(problem: Problem, network: Network, bases: tuple[Basis | None, ...]) -> EigenKronecker:
    found = [layer and layer.layout.stored() for layer in map(network.layers.get, range(len(problem.leaves)))]
    if found != (given := [basis and basis.layout for basis in bases]):
        raise ValueError(f"basis must come from the same model, with the layers {found}, got {given}")
    return EigenKronecker(bases, *squares(problem, network, bases))


def _by_leaf(
    problem: Problem,
    network: Network,
    of_layer: Callable[[int, Layer, list[_Rows], Array], Any],
    entries: int,
) -> tuple[PyTree, Array]:
    """The mean of `of_layer`, which makes `entries` numbers a pass, at each layer; elsewhere the diagonal."""

    def of_leaf(signals: Signals, index: int) -> Any:
        if (layer := network.layers.get(index)) is None:
            return _sum_of_squares(problem, network, signals.backward[index])
        inputs = [rows[:, None] for rows in signals.inputs[index]]
        uses = list(map(_Rows, inputs, signals.backward[index], layer.transposed, layer.rows))
        return of_layer(index, layer, uses, signals.weights)

    indices = range(len(problem.leaves))
    entries += sum(problem.leaves[index].size for index in indices if index not in network.layers)
    total = sweep(problem, network, lambda signals: [of_leaf(signals, index) for index in indices], entries)
    return problem.mean(problem.treedef.unflatten(total))


def _sum_of_squares(problem: Problem, network: Network, gradients: Array) -> Array:
    if network.whole_batch and (axis_name := problem.options.axis_name) is not None:
        # The one example spans all devices, and each will add its share of the square.
        whole = psum(gradients, axis_name) / jax.lax.axis_size(axis_name) ** 0.5
        gradients = varying_like(whole, gradients)
    return jnp.sum(gradients**2, axis=(0, 1))


def _gradients(layer: Layer, use: _Rows) -> Array:
    """`(E, K, blocks, inputs, outputs)`."""
    if _is_index(use.inputs):
        tables = jax.vmap(jax.vmap(jax.vmap(functools.partial(_table, layer)), in_axes=(None, 0)))
        return tables(use.inputs[:, 0], use.cotangents)
    matrices = jnp.einsum("eb...i,ekb...o->ekbio", use.inputs[:, 0], use.cotangents)
    return matrices.mT if use.transposed else matrices


def _lookup_squares(layer: Layer, uses: list[_Rows]) -> Array:
    """An embedding's diagonal, without a table for each example: repeats add into their first occurrence."""

    def flat(rows: Array, count: int) -> Array:
        return rows.reshape(*rows.shape[:3], count, rows.shape[-1])

    indices = jnp.concatenate([flat(use.inputs, use.num_rows) for use in uses], axis=3)
    cotangents = jnp.concatenate([flat(use.cotangents, use.num_rows) for use in uses], axis=3)

    def merged_squares(indices: Array, cotangents: Array) -> Array:
        tokens, positions = indices[0, :, 0], jnp.arange(indices.shape[1])
        first = jax.ops.segment_min(positions, tokens, layer.layout.size(INPUT) + 1)[tokens]
        return jnp.sum(jnp.zeros_like(cotangents).at[:, first].add(cotangents) ** 2, axis=0)

    merged = jax.vmap(jax.vmap(merged_squares, in_axes=1))(indices, cotangents)
    return jax.vmap(functools.partial(_table, layer), in_axes=1)(indices[:, 0], merged)


def _input_moments(layer: Layer, inputs: Array, weights: Array, max_factor: int) -> Array:
    weights = align(weights, inputs.ndim)
    if not _is_index(inputs):
        return _moments(weights * inputs, inputs, max_factor)
    # One-hot rows have a diagonal second moment: each token's frequency.
    counts = jax.vmap(functools.partial(_table, layer), in_axes=2)
    return counts(inputs, jnp.broadcast_to(weights, inputs.shape))[..., 0]


def _moments(left: Array, right: Array, max_factor: int) -> Array:
    if left.shape[-1] > max_factor:
        return jnp.einsum("ekb...i->bi", left * right)
    if math.prod(left.shape[3:-1]) >= 4 * left.shape[-1]:
        # With many rows, a product for each example spares XLA one large transposition.
        return jnp.einsum("ekb...i,ekb...j->ekbij", left, right).sum((0, 1))
    return jnp.einsum("ekb...i,ekb...j->bij", left, right)


def _rotated(use: _Rows, basis: Basis) -> _Rows:
    def rotate(rows: Array, vectors: Array | None) -> Array:
        if vectors is None:
            return rows
        if _is_index(rows):
            pick = jax.vmap(
                lambda table, indices: table.at[indices].get(mode="fill", fill_value=0), (0, 2), 2
            )
            return pick(vectors, rows[..., 0])
        return jnp.einsum("ekb...i,bij->ekb...j", rows, vectors)

    for_inputs, for_cotangents = (basis.right, basis.left) if use.transposed else (basis.left, basis.right)
    return use._replace(
        inputs=rotate(use.inputs, for_inputs), cotangents=rotate(use.cotangents, for_cotangents)
    )


def _table(layer: Layer, indices: Array, rows: Array) -> Array:
    """The rows added up by index, as `(vocabulary, features)`. An index past the end is dropped."""
    return jnp.zeros((layer.layout.size(INPUT), rows.shape[-1]), rows.dtype).at[indices[..., 0]].add(rows)


def _is_index(inputs: Array) -> bool:
    return jnp.issubdtype(inputs.dtype, jnp.integer)

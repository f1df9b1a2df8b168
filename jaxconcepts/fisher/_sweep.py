"""Backward passes for every example and direction, in chunks of bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, sum_over_chunks, sum_over_steps
from jaxconcepts.fisher._finder import Network
from jaxconcepts.fisher._problem import Examples, Problem

CHUNK_ENTRIES = 2**24
"""What a default chunk may hold in activations, cotangents and gradients: 64 MiB in float32."""

_MAX_CHUNK_EXAMPLES = 256
_MIN_CHUNK_ENTRIES = 2**18  # For a tiny model, so few examples would leave only the loop's overhead.


class Signals(NamedTuple):
    """What the passes give for a chunk of E examples and K directions."""

    weights: Array
    """`(E,)`, each example's total. Zero for all directions but the first K, so that inputs count once."""
    inputs: dict[int, list[Array]]
    """For each layer and site, `(E, blocks, *rows, inputs)`."""
    backward: list[Any]
    """For a layer, each site's `(E, K, blocks, *rows, outputs)`. For another leaf, `(E, K, *shape)`."""


def sweep(
    problem: Problem, network: Network, statistic: Callable[[Signals], PyTree], gradient_entries: int
) -> PyTree:
    """The sum of `statistic` over chunks, given how many numbers it makes per example and direction.

    With the batched network, the whole batch is the one example.
    """
    problem.check_exact_cost()
    cost = max(network.entries + gradient_entries, 1)
    num_groups = -(-problem.num_directions // max(CHUNK_ENTRIES // cost, 1))
    width = -(-problem.num_directions // num_groups)

    def of_chunk(chunk: Examples) -> PyTree:
        def of_directions(group: Array) -> PyTree:
            def signals(examples: Examples) -> Signals:
                outputs, inputs, pullback = network.vjp(problem.leaves, examples.inputs)
                indices = group * width + jnp.arange(width)
                backward = jax.vmap(lambda index: pullback(problem.direction(examples, outputs, index)))(
                    indices
                )
                weight = jnp.sum(examples.weights)
                if network.whole_batch and problem.options.axis_name is not None:
                    weight = jax.lax.pmean(
                        weight, problem.options.axis_name
                    )  # One example spans all devices.
                return Signals(weight * (group == 0), inputs, backward)

            return statistic(jax.vmap(signals)(chunk))

        return sum_over_steps(of_directions, num_groups)

    def one_by_one(chunk: Examples, fresh: Array) -> PyTree:
        return of_chunk(jax.tree.map(lambda leaf: leaf[:, None], problem.usable(chunk, fresh)))

    if network.whole_batch:
        return of_chunk(jax.tree.map(lambda leaf: leaf[None], problem.usable(problem.examples)))
    most = max(_MAX_CHUNK_EXAMPLES, _MIN_CHUNK_ENTRIES // (cost * width))
    chunk_size = CHUNK_ENTRIES // (cost * width)
    if problem.options.kind != "probed":  # An optimizer's batch has just been through a gradient whole.
        chunk_size = problem.options.chunk_size or min(chunk_size, most)
    return sum_over_chunks(one_by_one, problem.examples, chunk_size)

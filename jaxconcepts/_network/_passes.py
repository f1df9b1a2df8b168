"""Backward passes for every example and direction, in chunks of bounded memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    PyTree,
    align,
    chunk_entries,
    on_cpu,
    over_chunks,
    over_stacks,
    over_steps,
    replace_padding,
)
from jaxconcepts._network._gradients import Gradients, LayerGradients, LeafGradients, OuterProducts, whole_of
from jaxconcepts._network._model import Outputs, TracedModel
from jaxconcepts._network._network import Network

# On a CPU, more examples than this at once only fall out of the cache, unless the model is tiny.
_MAX_CPU_EXAMPLES = 256
_MIN_CHUNK_ENTRIES = 2**18
_CACHE_ENTRIES = 2**22

Preference: TypeAlias = Literal["directions", "examples", "cache", "memory"] | None
"""What a chunk should be like. All but the first matter only on a CPU.

- `"directions"`: it has all of them.
- `"examples"`: it has many, with few directions at a time. That pays if the totals are large.
- `"cache"`: it fits there. That pays if the totals are no larger than the parameters.
- `"memory"`: it is as large as that allows. That pays if every gradient is formed.
"""


@dataclasses.dataclass(frozen=True)
class Seeds:
    """The directions in each example's outputs from which its backward passes start."""

    count: int
    cotangents: Callable[[PyTree, Outputs, Array], Outputs]
    """`(data, outputs, the direction's index) -> cotangents`, for any part of the batch."""
    data: PyTree = None
    """Arrays with a row for each example."""


class Chunk(NamedTuple):
    """What the passes give for E examples and K directions. A whole batch of N is one example."""

    gradients: list[Gradients]
    """For each leaf."""
    outputs: Outputs
    """`(E, 1, ...)`, or `(1, N, ...)`. So is `data`."""
    data: PyTree
    share: Array
    """`(E,)`. An example's shares in all the chunks that hold it, with any directions, add up to 1."""


def reduce_gradients(
    model: TracedModel,
    network: Network,
    seeds: Seeds,
    statistic: Callable[[Chunk], tuple[PyTree, PyTree]],
    *,
    entries: int = 0,
    chunk_size: int | None = None,
    prefers: Preference = None,
) -> tuple[PyTree, PyTree]:
    """Run `statistic(chunk) -> (totals, rows)` on chunks. Sum the totals, and join the `(E, K, ...)` rows.

    `entries` is how many numbers the statistic makes of the layers, for each example and direction.
    """
    plan = _Plan.of(model, network, seeds.count, entries, chunk_size, prefers)

    def of_examples(examples: PyTree, fresh: Array, group: Array) -> tuple[PyTree, PyTree]:
        signals = over_stacks(
            lambda own, new: _signals(model, network, seeds, plan, own, new, group), examples, fresh
        )
        return statistic(_chunk(model, network, signals, examples[1], fresh / plan.groups))

    return _over_examples(model, network, seeds, plan, of_examples)


def map_gradients(
    model: TracedModel,
    network: Network,
    seeds: Seeds,
    statistic: Callable[[Chunk], PyTree],
    *,
    entries: int = 0,
    chunk_size: int | None = None,
    all_directions: bool = False,
) -> PyTree:
    """`reduce_gradients` for a statistic that gives only rows. With `all_directions` a chunk has them all,
    and the rows need no axis for them.

    It runs under `vmap`, so that work on cotangents which all examples share is done once.
    """
    plan = _Plan.of(
        model, network, seeds.count, entries, chunk_size, "directions" if all_directions else None
    )

    def of_examples(examples: PyTree, fresh: Array, group: Array) -> tuple[None, PyTree]:
        def of_example(example: PyTree) -> PyTree:
            signals = _signals(model, network, seeds, plan, example, True, group)
            signals, data = jax.tree.map(lambda leaf: leaf[None], (signals, example[1]))
            rows = statistic(_chunk(model, network, signals, data, jnp.ones(1) / plan.groups))
            return jax.tree.map(lambda leaf: leaf[0], rows)

        return None, jax.vmap(of_example)(examples)

    return _over_examples(model, network, seeds, plan, of_examples)[1]


def map_chunks(model: TracedModel, function: Callable[[PyTree], PyTree]) -> PyTree:
    """The rows of `function(inputs)`, which runs the model. Examples that may interact stay together."""
    inputs = model.safe_inputs()
    if (chunk_size := examples_at_once(model)) >= model.size:
        return function(inputs)
    return over_chunks(lambda chunk, _: (None, function(chunk)), inputs, chunk_size)[1]


def examples_at_once(model: TracedModel, chunk_size: int | None = None) -> int:
    """How many examples a plain pass forwards and backwards may take."""
    chunk_size = chunk_size or chunk_entries() * model.size // max(model.batched.search.forward_entries, 1)
    return chunk_size if chunk_size >= model.size or model.independent else model.size


def linearised(
    model: TracedModel, inputs: PyTree
) -> tuple[Outputs, Callable[[list[Array]], Outputs], Callable[[Outputs], list[Array]]]:
    """The outputs on the batch or a part of it, `v ↦ J v` and `u ↦ Jᵀ u`."""
    outputs, pullback = jax.vjp(lambda leaves: model.apply(leaves, inputs), model.leaves)
    try:  # Reversing the reverse pass gives J v also for a model that has no forward mode.
        _, pushforward = jax.vjp(pullback, jax.tree.map(jnp.zeros_like, outputs))
    except Exception as error:  # Each kernel has its own way of saying so.
        raise NoForwardModeError(
            "the model has neither forward mode nor a second derivative, as with fused attention (Pallas, "
            "cuDNN), so its Jacobian cannot multiply a vector; use a stored matrix such as `fisher.ekfac`, "
            "or the plain implementation of that operation"
        ) from error
    return outputs, lambda tangents: pushforward((tangents,))[0], lambda cotangents: pullback(cotangents)[0]


class NoForwardModeError(ValueError):
    """The model has only a backward pass."""


class _Plan(NamedTuple):
    """How many directions and examples go into a chunk."""

    groups: int
    width: int
    chunk_size: int

    @classmethod
    def of(
        cls,
        model: TracedModel,
        network: Network,
        count: int,
        entries: int,
        chunk_size: int | None,
        prefers: Preference,
    ) -> "_Plan":
        backward = max(network.search.backward_entries + network.entries_outside_layers + entries, 1)
        forward = network.search.forward_entries + sum(
            layer.copied_entries() for layer in network.layers.values()
        )
        budget, is_capped = chunk_entries(), on_cpu() and prefers != "memory"
        if prefers == "cache" and on_cpu():
            budget = min(budget, max(_CACHE_ENTRIES, 16 * sum(map(math.prod, network.shapes))))

        def examples(width: int) -> int:
            cost = forward + width * backward
            most = max(_MAX_CPU_EXAMPLES, _MIN_CHUNK_ENTRIES // cost) if is_capped else math.inf
            return chunk_size or int(max(min(budget // cost, most), 1))

        widest = count if prefers == "directions" else chunk_entries() // backward
        if prefers == "examples" and on_cpu() and not network.whole_batch:
            widest = _CACHE_ENTRIES // (backward * max(min(examples(1), model.size), 1))
        groups = max(-(-count // max(widest, 1)), 1)
        width = -(-count // groups)
        return cls(groups, width, examples(width))


def _over_examples(
    model: TracedModel,
    network: Network,
    seeds: Seeds,
    plan: _Plan,
    of_examples: Callable[[PyTree, Array, Array], tuple[PyTree, PyTree]],
) -> tuple[PyTree, PyTree]:
    def in_groups(examples: PyTree, fresh: Array) -> tuple[PyTree, PyTree]:
        def joined(rows: Array) -> Array:
            if plan.groups == 1:
                return rows[0]
            rows = jnp.moveaxis(rows, 0, 1)
            return rows.reshape(len(rows), plan.groups * plan.width, *rows.shape[3:])[:, : seeds.count]

        totals, rows = over_steps(lambda group: of_examples(examples, fresh, group), plan.groups)
        return totals, jax.tree.map(joined, rows)

    if network.whole_batch:
        return in_groups(
            jax.tree.map(lambda leaf: leaf[None], (model.safe_inputs(), seeds.data)), jnp.ones(1, bool)
        )
    substitute = model.stand_in()

    def one_by_one(chunk: PyTree, fresh: Array) -> tuple[PyTree, PyTree]:
        inputs, live, data = chunk
        inputs = inputs if live is None else replace_padding(inputs, live, substitute)
        return in_groups(jax.tree.map(lambda leaf: leaf[:, None], (inputs, data)), fresh)

    return over_chunks(one_by_one, (model.inputs, model.live, seeds.data), plan.chunk_size)


def _signals(
    model: TracedModel, network: Network, seeds: Seeds, plan: _Plan, example: PyTree, fresh: Any, group: Array
) -> tuple[Outputs, dict[int, list[Array]], list[Any]]:
    inputs, data = example
    outputs, rows, pullback = network.vjp(model.leaves, inputs)

    def backward(index: Array) -> list[Any]:
        counts = fresh & (index < seeds.count)
        cotangents = seeds.cotangents(data, outputs, index)
        return pullback([jnp.where(align(counts, each.ndim), each, 0) for each in cotangents])

    return outputs, rows, over_stacks(backward, group * plan.width + jnp.arange(plan.width))


def _chunk(model: TracedModel, network: Network, signals: Any, data: PyTree, share: Array) -> Chunk:
    outputs, inputs, backward = signals
    axis_name = model.axis_name if network.whole_batch else None

    def of_leaf(index: int) -> Gradients:
        if (layer := network.layers.get(index)) is None:
            return LeafGradients(whole_of(backward[index], axis_name))
        uses = list(map(OuterProducts.of, inputs[index], backward[index], layer.transposed))
        return LayerGradients(layer, uses, network.whole_batch, axis_name)

    return Chunk([of_leaf(index) for index in range(len(backward))], outputs, data, share)

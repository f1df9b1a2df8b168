"""Sums over a problem's examples, one by one where they are independent and else as one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxconcepts._core import PyTree
from jaxconcepts._network import (
    INTERACTION,
    Chunk,
    Layer,
    Network,
    Preference,
    by_interaction,
    reduce_gradients,
    with_common_layers,
)
from jaxconcepts.fisher._problem import Problem, TracedTerm

REFUSAL = f"{INTERACTION}, or use kind='sampled', `fisher.dense`, `fisher.low_rank` or `fisher.operator`"


class Candidates(NamedTuple):
    """The traces of a term that may run. Values decide between two."""

    single: Network | None
    batched: Network | None

    @property
    def any(self) -> Network:
        """For what both share: their layers and layouts."""
        network = self.single or self.batched
        assert network is not None
        return network


def networks_of(problem: Problem) -> list[Candidates]:
    """For each term, with layers that all agree on."""

    def candidates(term: TracedTerm) -> Candidates:
        model = term.model
        single = model.single if model.independent or model.interacts is not None else None
        if model.independent or (single and not problem.directions.are_random):
            return Candidates(single, None)
        if not problem.directions.are_random:
            raise ValueError(REFUSAL)
        return Candidates(
            single if single and single.outline() == model.batched.outline() else None, model.batched
        )

    found = list(map(candidates, problem.terms))
    agreed = iter(with_common_layers([network for pair in found for network in pair if network]))
    return [Candidates(*(network and next(agreed) for network in pair)) for pair in found]


def layers_of(problem: Problem) -> dict[int, Layer]:
    """The leaves that are layers, by their index, each as the first term that uses it sees it."""
    return {index: layer for pair in networks_of(problem)[::-1] for index, layer in pair.any.layers.items()}


def sums(
    problem: Problem,
    statistic: Callable[[TracedTerm, Chunk], PyTree],
    entries: Callable[[Layer], int] = lambda layer: 0,
    *,
    prefers: Preference = None,
) -> list[PyTree]:
    """Each term's sum of a statistic that makes `entries(layer)` numbers for each example and direction."""

    def total(term: TracedTerm, network: Network) -> PyTree:
        return reduce_gradients(
            term.model,
            network,
            term.seeds(problem.directions),
            lambda chunk: (statistic(term, chunk), None),
            entries=sum(
                layer.size if network.whole_batch else entries(layer) for layer in network.layers.values()
            ),
            chunk_size=problem.chunk_size,
            prefers=prefers,
        )[0]

    def of_term(term: TracedTerm, pair: Candidates) -> PyTree:
        split, whole = (
            None if network is None else functools.partial(total, term, network) for network in pair
        )
        return by_interaction(term.model, split, whole) if split else total(term, pair.any)

    return list(map(of_term, problem.terms, networks_of(problem)))

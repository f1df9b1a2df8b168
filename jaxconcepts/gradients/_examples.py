"""The pass that gives a statistic each example's gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxconcepts._core import (
    Array,
    AxisName,
    PyTree,
    Shape,
    added,
    check_count,
    precise,
    psum,
    refuse_if,
    static_mask,
    weighted,
    with_auto_axes,
)
from jaxconcepts._network import INTERACTION, Chunk, Layer, Outputs, by_interaction, reduce_gradients
from jaxconcepts.fisher.estimators import Directions, HeadPart, Problem, TracedTerm
from jaxconcepts.risk import by_term


class LossGradient(Directions):
    """The gradient of an example's summed, weighted loss in its outputs."""

    def count(self, likelihoods: Sequence[Any], shapes: Sequence[Shape]) -> int:
        return 1

    def __call__(self, heads: Sequence[HeadPart], index: Array) -> Outputs:
        return tuple(head.weighted(head.loss_gradient()) for head in heads)


class PassOptions(NamedTuple):
    mask: Any
    chunk_size: int | None
    axis_name: AxisName = None

    def checked(self, params: PyTree) -> "PassOptions":
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        return self._replace(mask=static_mask(self.mask, params))


def on_problem(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Compile `function(problem, *extras)`, with the user's four arguments and options for `problem`."""

    @precise("model", "likelihood", "options")
    def gradients(
        model: Any, likelihood: Any, params: PyTree, batch: Any, options: PassOptions, extras: Any
    ) -> Any:
        def run(
            model: Any, likelihood: Any, params: PyTree, batch: Any, extras: Any
        ) -> tuple[PyTree, Array | None]:
            problem = Problem.of(
                model, likelihood, params, batch, LossGradient(), pool_heads=True, **options._asdict()
            ).compared()
            return function(problem, *extras), problem.interacts

        return with_auto_axes(run, model, likelihood, params, batch, extras)

    def checked(
        model: Any, likelihood: Any, params: PyTree, batch: Any, options: PassOptions, *extras: Any
    ) -> Any:
        result, interacts = gradients(model, likelihood, params, batch, options, extras)
        refuse_if(interacts, INTERACTION)
        return result

    return checked


def over_examples(
    problem: Problem,
    term: TracedTerm,
    statistic: Callable[[Chunk], tuple[PyTree, PyTree]],
    entries: Callable[[Layer], int],
    more_entries: int = 0,
) -> tuple[PyTree, PyTree]:
    """The statistic's totals and `(examples, 1, ...)` rows. It makes `entries(layer)` numbers a row."""

    def split() -> tuple[PyTree, PyTree]:
        network = term.model.single
        assert network is not None
        made = more_entries + sum(map(entries, network.layers.values()))
        seeds = term.seeds(problem.directions)
        return reduce_gradients(
            term.model, network, seeds, statistic, entries=made, chunk_size=problem.chunk_size
        )

    totals, rows = by_interaction(term.model, split, None)
    # An example without weight has run on another's inputs, which may hold NaN.
    live = term.model.live
    return totals, rows if live is None else jax.tree.map(functools.partial(weighted, live), rows)


def sum_over_examples(
    problem: Problem, statistic: Callable[[Chunk], PyTree], entries: Callable[[Layer], int]
) -> PyTree:
    """The statistic's total over all terms and devices."""
    totals = [
        over_examples(problem, term, lambda chunk: (statistic(chunk), None), entries)[0]
        for term in problem.terms
    ]
    return psum(added(totals), problem.axis_name)


def map_examples(
    problem: Problem,
    statistic: Callable[[Chunk], PyTree],
    entries: Callable[[Layer], int],
    more_entries: int = 0,
) -> PyTree:
    """Each of the statistic's arrays with the examples along its last axis, as `by_term` gives them."""

    def of_term(term: TracedTerm) -> PyTree:
        _, rows = over_examples(problem, term, lambda chunk: (None, statistic(chunk)), entries, more_entries)
        return jax.tree.map(lambda leaf: leaf[:, 0].T, rows)

    return jax.tree.map(lambda *parts: by_term(problem.terms, parts), *map(of_term, problem.terms))

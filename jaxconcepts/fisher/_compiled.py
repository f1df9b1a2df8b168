"""From a user's arguments to a matrix: their checks, the compiled program, and the layout on a mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    check_count,
    check_flag,
    only_flagged,
    placed_like,
    precise,
    refuse_if,
    static_mask,
    with_auto_axes,
    with_split_results,
)
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher._directions import directions_of
from jaxconcepts.fisher._factors import MAX_FACTOR
from jaxconcepts.fisher._problem import Problem
from jaxconcepts.fisher._sums import REFUSAL
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.matrices import EigenKronecker, Operator


class FisherOptions(NamedTuple):
    """The keywords of `fisher.dense` and its siblings that a program holds fixed."""

    kind: str
    mask: Any
    pool_heads: bool
    chunk_size: int | None
    num_samples: int
    axis_name: AxisName
    max_factor: int = MAX_FACTOR

    def checked(self, params: PyTree, key: Array | None) -> "FisherOptions":
        if directions_of(self.kind, self.num_samples).are_random and key is None:
            raise ValueError(f"key must be a random key for kind={self.kind!r}, got None")
        check_flag("pool_heads", self.pool_heads)
        check_count("max_factor", self.max_factor, minimum=0)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        return self._replace(mask=static_mask(self.mask, params))

    def problem(
        self, model: Model, likelihood: Likelihood, params: PyTree, batch: Batch, key: Array | None
    ) -> Problem:
        directions = directions_of(self.kind, self.num_samples)
        names = "mask", "pool_heads", "chunk_size", "axis_name"
        return Problem.of(
            model, likelihood, params, batch, directions, key=key, **{n: getattr(self, n) for n in names}
        )


def _estimator(estimate: Callable[..., Any], *, from_rows: bool = False) -> Callable[..., Any]:
    """`estimate(problem, max_factor, basis)` as a compiled function of the user's arguments.

    A matrix that is made `from_rows` takes examples that interact, and is never split over devices.
    """

    def leaves_to_follow(params: PyTree, options: FisherOptions) -> list[Array]:
        if from_rows:
            return []
        params = params if options.mask is None else only_flagged(options.mask, params)
        return [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]

    @precise("model", "likelihood", "options")
    def fisher(
        model: Model,
        likelihood: Likelihood,
        params: PyTree,
        batch: Batch,
        key: Any,
        options: FisherOptions,
        basis: Any,
    ) -> tuple[Any, Array | None]:
        def run(arguments: tuple[Any, ...], basis: Any) -> tuple[Any, Array | None]:
            problem = options.problem(*arguments).compared()
            may_interact = from_rows or problem.directions.are_random
            return estimate(problem, options.max_factor, basis), None if may_interact else problem.interacts

        leaves = leaves_to_follow(params, options)
        return with_split_results(run, (model, likelihood, params, batch, key), basis, leaves=leaves)

    def checked(
        arguments: tuple[Any, ...], key: Array | None, options: FisherOptions, basis: Any = None
    ) -> Any:
        options = options.checked(arguments[2], key)
        matrix, refused = fisher(*arguments, key, options, basis)  # type: ignore[call-arg]
        refuse_if(refused, REFUSAL)
        # Inside the program only Explicit axes show. Out here the arrays know their Auto axes too.
        return placed_like(matrix, leaves_to_follow(arguments[2], options))

    return checked


def _in_eigenbasis(problem: Problem, max_factor: int, basis: EigenKronecker | None) -> EigenKronecker:
    bases = (basis or estimators.kronecker(problem.redrawn(), max_factor).decomposed()).bases
    return estimators.eigen_kronecker(problem, bases)


dense = _estimator(lambda problem, *_: estimators.dense(problem), from_rows=True)
low_rank = _estimator(lambda problem, *_: estimators.low_rank(problem), from_rows=True)
diagonal = _estimator(lambda problem, *_: estimators.diagonal(problem))
kfac = _estimator(lambda problem, max_factor, _: estimators.kronecker(problem, max_factor))
ekfac = _estimator(_in_eigenbasis)


@precise("model", "likelihood", "options")
def operator(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    key: Array | None,
    options: FisherOptions,
) -> Operator:
    def outline(problem: Problem) -> tuple[PyTree, Array]:
        return problem.template(), problem.num_observations

    def on_problem(function: Callable[..., Any], *extras: PyTree) -> Any:
        arguments = model, likelihood, params, batch, key
        return with_auto_axes(lambda own, *rest: function(options.problem(*own), *rest), arguments, *extras)

    matvec = functools.partial(on_problem, lambda problem, vector: estimators.product(problem)(vector))
    return Operator.of(matvec, *on_problem(outline))

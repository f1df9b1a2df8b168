"""A running estimate of the Fisher matrix in each structure, and the exact solve with it."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, axis_size
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.likelihoods import fisher_matvec_of
from jaxconcepts.matrices import EigenKronecker, solve_or_nan
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._leaves import Leaves

MAX_FACTOR = 2048
"""A wider factor takes longer to invert than the steps between two refreshes."""

_MAX_EXACT_OUTPUTS = 16
_MAX_EXACT_ROWS = 4096
"""An exact structure takes this many outputs in all, since one draw for each of a few long examples, such as
trajectories, would leave most of it empty."""


class CurvatureEstimate:
    """One structure. By default it keeps nothing."""

    is_exact: ClassVar[bool] = False
    """It leaves no entry out, and takes examples that interact."""

    def can_be_exact(self, problem: Problem) -> bool:
        """Whether the exact kind is there and cheap: a backward pass for each of a few outputs."""
        few = all(term.model.num_outputs <= _MAX_EXACT_OUTPUTS for term in problem.terms)
        rows = axis_size(problem.axis_name) * sum(t.model.size * t.model.num_outputs for t in problem.terms)
        few |= self.is_exact and rows <= _MAX_EXACT_ROWS
        splits = self.is_exact or all(term.model.independent for term in problem.terms)
        return few and splits and knows_fisher(problem)

    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        """The running matrix with this batch in it. `old` may be `None`."""
        return ()

    def decomposed(self, matrix: PyTree) -> PyTree:
        """The work that solves with any damping share."""
        return ()

    def solve(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Array) -> Leaves:
        return curvature.matrix.solve(vector, damping=damping)


class OperatorEstimate(CurvatureEstimate):
    is_exact = True

    def can_be_exact(self, problem: Problem) -> bool:
        return knows_fisher(problem)

    def solve(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Array) -> Leaves:
        return solve_or_nan(estimators.product(problem), vector, damping)[0]


class LowRankEstimate(CurvatureEstimate):
    is_exact = True

    def solve(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Array) -> Leaves:
        return estimators.low_rank(problem.compared()).solve(vector, damping=damping)


class DenseEstimate(CurvatureEstimate):
    is_exact = True

    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        return blend(old, _without_counts(estimators.dense(problem.compared()), problem), decay)


class DiagonalEstimate(CurvatureEstimate):
    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        return blend(old, _without_counts(estimators.diagonal(problem), problem), decay)


class KroneckerEstimate(CurvatureEstimate):
    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        return blend(old, _without_counts(estimators.kronecker(problem, MAX_FACTOR), problem), decay)

    def decomposed(self, matrix: PyTree) -> PyTree:
        return matrix.decomposed()

    def solve(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Array) -> Leaves:
        return curvature.inverse.solve(vector, damping=damping)


class EigenKroneckerEstimate(CurvatureEstimate):
    """Running Kronecker factors, and a running spectrum that is carried over into their new eigenbasis."""

    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        factors = KroneckerEstimate().updated(problem, old and old[0], decay)
        fresh = _without_counts(estimators.eigen_kronecker(problem, factors.decomposed().bases), problem)
        if old is None:
            return factors, fresh
        overlaps = jax.tree.map(lambda new, before: new.mT @ before, fresh.bases, old[1].bases)
        carried = EigenKronecker(overlaps, old[1].spectrum, fresh.num_observations).diagonal()
        return factors, fresh._replace(spectrum=blend(carried, fresh.spectrum, decay))

    def solve(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Array) -> Leaves:
        return curvature.matrix[1].solve(vector, damping=damping)


ESTIMATES = {
    "dense": DenseEstimate(),
    "operator": OperatorEstimate(),
    "low_rank": LowRankEstimate(),
    "diagonal": DiagonalEstimate(),
    "kfac": KroneckerEstimate(),
    "ekfac": EigenKroneckerEstimate(),
}


def knows_fisher(problem: Problem) -> bool:
    """False for a likelihood that can only be sampled."""
    try:
        for term in problem.terms:
            zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in term.model.types]
            for head in term.heads(term.observations, tuple(zeros)):
                jax.eval_shape(lambda x, own=head.likelihood: fisher_matvec_of(own, x, x), head.outputs)
    except ValueError:
        return False
    return True


def blend(old: PyTree, new: PyTree, decay: Array) -> PyTree:
    """The moving average. A `decay` of 0 forgets `old` entirely."""
    if old is None:
        return new
    return jax.tree.map(lambda a, b: (decay * a + (1 - decay) * b).astype(b.dtype), old, new)


def _without_counts(matrix: Any, problem: Problem) -> Any:
    """Without what only error bars need, and which may be NaN."""
    return matrix._replace(num_observations=problem.weight, assumed=None)

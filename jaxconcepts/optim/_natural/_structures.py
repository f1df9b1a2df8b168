"""The natural gradient's direction in each structure."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxconcepts._core import Array, PyTree
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.matrices import conjugate_gradients
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._estimates import (
    DenseEstimate,
    DiagonalEstimate,
    EigenKroneckerEstimate,
    LowRankEstimate,
    OperatorEstimate,
    blend,
)
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._natural._constants import CONSTANTS, TINY
from jaxconcepts.optim._natural._kronecker import KroneckerPreconditioner
from jaxconcepts.optim._natural._preconditioner import Block, Damping, Preconditioner, reciprocals


class DensePreconditioner(Preconditioner, DenseEstimate):
    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping, old: PyTree) -> PyTree:
        diagonal = jnp.diag(matrix.entries)
        rounding = jnp.finfo(diagonal.dtype).eps
        # Undamped, a singular matrix would point along the gradient's rounding errors.
        floor = jnp.where(damping.absolute == 0, CONSTANTS.first_floor, 4 * float(rounding))
        raised = matrix._replace(entries=matrix.entries + jnp.diag(floor * diagonal))
        return raised.cholesky(jnp.maximum(damping.absolute + rounding**2 * jnp.min(diagonal), TINY**2))

    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        flat, unravel = ravel_pytree(vector)
        return unravel(cho_solve((curvature.inverse, True), flat))


class OperatorPreconditioner(Preconditioner, OperatorEstimate):
    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        # A few steps are enough for a direction, and stopping early damps it too.
        tolerance, steps = float(jnp.finfo(vector[0].dtype).eps) ** 0.75, CONSTANTS.conjugate_gradient_steps
        return conjugate_gradients(estimators.product(problem), vector, damping.absolute, tolerance, steps)[0]


class LowRankPreconditioner(Preconditioner, LowRankEstimate):
    pace = 2 / 3  # A network that can fit every output soon outruns its linearisation, and loses those steps.
    longest_wait = 0  # It is meant to fit each batch, such as an equation's freshly drawn points.

    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        matrix = estimators.low_rank(problem.compared())
        trace = matrix.trace()
        floor = jnp.where(damping.absolute == 0, CONSTANTS.first_floor, float(jnp.finfo(trace.dtype).eps))
        return matrix.solve(vector, damping=jnp.maximum(jnp.maximum(damping.absolute, floor * trace), TINY))


class DiagonalPreconditioner(Preconditioner, DiagonalEstimate):
    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        return blend(old, estimators.diagonal(problem).entries, decay)

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping, old: PyTree) -> PyTree:
        return tuple(reciprocals(entries, damping) for entries in matrix)


class EigenKroneckerPreconditioner(Preconditioner, EigenKroneckerEstimate):
    """A diagonal in the factors' eigenbasis."""

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping, old: PyTree) -> PyTree:
        return tuple(
            reciprocals(entries, damping, is_layer=basis is not None)
            for entries, basis in zip(matrix[1].spectrum, matrix[1].bases, strict=True)
        )

    def blocks(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> list[Block]:
        return super().blocks(problem, curvature, curvature.matrix[1].to_eigenbasis(vector), damping)

    def assembled(self, problem: Problem, curvature: Curvature, parts: Sequence[Array]) -> Leaves:
        return curvature.matrix[1].from_eigenbasis(tuple(parts))


PRECONDITIONERS = {
    "dense": DensePreconditioner(),
    "operator": OperatorPreconditioner(),
    "low_rank": LowRankPreconditioner(),
    "diagonal": DiagonalPreconditioner(),
    "kfac": KroneckerPreconditioner(),
    "ekfac": EigenKroneckerPreconditioner(),
}

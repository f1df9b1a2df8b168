"""From a direction to a step: by the schedule, or by the quadratic model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, divide, has_finite_sum
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.matrices import Dense
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._natural import _lengths
from jaxconcepts.optim._natural._marquardt import Easing, Review, first_damping
from jaxconcepts.optim._natural._plane import Plane, plane_of
from jaxconcepts.optim._natural._preconditioner import Block, Preconditioner
from jaxconcepts.optim._natural._regime import Regime
from jaxconcepts.optim._natural._state import NaturalGradientState


class Forecast(NamedTuple):
    """What the quadratic model says of its step."""

    slope: Array
    """Of the objective on this batch."""
    curvature: Array
    """`δᵀFδ / δᵀδ`."""
    easing: Easing
    rounding: Array
    """Of the objective, by the model's own."""


class Step(NamedTuple):
    """What each rule gives."""

    updates: Leaves
    is_finite: Array
    multiples: Array
    """Of the direction and of the last update."""
    damping: Array
    review: Review
    forecast: Forecast


class Rules(NamedTuple):
    """A preconditioned direction, as `blocks`, with all that a rule needs to give it a length."""

    preconditioner: Preconditioner
    problem: Problem
    curvature: Curvature
    blocks: list[Block]
    gradients: tuple[Leaves, ...]
    state: NaturalGradientState
    regime: Regime
    steps: Any

    def step(self) -> tuple[Step, Array]:
        """The step by the rule that suits the regime, and the share of it to take."""
        if self.preconditioner.is_exact:
            step = self._held_back(*self._by_the_model())
            return step, step.review.trust
        if self.problem.has_products:
            step = jax.lax.cond(
                self.regime.is_modelled, lambda: self._by_the_model()[0], self._by_the_schedule
            )
        else:
            step = self._by_the_schedule()
        return step, jnp.ones_like(step.damping)

    def _by_the_schedule(self) -> Step:
        problem, state, dtype = self.problem, self.state, self.state.damping.dtype
        share = _lengths.schedule(state.count, self.steps, self.regime.observations).astype(dtype)
        dispersion = _lengths.dispersion(problem, self.curvature.noise).astype(dtype)
        parts, excesses = zip(
            *(
                _lengths.limited(block, problem.leaves[block.leaf], dispersion, -share)
                for block in self.blocks
            ),
            strict=True,
        )
        zero = jnp.zeros_like(share)
        return Step(
            self.preconditioner.assembled(problem, self.curvature, parts),
            has_finite_sum(excesses),
            jnp.stack([-share, zero]),
            state.damping,
            state.review._replace(promised=zero, unjudged_slope=zero),
            Forecast(zero, zero, self.regime.easing, zero),
        )

    def _by_the_model(self) -> tuple[Step, Plane]:
        """The best step in the plane of the direction and the last update."""
        problem, review = self.problem, self.state.review
        repeats, easing = self.regime.repeats, self.regime.easing
        parts = [block.direction for block in self.blocks]
        direction = self.preconditioner.assembled(problem, self.curvature, parts)
        directions = direction, tuple(jax.tree.leaves(self.state.update))
        own, units = plane_of(problem, self.gradients, directions)

        scale = review.rescaled(own)
        rounding = scale * own.rounding
        damping = review.judged_late(self.state.damping, own, easing, repeats & (review.promised > rounding))
        plane = self._with_running_matrix(own, units)
        damping = jnp.where(damping == 0, first_damping(plane), damping)
        coefficients = plane.minimiser(damping, scale)
        slopes = jnp.stack([plane.own_slopes, plane.risk_slopes]) @ coefficients
        promised = -plane.slopes @ coefficients / 2
        # Below that, the model's best step would only chase the rounding errors of the weights.
        coefficients = jnp.where(promised < rounding, plane.coasting(damping, scale), coefficients)

        multiples, zero = divide(coefficients, plane.lengths), jnp.zeros_like(promised)
        return Step(
            jax.tree.map(lambda new, last: multiples[0] * new + multiples[1] * last, *directions),
            has_finite_sum((multiples, plane.gram)),
            multiples,
            damping,
            review._replace(promised=promised, unjudged_slope=zero, slopes=slopes, objective_scale=scale),
            Forecast(slopes[0], plane.curvature_along(coefficients), easing, rounding),
        ), own

    def _with_running_matrix(self, plane: Plane, units: list[Leaves]) -> Plane:
        """A confident model's curvature lies in a few examples, which one batch of a stream may lack."""
        if not isinstance(matrix := self.curvature.matrix, Dense):
            return plane
        flat = jnp.stack([ravel_pytree(unit)[0] for unit in units])
        is_whole = self.regime.repeats & self.problem.has_products
        return plane._replace(fisher=plane.fisher + jnp.where(is_whole, 0, flat @ matrix.entries @ flat.T))

    def _held_back(self, step: Step, plane: Plane) -> Step:
        """With the trust that an exact structure's step deserves on a stream."""
        state, repetition = self.state, self.regime.repetition
        annealing = _lengths.annealing(state.count, self.steps).astype(step.damping.dtype)
        is_echo = (repetition.wait > 0) & (repetition.checksum == state.repetition.checksum)
        review = step.review.trusted(plane, annealing, is_echo)
        allowed = _lengths.allowed_share(step.updates, tuple(self.problem.leaves), annealing)
        trust = jnp.where(self.regime.repeats, 1, jnp.minimum(review.trust, allowed))
        return step._replace(review=review._replace(trust=trust))

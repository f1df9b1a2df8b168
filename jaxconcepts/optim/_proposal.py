"""The first half of a natural gradient step: the update that its quadratic model favours."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import (
    Array,
    Batch,
    PyTree,
    cast_like,
    check_like,
    divide,
    precise,
    psum,
    with_auto_axes,
)
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.optim import _curvature, _preconditioners, _quadratic_model
from jaxconcepts.optim._curvature import Setup
from jaxconcepts.optim._natural_state import History, NaturalGradientState, rounding_of
from jaxconcepts.optim._preconditioners import Restraint
from jaxconcepts.optim._quadratic_model import Easing, Plane

_CURVATURE_DECAY = 0.5
_GRADIENT_DECAY = 0.75
_REVIEW_DECAY = 0.9
_TRUST_RATE = 0.1
_TRUST_TARGET = 0.8
_LEAST_TRUST = 0.03
_FEW_OBSERVATIONS = 16
_MANY_OBSERVATIONS = 256
_CALM_STEPS = 3
_NEGLIGIBLE = 1e-3


class Proposal(NamedTuple):
    updates: PyTree
    """The model's whole step. Cut to the trusted share, it would pass the verdict whatever the damping."""
    state: NaturalGradientState
    """As it will be if the step is taken, but for the verdict on the damping."""
    slope: Array
    curvature: Array
    """`δᵀFδ / δᵀδ`."""
    easing: Easing
    usable: Array
    """False if the batch itself is at fault."""


@precise("setup")
def propose(
    setup: Setup,
    grads: PyTree,
    state: NaturalGradientState,
    params: PyTree,
    batch: Batch,
    value: Array,
    refresh_every: Array | int,
    choose_damping: bool,
) -> Proposal:
    check_like("grads", grads, "params", params)
    if jnp.ndim(value):
        raise ValueError(f"value must be a scalar, got shape {jnp.shape(value)}")

    def run(
        setup: Setup, grads: PyTree, state: NaturalGradientState, params: PyTree, *rest: PyTree
    ) -> Proposal:
        batch, value, refresh_every = rest
        structure, problem = setup.pose(params, batch, _curvature.step_key(state.curvature))
        problem = _preconditioners.prepared(structure, problem)
        return _propose(structure, problem, grads, state, value, refresh_every, choose_damping)

    return with_auto_axes(run, setup, grads, state, params, batch, value, refresh_every)


def _propose(
    structure: str,
    problem: Problem,
    grads: PyTree,
    state: NaturalGradientState,
    value: Array,
    refresh_every: Array,
    choose_damping: bool,
) -> Proposal:
    history, damping = state.history, state.damping
    gradient, unravel = ravel_pytree(tuple(leaf.astype(damping.dtype) for leaf in jax.tree.leaves(grads)))
    usable = _curvature.all_finite((gradient, value))

    # On unchanged data the objective is what the last step left, and there is no noise to average away.
    # Two batches may also agree by chance, but hardly several in a row, unless they all fit exactly.
    drift = jnp.abs(value - history.value)
    changed = (state.count > 0) & (drift > rounding_of(value, grads) + 0.01 * history.promised)
    unrest = jnp.where(changed, _CALM_STEPS, jnp.maximum(history.unrest - (value != 0), 0))
    noisy = unrest > 0
    summed = gradient + jnp.where(noisy, _GRADIENT_DECAY, 0) * history.gradients
    share, easing, decay = _caution(structure, problem, noisy)
    restraint = Restraint(share * damping, choose_damping & (damping == 0), noisy)

    curvature = _curvature.refreshed(
        state.curvature,
        state.count,
        1 if structure in ("dense", "operator") else refresh_every,
        jnp.where(noisy | problem.directions.are_random, decay, 0),
        lambda old, decay: _preconditioners.estimate(structure, problem, old, decay, restraint),
        usable,
    )
    direction, _ = ravel_pytree(
        _preconditioners.apply(structure, problem, curvature, unravel(summed), damping)
    )
    plane = _quadratic_model.plane(problem, gradient, (direction, history.update))

    damping = _judged_late(damping, history, plane, easing, noisy)
    damping = jnp.where(restraint.undecided, plane.first_damping(), damping)
    review, trust = _reviewed(history, plane)
    trust = jnp.where(noisy, trust, 1)
    if structure == "dense":
        # A confident model's curvature lies in a few examples, which this batch may lack.
        plane = plane.stiffened(curvature.matrix.entries, (direction, history.update), where=noisy)

    coefficients = plane.minimiser(damping)
    slope = plane.slopes @ coefficients
    along, momentum = divide(coefficients, plane.lengths)
    update = along * direction + momentum * history.update
    history = History(
        summed, trust * update, history.value, -slope / 2, jnp.zeros_like(slope), review, trust, unrest
    )
    return Proposal(
        jax.tree.map(cast_like, jax.tree.unflatten(jax.tree.structure(grads), unravel(update)), grads),
        NaturalGradientState(state.count, damping, -along, momentum, state.rejected, curvature, history),
        slope,
        plane.curvature_along(coefficients),
        easing,
        usable,
    )


def _caution(structure: str, problem: Problem, noisy: Array) -> tuple[Array | float, Easing, Array | float]:
    """The preconditioner's share of the damping, how the damping may fall, and the curvature's decay.

    A small batch shows little of the curvature, and without damping its step runs far along what it does
    not show. Nor does a good step on it prove much. With a large one, a fully damped preconditioner would
    start with plain gradients, which saturate a deep net's units.
    """
    observations = psum(jnp.sum(problem.terms[0].observations[0].weights != 0), problem.axis_name)
    observations = observations.astype(problem.leaves[0].dtype)
    scarcity = _FEW_OBSERVATIONS / jnp.maximum(observations, _FEW_OBSERVATIONS)
    evidence = jnp.where(noisy, jnp.minimum(observations / _MANY_OBSERVATIONS, 1), 1)
    if structure == "dense":
        # It has more entries to learn than factors have, so it forgets later.
        decay = _CURVATURE_DECAY**evidence
        return 1.0, Easing(evidence, jnp.where(noisy, scarcity**2, _NEGLIGIBLE)), decay
    easing = Easing(evidence, jnp.where(noisy, scarcity, _NEGLIGIBLE))
    return jnp.maximum(scarcity**2, _NEGLIGIBLE), easing, _CURVATURE_DECAY


def _judged_late(damping: Array, history: History, plane: Plane, easing: Easing, noisy: Array) -> Array:
    """Gradients keep the digits that values lose: their mean along the last step gives its real decrease.

    Another batch's gradient says nothing of that. There, a step too short to see counts as a good one.
    """
    gain = 1 + jnp.where(noisy, 0, divide(plane.slopes[1] * plane.lengths[1], history.unjudged_slope))
    judged = _quadratic_model.adapted(damping, gain, divide(plane.fisher[1, 1], plane.gram[1, 1]), easing)
    return jnp.where(history.unjudged_slope < 0, judged, damping)


def _reviewed(history: History, plane: Plane) -> tuple[Array, Array]:
    """Trust follows the multiple of recent steps that the batches after them would have chosen.

    That is 1 without noise, and ½ once steps only trade one batch's noise for another's.
    """
    length = plane.lengths[1]
    review = _REVIEW_DECAY * history.review + jnp.stack(
        [length * plane.slopes[1], length**2 * plane.fisher[1, 1]]
    )
    # The bounds lie evenly about ½, so that outliers cancel.
    hindsight = jnp.clip(1 - divide(review[0], review[1]), -0.5, 1.5)
    trust = history.trust * jnp.exp(_TRUST_RATE * (hindsight - _TRUST_TARGET))
    return review, jnp.clip(trust, _LEAST_TRUST, 1)

"""One step of the natural gradient: a proposal, then a verdict once the objective has been seen there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts import _sharding
from jaxconcepts._checks import as_float_tree, check_like
from jaxconcepts._compile import compiled
from jaxconcepts._options import cast_like
from jaxconcepts._types import Array, Batch, PyTree
from jaxconcepts.fisher._matrix import divide, precise
from jaxconcepts.fisher._problem import Problem
from jaxconcepts.optim import _curvature, _preconditioners, _quadratic_model
from jaxconcepts.optim._backtracking import Retry, shortened
from jaxconcepts.optim._curvature import Curvature, Setup
from jaxconcepts.optim._preconditioners import Restraint
from jaxconcepts.optim._quadratic_model import LEAST_GAIN, Plane

_CURVATURE_DECAY = 0.6
_GRADIENT_DECAY = 0.75
_REVIEW_DECAY = 0.9
_TRUST_RATE = 0.1
_TRUST_TARGET = 0.8
_LEAST_TRUST = 0.03
_FEW_OBSERVATIONS = 16
_NEGLIGIBLE = 1e-3


class History(NamedTuple):
    """What a step leaves for the next."""

    gradients: Array
    """A decaying sum. Both vectors are flat, which leaves the compiler one operation for all leaves."""
    update: Array
    value: Array
    """The objective after the update, on the batch that made it."""
    promised: Array
    """The decrease that the model expected of it."""
    unjudged_slope: Array
    """`gᵀδ`, if the objective's rounding hid how well the step did, else 0."""
    review: Array
    """Decaying sums of `gᵀδ` and `δᵀFδ`, each on the batch after the one that made `δ`."""
    trust: Array
    """The share of the model's step to take. It falls below 1 only once batch noise dominates."""


class NaturalGradientState(NamedTuple):
    """The state of `natural_gradient`. The first five fields are scalars to watch."""

    count: Array  # type: ignore[assignment]  # The name that optax looks for.
    damping: Array
    step_size: Array
    """The last update's multiple of the preconditioned gradient: near 1 for a Newton step, 0 if rejected."""
    momentum: Array
    """Its multiple of the update before."""
    rejected: Array
    """How many steps were not taken."""
    curvature: Curvature
    history: History


class Proposal(NamedTuple):
    updates: PyTree
    state: NaturalGradientState
    """As it will be if the step is taken, but for the verdict on the damping."""
    slope: Array
    curvature: Array
    """`δᵀFδ / δᵀδ`."""
    least_damping: Array
    """As a share of that."""
    usable: Array
    """False if the batch itself is at fault."""


class Verdict(NamedTuple):
    value: Array
    reached: Array
    rounding: Array
    gain: Array
    """The real decrease over the promised one."""
    hidden: Array
    """Both are lost in the objective's rounding."""
    sound: Array
    harmful: Array
    """A step on a bad batch is neither."""


@compiled("setup", "shapes")
def initial_state(
    setup: Setup, params: PyTree, shapes: Batch, key: Array | None, damping: Array | float | None
) -> NaturalGradientState:
    def estimate(structure: str, problem: Problem) -> tuple[PyTree, PyTree]:
        return _preconditioners.estimate(
            structure, _preconditioners.prepared(structure, problem), None, 0.0, Restraint()
        )

    def zeros(params: PyTree, key: Array | None, damping: Array | None) -> NaturalGradientState:
        curvature = _curvature.start(setup, params, shapes, key, estimate)
        flat = jnp.zeros_like(ravel_pytree(as_float_tree("params", params))[0])
        zero, count = jnp.zeros((), flat.dtype), jnp.zeros((), jnp.int32)
        history = History(flat, flat, zero, zero, zero, jnp.stack([zero, zero]), zero + 1)
        damping = zero if damping is None else jnp.astype(damping, zero.dtype)
        return NaturalGradientState(count, damping, zero, zero, count, curvature, history)

    return _sharding.with_auto_axes(zeros, params, key, damping)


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

    return _sharding.with_auto_axes(run, setup, grads, state, params, batch, value, refresh_every)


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
    drift = jnp.abs(value - history.value)
    noisy = (state.count > 0) & (drift > _rounding(value, grads) + 0.01 * history.promised)
    summed = gradient + jnp.where(noisy, _GRADIENT_DECAY, 0) * history.gradients
    share, least_damping = _caution(structure, problem, noisy)
    restraint = Restraint(share * damping, choose_damping & (damping == 0), noisy)

    curvature = _curvature.refreshed(
        state.curvature,
        state.count,
        1 if structure in ("dense", "operator") else refresh_every,
        jnp.where(noisy | (problem.options.kind != "exact"), _CURVATURE_DECAY, 0),
        lambda old, decay: _preconditioners.estimate(structure, problem, old, decay, restraint),
        usable,
    )
    direction, _ = ravel_pytree(
        _preconditioners.apply(structure, problem, curvature, unravel(summed), damping)
    )
    plane = _quadratic_model.plane(problem, gradient, (direction, history.update))

    damping = _judged_late(damping, history, plane, least_damping)
    damping = jnp.where(restraint.undecided, plane.first_damping(), damping)
    review, trust = _reviewed(history, plane)
    trust = jnp.where(noisy, trust, 1)

    coefficients = trust * plane.minimiser(damping)
    slope = plane.slopes @ coefficients
    along, momentum = divide(coefficients, plane.lengths)
    update = along * direction + momentum * history.update
    history = History(
        summed, update, history.value, -slope * (1 - trust / 2), jnp.zeros_like(slope), review, trust
    )
    return Proposal(
        jax.tree.map(cast_like, jax.tree.unflatten(jax.tree.structure(grads), unravel(update)), grads),
        NaturalGradientState(state.count, damping, -along, momentum, state.rejected, curvature, history),
        slope,
        plane.curvature_along(coefficients),
        least_damping,
        usable,
    )


def _caution(structure: str, problem: Problem, noisy: Array) -> tuple[Array | float, Array]:
    """The preconditioner's share of the damping, and the least damping as a share of the curvature.

    A small batch shows little of the curvature, and without damping its step runs far along what it does
    not show. With a large one, a fully damped preconditioner would start with plain gradients, which
    saturate a deep net's units.
    """
    observations = _sharding.psum(jnp.sum(problem.examples.weights != 0), problem.options.axis_name)
    scarcity = (_FEW_OBSERVATIONS / jnp.maximum(observations, _FEW_OBSERVATIONS)).astype(
        problem.leaves[0].dtype
    )
    if structure == "dense":
        return 1.0, jnp.where(noisy, scarcity**2, _NEGLIGIBLE)
    return jnp.maximum(scarcity**2, _NEGLIGIBLE), jnp.where(noisy, scarcity, _NEGLIGIBLE)


def _judged_late(damping: Array, history: History, plane: Plane, least: Array) -> Array:
    """Gradients keep the digits that values lose: their mean along the last step gives its real decrease."""
    gain = 1 + divide(plane.slopes[1] * plane.lengths[1], history.unjudged_slope)
    judged = _quadratic_model.adapted(damping, gain, divide(plane.fisher[1, 1], plane.gram[1, 1]), least)
    return jnp.where(history.unjudged_slope < 0, judged, damping)


def _reviewed(history: History, plane: Plane) -> tuple[Array, Array]:
    """Trust follows the multiple of recent steps that the batches after them would have chosen.

    That is 1 without noise, and ½ once steps only trade one batch's noise for another's.
    """
    length = plane.lengths[1]
    review = _REVIEW_DECAY * history.review + jnp.stack(
        [length * plane.slopes[1], length**2 * plane.fisher[1, 1]]
    )
    hindsight = jnp.clip(1 - divide(review[0], review[1]), -0.5, 2)
    trust = history.trust * jnp.exp(_TRUST_RATE * (hindsight - _TRUST_TARGET))
    return review, jnp.clip(trust, _LEAST_TRUST, 1)


def conclude(
    proposal: Proposal, before: NaturalGradientState, value: Array, objective_after: Callable[[PyTree], Array]
) -> tuple[PyTree, NaturalGradientState]:
    """The updates to take and the new state, given the objective as a function of the updates."""
    verdict = _judge(proposal, value, objective_after(proposal.updates))
    retry = shortened(
        lambda share: objective_after(_scaled(proposal.updates, share)),
        verdict.harmful,
        verdict.value,
        proposal.slope,
        verdict.rounding,
    )
    return _settle(proposal, before, verdict, retry)


@compiled()
def _judge(proposal: Proposal, value: Array, reached: Array) -> Verdict:
    promised, rounding = proposal.state.history.promised, _rounding(value, proposal.updates)
    decrease, value, reached = (jnp.astype(x, promised.dtype) for x in (value - reached, value, reached))
    gain = decrease / promised
    hidden = (promised <= 4 * rounding) & (decrease >= -rounding)
    sound = proposal.usable & jnp.isfinite(decrease + proposal.slope) & (hidden | (gain >= LEAST_GAIN))
    return Verdict(value, reached, rounding, gain, hidden, sound, proposal.usable & ~sound)


@compiled()
def _settle(
    proposal: Proposal, before: NaturalGradientState, verdict: Verdict, retry: Retry
) -> tuple[PyTree, NaturalGradientState]:
    state, history = proposal.state, proposal.state.history
    value, reached, _, gain, hidden, sound, harmful = verdict

    # A saturated model promises many times the whole objective, and needs that many times the damping.
    excess = jnp.where(harmful, jnp.nan_to_num(history.promised / (jnp.abs(value) + 1)), 0)
    curvature = jnp.nan_to_num(proposal.curvature)
    damping = _quadratic_model.adapted(state.damping, gain, curvature, proposal.least_damping, excess)
    damping = jnp.where(hidden & sound, state.damping, damping)

    # After a harmful step the same direction would fail again. After a bad batch nothing need change.
    history = history._replace(value=reached, unjudged_slope=jnp.where(hidden, proposal.slope, 0))
    restart = optax.tree.zeros_like(history)._replace(
        value=retry.reached, review=before.history.review, trust=before.history.trust
    )
    history = optax.tree.where(sound, history, optax.tree.where(harmful, restart, before.history))
    share = jnp.where(sound, 1, retry.share)
    updates, step_size, momentum = _scaled((proposal.updates, state.step_size, state.momentum), share)
    return updates, NaturalGradientState(
        optax.safe_increment(state.count),
        jnp.where(proposal.usable & jnp.isfinite(damping), damping, before.damping),
        step_size,
        momentum,
        state.rejected + (share == 0),
        state.curvature._replace(next_refresh=jnp.where(harmful, 0, state.curvature.next_refresh)),
        history,
    )


def _scaled(tree: PyTree, share: Array) -> PyTree:
    """A share of 0 gives zeros, even of NaN."""
    return jax.tree.map(lambda leaf: jnp.where(share == 0, 0, share * leaf).astype(leaf.dtype), tree)


def _rounding(value: Array, like_params: PyTree) -> Array:
    """How much the objective can change by rounding alone."""
    types = [
        leaf.dtype
        for leaf in jax.tree.leaves((value, like_params))
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    return 4 * max(float(jnp.finfo(dtype).eps) for dtype in types) * jnp.abs(value)

"""The second half of a step: take, shorten or reject it, and adapt the damping.

Skipping a step that failed would not do. A confidently wrong example has a gradient but no curvature, so the
step of every batch that holds it is far too long, and it would never be learnt.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, compiled, is_concrete, nan_where
from jaxconcepts.optim._leaves import Leaves, in_form_of
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._natural._marquardt import LEAST_REDUCTION, adapted
from jaxconcepts.optim._natural._proposal import Proposal
from jaxconcepts.optim._natural._state import NaturalGradientState

MAX_FAULTS = 16
"""After so many steps in a row whose fault the loss does not show, the updates are NaN."""

_SHORTENING = 0.25
_LEAST_SHARE = 1e-7


class Trial(NamedTuple):
    """Where the line search is."""

    share: Array
    """Of the step, which was tried last."""
    reached: Array
    """The objective there."""
    reduction: Array
    """The whole step's real decrease over the promised one."""
    is_hidden: Array
    """Both are lost in the objective's rounding."""
    succeeds: Array
    goes_on: Array


def conclude(
    proposal: Proposal,
    before: NaturalGradientState,
    value: Array,
    params: Leaves,
    objective_after: Callable[[Leaves], Array],
) -> tuple[Leaves, NaturalGradientState]:
    """The updates to take and the new state, given the objective as a function of the updates."""
    rounding = _rounding(value, params) + proposal.forecast.rounding + before.review.unexplained
    value, rounding = (jnp.astype(x, proposal.share.dtype) for x in (value, rounding))
    promised, slope = proposal.state.review.promised, proposal.forecast.slope

    def shorten(trial: Trial) -> Trial:
        share = _SHORTENING * trial.share
        reached = jnp.astype(objective_after(_scaled(proposal.updates, share)), value.dtype)
        return _judged(trial._replace(share=share, reached=reached), value, promised, slope, rounding)

    one, no = jnp.ones_like(value), jnp.zeros_like(proposal.is_modelled)
    trial = Trial(one / _SHORTENING, value, one, no, no, proposal.is_modelled)
    if is_concrete(trial.goes_on):  # Outside `jit`, a `while_loop` would compile the objective at every step.
        while trial.goes_on:
            trial = shorten(trial)
    else:
        trial = jax.lax.while_loop(lambda trial: trial.goes_on, shorten, trial)
    return _settle(proposal, before, value, trial)


@compiled()
def _judged(trial: Trial, value: Array, promised: Array, slope: Array, rounding: Array) -> Trial:
    """Armijo's condition. Where this batch's slope is not the gradients', the difference is made up."""
    share, is_whole = trial.share, trial.share == 1
    decrease = value - trial.reached + share * (2 * promised + slope)
    reduction = jnp.where(jnp.isfinite(decrease), decrease / (share * promised), -jnp.inf)
    is_hidden = is_whole & (promised <= 4 * rounding) & (decrease >= -rounding) & jnp.isfinite(decrease)
    succeeds = is_hidden | (reduction >= jnp.where(is_whole, LEAST_REDUCTION, 0.5))
    goes_on = ~succeeds & (_SHORTENING * share * promised > 2 * rounding) & (share > _LEAST_SHARE)
    return Trial(
        share, trial.reached, jnp.where(is_whole, reduction, trial.reduction), is_hidden, succeeds, goes_on
    )


@compiled()
def _settle(
    proposal: Proposal, before: NaturalGradientState, value: Array, trial: Trial
) -> tuple[Leaves, NaturalGradientState]:
    _, state, forecast, is_modelled, share = proposal
    review, is_sound = state.review, share > 0
    failed = is_modelled & ~(trial.succeeds & (trial.share == 1))
    share *= jnp.where(is_modelled, trial.succeeds * trial.share, 1)

    # A saturated model promises many times the whole objective, and needs that many times the damping.
    excess = jnp.where(failed, jnp.nan_to_num(review.promised / (jnp.abs(value) + review.objective_scale)), 0)
    damping = adapted(state.damping, trial.reduction, forecast.curvature, forecast.easing, excess)
    damping = jnp.where(is_modelled & ~trial.is_hidden, damping, state.damping)

    # A step that fails at every length shows noise in the values, or gradients of more than this batch.
    # Changes of that size are then left to the gradients to judge, or the damping would rise for ever.
    is_puzzling = is_modelled & ~trial.succeeds & jnp.isfinite(trial.reduction)
    unexplained = jnp.where(is_puzzling, 2 * (1 - trial.reduction) * review.promised, 0)
    unexplained += CONSTANTS.unexplained_decay * review.unexplained

    # After a failed step the same direction would fail again. After a bad batch nothing need change.
    review = review._replace(
        value=jnp.where(trial.succeeds, trial.reached, value),
        promised=jnp.where(failed, 0, review.promised),
        unjudged_slope=jnp.where(trial.is_hidden, -2 * review.promised, 0),
        slopes=share * review.slopes,
        unexplained=jnp.minimum(unexplained, CONSTANTS.most_unexplained * jnp.abs(value)),
    )
    updates = _scaled(proposal.updates, share)
    kept = optax.tree.where(is_sound, _scaled(updates, ~failed), tuple(jax.tree.leaves(before.update)))
    step_size, momentum = _scaled((state.step_size, state.momentum), share)
    return nan_where(state.faults >= MAX_FAULTS, updates), state._replace(
        count=optax.safe_increment(state.count),
        damping=jnp.where(is_sound & jnp.isfinite(damping), damping, before.damping),
        step_size=step_size,
        momentum=momentum,
        rejected=state.rejected + (share == 0),
        update=in_form_of(state.update, kept),
        curvature=state.curvature._replace(next_refresh=jnp.where(failed, 0, state.curvature.next_refresh)),
        review=optax.tree.where(is_sound, review, before.review),
    )


def _rounding(value: Array, like_params: PyTree) -> Array:
    """How much the objective can change by rounding alone."""
    types = [jnp.result_type(leaf) for leaf in jax.tree.leaves((value, like_params))]
    return 4 * max(float(jnp.finfo(t).eps) for t in types if jnp.issubdtype(t, jnp.floating)) * jnp.abs(value)


def _scaled(tree: PyTree, share: Array) -> PyTree:
    """A share of 0 gives zeros, even of NaN."""
    return jax.tree.map(lambda leaf: jnp.where(share == 0, 0, share * leaf).astype(leaf.dtype), tree)

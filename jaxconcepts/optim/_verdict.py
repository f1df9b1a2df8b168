"""The second half of a natural gradient step: take, shorten or reject it, and adapt the damping."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, compiled
from jaxconcepts.optim import _quadratic_model
from jaxconcepts.optim._backtracking import Retry, shortened
from jaxconcepts.optim._natural_state import NaturalGradientState, rounding_of
from jaxconcepts.optim._proposal import Proposal
from jaxconcepts.optim._quadratic_model import LEAST_GAIN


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
    promised, rounding = proposal.state.history.promised, rounding_of(value, proposal.updates)
    decrease, value, reached = (jnp.astype(x, promised.dtype) for x in (value - reached, value, reached))
    gain = jnp.where(jnp.isfinite(decrease), decrease / promised, -jnp.inf)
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
    damping = _quadratic_model.adapted(state.damping, gain, curvature, proposal.easing, excess)
    damping = jnp.where(hidden & sound, state.damping, damping)

    # After a harmful step the same direction would fail again. After a bad batch nothing need change.
    history = history._replace(value=reached, unjudged_slope=jnp.where(hidden, proposal.slope, 0))
    restart = optax.tree.zeros_like(history)._replace(
        value=retry.reached, review=before.history.review, trust=before.history.trust, unrest=history.unrest
    )
    history = optax.tree.where(sound, history, optax.tree.where(harmful, restart, before.history))
    share = history.trust * jnp.where(sound, 1, retry.share)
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

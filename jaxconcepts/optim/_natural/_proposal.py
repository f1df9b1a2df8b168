"""The first half of a step: the direction, and its length by the rule that suits the objective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, Batch, PyTree, has_finite_sum, precise, with_auto_axes
from jaxconcepts.fisher.estimators import Exact, Probed, Problem, Sampled
from jaxconcepts.optim._curvature import Curvature, Estimated
from jaxconcepts.optim._estimates import blend, knows_fisher
from jaxconcepts.optim._leaves import Leaves, in_form_of, unfolded
from jaxconcepts.optim._natural import _lengths
from jaxconcepts.optim._natural._preconditioner import Damping, Preconditioner, roles_of
from jaxconcepts.optim._natural._regime import Options, Regime
from jaxconcepts.optim._natural._rules import Forecast, Rules
from jaxconcepts.optim._natural._state import NaturalGradientState
from jaxconcepts.optim._natural._structures import PRECONDITIONERS
from jaxconcepts.optim._setup import Setup


class Proposal(NamedTuple):
    updates: Leaves
    """The whole step. Cut to the trusted share, it would pass the line search whatever the damping."""
    state: NaturalGradientState
    """As it will be if the step is taken, but for what the line search finds."""
    forecast: Forecast
    is_modelled: Array
    """Whether the quadratic model made the step, which then has to prove itself."""
    share: Array
    """Of the step, to be taken if it does. It is 0 if the batch is at fault."""


def with_directions(preconditioner: Preconditioner, problem: Problem) -> Problem:
    """With the kind of matrix that this structure can afford at every refresh."""
    if preconditioner.is_exact and preconditioner.can_be_exact(problem):
        return problem.along(Exact())
    # Without a closed form, the root that probes need would take a matrix for each observation.
    likelihoods = [likelihood for term in problem.terms for likelihood in term.likelihoods]
    probes = all(hasattr(own, "fisher_sqrt_matvec") or not hasattr(own, "sample") for own in likelihoods)
    return problem.along(Probed() if probes and knows_fisher(problem) else Sampled())


def estimate(
    preconditioner: Preconditioner,
    problem: Problem,
    damping: Damping,
    old: Curvature | None = None,
    decay: Any = 0.0,
) -> Estimated:
    """The running matrix and noise with this batch in them, and the inverse."""
    matrix, noise = preconditioner.updated(problem, old and old.matrix, decay), None
    if not preconditioner.is_exact:
        noise = blend(old and old.noise, _lengths.noise_of(problem).astype(problem.leaves[0].dtype), decay)
    return matrix, preconditioner.inverted(problem, matrix, damping, old and old.inverse), noise


@precise("setup")
def propose(
    setup: Setup,
    gradients: tuple[Leaves, ...],
    state: NaturalGradientState,
    params: PyTree,
    batch: Batch,
    value: Array,
    options: Options,
) -> Proposal:
    """`gradients` are the given ones, then for an exact structure those of the objective on this batch."""
    if jnp.ndim(value):
        raise ValueError(f"value must be a scalar, got shape {jnp.shape(value)}")
    shardings = Proposal._make([gradients[0], state, 0, 0, 0])
    return with_auto_axes(_propose, setup, gradients, state, params, batch, value, options, like=shardings)


def _propose(
    setup: Setup,
    gradients: tuple[Leaves, ...],
    state: NaturalGradientState,
    params: PyTree,
    batch: Batch,
    value: Array,
    options: Options,
) -> Proposal:
    preconditioner, count = PRECONDITIONERS[setup.structure], state.count
    problem = with_directions(preconditioner, setup.problem(params, batch, state.curvature.key()))
    gradients = gradients if preconditioner.is_exact else (_unfolded_where_shared(problem, *gradients),)
    gradients = optax.tree.cast(gradients, state.damping.dtype)
    # No direction waits for this, so a layer's can be found while the backward pass is still under way.
    usable = has_finite_sum((gradients[0], value))
    regime = Regime.of(preconditioner, problem, batch, state, options)

    # This waits for nothing, so the gradient's pass can have its memory afterwards.
    curvature = state.curvature.refreshed(
        lambda *old: estimate(preconditioner, problem, regime.damping, *old),
        count,
        regime.pause,
        regime.curvature_decay,
    )
    # Nesterov's momentum, as it is written for stochastic gradients.
    before = tuple(jax.tree.leaves(state.gradients))
    summed = optax.tree.add_scale(gradients[0], regime.momentum, before)
    vector = optax.tree.add_scale(gradients[0], regime.momentum, summed)
    blocks = preconditioner.blocks(problem, curvature, vector, regime.damping)
    rules = Rules(preconditioner, problem, curvature, blocks, gradients, state, regime, options.steps)
    step, share = rules.step()

    repetition = regime.repetition.doubted(regime.repeats & _has_drifted(state, value, step.forecast))
    is_sound = usable & (curvature.estimates > 0) & step.is_finite
    new = state._replace(
        damping=step.damping,
        step_size=-step.multiples[0],
        momentum=step.multiples[1],
        faults=jnp.where(is_sound, 0, state.faults + jnp.isfinite(value)),
        gradients=in_form_of(state.gradients, optax.tree.where(usable, summed, before)),
        curvature=curvature,
        review=step.review,
        repetition=optax.tree.where(usable, repetition, state.repetition),
    )
    share = jnp.where(is_sound, share, 0)
    return Proposal(step.updates, new, step.forecast, regime.is_modelled & is_sound, share)


def _unfolded_where_shared(problem: Problem, gradients: Leaves) -> Leaves:
    """With one row for each example, a layer's gradient is quicker folded."""
    shared = [index for index, role in roles_of(problem).items() if role.is_shared]
    return tuple(unfolded(leaf) if index in shared else leaf for index, leaf in enumerate(gradients))


def _has_drifted(state: NaturalGradientState, value: Array, forecast: Forecast) -> Array:
    """On the same objective, a step begins at the value where the last one ended."""
    drift = jnp.abs(value - state.review.value) - 1e-3 * jnp.abs(value) - forecast.rounding
    is_known = (state.review.promised > 0) | ((state.step_size == 0) & (state.count > 0))
    return is_known & (drift > 0.1 * state.review.promised)

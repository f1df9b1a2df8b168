"""The first half of a step: the direction, and its length by the rule that suits the objective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, Batch, PyTree, divide, has_finite_sum, precise, with_auto_axes
from jaxconcepts.fisher.estimators import Exact, Probed, Problem, Sampled
from jaxconcepts.matrices import Dense
from jaxconcepts.optim._curvature import PAUSE_GROWTH, Curvature, Estimated, pause_after
from jaxconcepts.optim._estimates import blend, knows_fisher
from jaxconcepts.optim._leaves import Leaves, in_form_of
from jaxconcepts.optim._natural import _lengths
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._natural._marquardt import Easing, Review, first_damping
from jaxconcepts.optim._natural._plane import Plane, plane_of
from jaxconcepts.optim._natural._preconditioner import Damping, Preconditioner
from jaxconcepts.optim._natural._repetition import checksum_of
from jaxconcepts.optim._natural._state import NaturalGradientState
from jaxconcepts.optim._natural._structures import PRECONDITIONERS
from jaxconcepts.optim._setup import Setup


class Options(NamedTuple):
    """The arguments of `natural_gradient` that may be traced."""

    steps: Any
    refresh_every: Any


class Forecast(NamedTuple):
    """What the quadratic model says of its step."""

    slope: Array
    """Of the objective on this batch."""
    curvature: Array
    """`δᵀFδ / δᵀδ`."""
    easing: Easing
    rounding: Array
    """Of the objective, by the model's own."""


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


class _Step(NamedTuple):
    """What either rule gives."""

    updates: Leaves
    is_finite: Array
    multiples: Array
    """Of the direction and of the last update."""
    damping: Array
    review: Review
    forecast: Forecast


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
    gradients, dtype = optax.tree.cast(gradients, state.damping.dtype), state.damping.dtype
    # No direction waits for this, so a layer's can be found while the backward pass is still under way.
    usable = has_finite_sum((gradients[0], value))

    repetition, repeats = state.repetition.after(
        checksum_of(batch, setup.axis_name), jnp.minimum(count, preconditioner.longest_wait)
    )
    if preconditioner.is_exact:
        is_modelled, repeats = jnp.array(True), repeats | (count == 0)
    else:
        is_modelled = repeats = repeats & problem.has_products
    observations, numbers = _lengths.count_observed(problem)
    easing = Easing.of(observations, repeats, preconditioner.pace)
    seen = numbers * (count + CONSTANTS.warm_up)
    damping = Damping(jnp.where(is_modelled, state.damping, 0), jnp.where(repeats, 0, 1 / seen).astype(dtype))

    growth = jnp.where(repeats, PAUSE_GROWTH, CONSTANTS.pause_growth)
    is_noisy = ~repeats | problem.directions.are_random
    # This waits for nothing, so the gradient's pass can have its memory afterwards.
    curvature = state.curvature.refreshed(
        lambda *old: estimate(preconditioner, problem, damping, *old),
        count,
        pause_after(count, 1 if preconditioner.is_exact else options.refresh_every, growth),
        jnp.where(is_noisy, CONSTANTS.curvature_decay ** jnp.maximum(easing.pace, 0.1), 0),
    )
    # Nesterov's momentum, as it is written for stochastic gradients. What led to a failed step is forgotten.
    momentum = (
        CONSTANTS.momentum if preconditioner.is_exact else _lengths.momentum(options.steps, observations)
    )
    forgets = repeats | (is_modelled & (state.review.promised == 0))
    kept, before = (
        jnp.where(forgets, 0, momentum).astype(dtype),
        tuple(jax.tree.leaves(state.gradients)),
    )
    summed = optax.tree.add_scale(gradients[0], kept, before)
    vector = optax.tree.add_scale(gradients[0], kept, summed)
    blocks = preconditioner.blocks(problem, curvature, vector, damping)

    def by_the_model() -> _Step:
        direction = preconditioner.assembled(problem, curvature, [block.direction for block in blocks])
        directions = direction, tuple(jax.tree.leaves(state.update))
        plane, units = plane_of(problem, gradients, directions)
        running = None
        if isinstance(matrix := curvature.matrix, Dense):
            flat = jnp.stack([ravel_pytree(unit)[0] for unit in units])
            # A confident model's curvature lies in a few examples, which this batch may lack.
            running = jnp.where(repeats & problem.has_products, 0, flat @ matrix.entries @ flat.T)
        multiples, absolute, review, forecast = _modelled(plane, running, state, easing, repeats)
        updates = jax.tree.map(lambda new, last: multiples[0] * new + multiples[1] * last, *directions)
        if preconditioner.is_exact:
            annealing = _lengths.annealing(count, options.steps).astype(dtype)
            is_echo = (repetition.wait > 0) & (repetition.checksum == state.repetition.checksum)
            review = review.trusted(plane, annealing, is_echo)
            share = _lengths.allowed_share(updates, tuple(problem.leaves), annealing)
            review = review._replace(trust=jnp.where(repeats, 1, jnp.minimum(review.trust, share)))
        return _Step(updates, has_finite_sum((multiples, plane.gram)), multiples, absolute, review, forecast)

    def by_the_schedule() -> _Step:
        share = _lengths.schedule(count, options.steps, observations).astype(dtype)
        dispersion, zero = _lengths.dispersion(problem, curvature.noise).astype(dtype), jnp.zeros_like(share)
        pairs = [_lengths.limited(block, problem.leaves[block.leaf], dispersion, -share) for block in blocks]
        updates = preconditioner.assembled(problem, curvature, [part for part, _ in pairs])
        review = state.review._replace(promised=zero, unjudged_slope=zero)
        is_sound, multiples = has_finite_sum([excess for _, excess in pairs]), jnp.stack([-share, zero])
        return _Step(updates, is_sound, multiples, state.damping, review, Forecast(zero, zero, easing, zero))

    if preconditioner.is_exact or not problem.has_products:
        step = by_the_model() if preconditioner.is_exact else by_the_schedule()
    else:
        step = jax.lax.cond(is_modelled, by_the_model, by_the_schedule)

    # On the same objective, a step begins at the value where the last one ended.
    drift = jnp.abs(value - state.review.value) - 1e-3 * jnp.abs(value) - step.forecast.rounding
    is_known = (state.review.promised > 0) | ((state.step_size == 0) & (count > 0))
    repetition = repetition.doubted(repeats & is_known & (drift > 0.1 * state.review.promised))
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
    share = jnp.where(is_sound, step.review.trust if preconditioner.is_exact else jnp.ones((), dtype), 0)
    return Proposal(step.updates, new, step.forecast, is_modelled & is_sound, share)


def _modelled(
    plane: Plane,
    running: Array | None,
    state: NaturalGradientState,
    easing: Easing,
    repeats: Array,
) -> tuple[Array, Array, Review, Forecast]:
    """The two directions' multiples, the damping, and what there will be to judge."""
    review, scale = state.review, state.review.rescaled(plane)
    damping = review.judged_late(
        state.damping, plane, easing, repeats & (review.promised > scale * plane.rounding)
    )
    plane = plane if running is None else plane._replace(fisher=plane.fisher + running)
    damping = jnp.where(damping == 0, first_damping(plane), damping)
    coefficients = plane.minimiser(damping, scale)
    slopes = jnp.stack([plane.own_slopes, plane.risk_slopes]) @ coefficients
    promised = -plane.slopes @ coefficients / 2
    # Below that, the model's best step would only chase the rounding errors of the weights.
    coasts = promised < scale * plane.rounding
    coefficients = jnp.where(coasts, plane.coasting(damping, scale), coefficients)
    review = review._replace(
        promised=promised, unjudged_slope=jnp.zeros_like(promised), slopes=slopes, objective_scale=scale
    )
    forecast = Forecast(slopes[0], plane.curvature_along(coefficients), easing, scale * plane.rounding)
    return divide(coefficients, plane.lengths), damping, review, forecast

"""What kind of data a step sees, and all that follows from that."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxconcepts._core import Array, Batch
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.optim._curvature import PAUSE_GROWTH, pause_after
from jaxconcepts.optim._natural import _lengths
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._natural._marquardt import Easing
from jaxconcepts.optim._natural._preconditioner import Damping, Preconditioner
from jaxconcepts.optim._natural._repetition import Repetition, checksum_of
from jaxconcepts.optim._natural._state import NaturalGradientState


class Options(NamedTuple):
    """The arguments of `natural_gradient` that may be traced."""

    steps: Any
    refresh_every: Any


class Regime(NamedTuple):
    """A step's settings: those for a stream or for a repeated batch, with an exact structure or another."""

    repetition: Repetition
    """With this step's batch."""
    repeats: Array
    is_modelled: Array
    """Whether the quadratic model makes the step, and not the schedule."""
    observations: Array
    easing: Easing
    damping: Damping
    pause: Array
    """Until the next estimate of the curvature, if this step makes one."""
    curvature_decay: Array
    momentum: Array

    @classmethod
    def of(
        cls,
        preconditioner: Preconditioner,
        problem: Problem,
        batch: Batch,
        state: NaturalGradientState,
        options: Options,
    ) -> "Regime":
        count, dtype = state.count, state.damping.dtype
        observations, numbers = _lengths.count_observed(problem)
        repetition, repeats = state.repetition.after(
            checksum_of(batch, problem.axis_name), jnp.minimum(count, preconditioner.longest_wait)
        )
        momentum: Any
        if preconditioner.is_exact:
            is_modelled, repeats = jnp.array(True), repeats | (count == 0)
            longest_pause, momentum = 1, CONSTANTS.momentum
        else:
            is_modelled = repeats = repeats & problem.has_products
            longest_pause, momentum = options.refresh_every, _lengths.momentum(options.steps, observations)

        easing = Easing.of(observations, repeats, preconditioner.pace)
        scarcity = jnp.where(repeats, 0, 1 / (numbers * (count + CONSTANTS.warm_up))).astype(dtype)
        is_noisy = ~repeats | problem.directions.are_random
        forgets = repeats | (is_modelled & (state.review.promised == 0))  # Also what led to a failed step.
        return cls(
            repetition,
            repeats,
            is_modelled,
            observations,
            easing,
            Damping(jnp.where(is_modelled, state.damping, 0), scarcity),
            pause_after(count, longest_pause, jnp.where(repeats, PAUSE_GROWTH, CONSTANTS.pause_growth)),
            jnp.where(is_noisy, CONSTANTS.curvature_decay ** jnp.maximum(easing.pace, 0.1), 0),
            jnp.where(forgets, 0, momentum).astype(dtype),
        )

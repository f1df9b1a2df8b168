"""What the natural gradient carries from step to step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, Batch, PyTree, as_float_tree, compiled, with_auto_axes
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.optim import _curvature, _preconditioners
from jaxconcepts.optim._curvature import Curvature, Setup
from jaxconcepts.optim._preconditioners import Restraint


class History(NamedTuple):
    """What a step leaves for the next."""

    gradients: Array
    """A decaying sum. Both vectors are flat, which leaves the compiler one operation for all leaves."""
    update: Array
    value: Array
    """The objective after the model's whole step, on the batch that made it."""
    promised: Array
    """The decrease that the model expected of it."""
    unjudged_slope: Array
    """`gᵀδ`, if the objective's rounding hid how well the step did, else 0."""
    review: Array
    """Decaying sums of `gᵀδ` and `δᵀFδ`, each on the batch after the one that made `δ`."""
    trust: Array
    """The share of the model's step to take. It falls below 1 only once batch noise dominates."""
    unrest: Array
    """For how many more steps the batches count as noisy."""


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
        history = History(flat, flat, zero, zero, zero, jnp.stack([zero, zero]), zero + 1, count)
        damping = zero if damping is None else jnp.astype(damping, zero.dtype)
        return NaturalGradientState(count, damping, zero, zero, count, curvature, history)

    return with_auto_axes(zeros, params, key, damping)


def rounding_of(value: Array, like_params: PyTree) -> Array:
    """How much the objective can change by rounding alone."""
    types = [
        leaf.dtype
        for leaf in jax.tree.leaves((value, like_params))
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    return 4 * max(float(jnp.finfo(dtype).eps) for dtype in types) * jnp.abs(value)

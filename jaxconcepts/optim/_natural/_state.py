"""What the natural gradient carries from step to step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, zeros_for
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._leaves import vector_for
from jaxconcepts.optim._natural._marquardt import Review
from jaxconcepts.optim._natural._migration import from_first_release
from jaxconcepts.optim._natural._repetition import Repetition
from jaxconcepts.optim._setup import Setup


class NaturalGradientState(NamedTuple):
    """The state of `natural_gradient`. The first five fields are scalars to watch."""

    count: Array  # type: ignore[assignment]  # The name that optax looks for.
    damping: Array
    step_size: Array
    """The last update's multiple of its direction: near 1 for a Newton step, the schedule's share of the full
    length on a stream, and 0 if it was rejected."""
    momentum: Array
    """Its multiple of the update before, in a step by the quadratic model."""
    rejected: Array
    """How many steps were not taken."""
    faults: Array
    """How many steps in a row had a finite objective, but no finite gradient or curvature."""
    gradients: PyTree
    """A decaying sum, like the parameters that are trained."""
    update: PyTree
    """The last one, in the same form."""
    curvature: Curvature
    review: Review
    repetition: Repetition

    def _migrate(self, stored: dict[str, Any]) -> dict[str, Any]:
        return from_first_release(self, stored) if "history" in stored else stored


def initial_state(
    setup: Setup, params: PyTree, curvature: Curvature, damping: Array | float | None
) -> NaturalGradientState:
    leaves = setup.select(params)
    dtype = jnp.result_type(jnp.float32, *leaves)

    def zeros(*shape: int, dtype: Any = dtype) -> Array:
        return zeros_for(jax.ShapeDtypeStruct(shape, dtype), leaves)

    return NaturalGradientState(
        count=zeros(dtype=jnp.int32),
        damping=zeros() if damping is None else zeros() + jnp.astype(damping, dtype),
        step_size=zeros(),
        momentum=zeros(),
        rejected=zeros(dtype=jnp.int32),
        faults=zeros(dtype=jnp.int32),
        gradients=vector_for(setup.trained, params),
        update=vector_for(setup.trained, params),
        curvature=curvature,
        review=Review(zeros(), zeros(), zeros(), zeros(2), zeros(), zeros(2), zeros() + 1, zeros()),
        repetition=Repetition(zeros(dtype=jnp.uint32), zeros(dtype=jnp.int32), zeros(dtype=jnp.int32)),
    )

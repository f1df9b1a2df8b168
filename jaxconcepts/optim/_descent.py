"""Gradient descent with momentum and weight decay."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    ArrayLike,
    PyTree,
    as_arrays,
    as_float_tree,
    cast_like,
    check_flag,
    check_like,
    compiled,
    in_range,
    is_number,
    where_masked,
)
from jaxconcepts.optim._schedules import as_schedule


class GradientDescentState(NamedTuple):
    """The steps taken, and the velocity in at least float32 (`None` without momentum)."""

    count: Array  # type: ignore[assignment]
    velocity: PyTree


def gradient_descent(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.0,
    nesterov: bool = False,
    weight_decay: ArrayLike = 0.0,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent: `d = −α(g + λθ)`, `v ← βv + d`, `θ ← θ + v`.

    Unlike in `optax.sgd`, the rate sits inside the velocity, so a cut in the rate does not cut the speed
    already gathered.

    Args:
        learning_rate: α, a scalar or a schedule.
        momentum: β, in [0, 1].
        nesterov: Whether to step to `θ + βv + d` instead, with the new `v`.
        weight_decay: λ. It equals `penalties.l2` at strength λ/2, and needs `params` in `update`.
        mask: The leaves that decay, as in optax.

    Examples:
        >>> optimizer = jc.optim.gradient_descent(0.5, momentum=0.5)
        >>> gradient, state = jnp.ones(1), optimizer.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     update, state = optimizer.update(gradient, state)
        ...     print(update)
        [-0.5]
        [-0.75]
    """
    check_flag("nesterov", nesterov)
    schedule = as_schedule("learning_rate", learning_rate)
    beta, decay = in_range("momentum", momentum, 0, 1), in_range("weight_decay", weight_decay)

    def init(params: PyTree) -> GradientDescentState:
        velocity = jax.tree.map(jnp.zeros_like, as_float_tree("params", as_arrays(params)))
        still = is_number(beta, 0)
        return GradientDescentState(jnp.zeros((), jnp.int32), None if still else velocity)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, GradientDescentState]:
        rate = schedule(state.count)
        if is_number(decay, 0):
            params = None
        elif params is None:
            if isinstance(decay, float):
                raise ValueError("params must be passed to update for weight decay, got None")
            rate = jnp.where(decay == 0, rate, jnp.nan)  # An injected decay is known only at run time.
        return _descend(updates, state, params, rate, beta, decay, nesterov, mask)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled("mask")
def _descend(
    grads: PyTree,
    state: GradientDescentState,
    params: PyTree,
    rate: Array,
    beta: float | Array,
    decay: float | Array,
    nesterov: bool,
    mask: Any,
) -> tuple[PyTree, GradientDescentState]:
    slope = as_float_tree("grads", grads)
    if params is not None:
        check_like("grads", grads, "params", params)
        slope = optax.tree.add_scale(slope, decay, where_masked(mask, as_float_tree("params", params)))
    step = direction = optax.tree.scale(-rate, slope)
    velocity = state.velocity
    if velocity is not None:
        check_like("grads", grads, "the velocity", velocity)
        velocity = jax.tree.map(lambda v, d: cast_like(beta * v + d, v), velocity, direction)
        step = optax.tree.add_scale(direction, beta, velocity) if nesterov else velocity
    return jax.tree.map(cast_like, step, grads), GradientDescentState(
        optax.safe_increment(state.count), velocity
    )

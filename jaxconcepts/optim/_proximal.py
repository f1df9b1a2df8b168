"""Proximal gradient methods, for a smooth loss plus a penalty with kinks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    PyTree,
    as_arrays,
    as_float_tree,
    cast_like,
    check_flag,
    check_like,
    compiled,
)
from jaxconcepts.optim._schedules import as_schedule

Prox = Callable[[PyTree, Array], PyTree]


class ProximalState(NamedTuple):
    """The steps taken, the last result of the proximal map, and the `t` behind FISTA's momentum."""

    count: Array  # type: ignore[assignment]
    point: PyTree
    t: Array


def proximal_gradient(
    learning_rate: optax.ScalarOrSchedule, prox: Prox, *, accelerate: bool = False
) -> optax.GradientTransformationExtraArgs:
    """ISTA, `θ ← prox(θ − αg, α)`, whose zeros are exact after `optax.apply_updates`.

    Give it the gradient of the smooth loss alone, since `prox` stands for the penalty. Put it last in a
    chain. Under `optax.inject_hyperparams`, pass `static_args="prox"`.

    Args:
        learning_rate: α, a scalar or a schedule. It converges for α ≤ 1/L, L being the largest curvature.
        prox: `prox(params, step)`, such as `partial(penalties.prox_l1, strength=0.1)`.
        accelerate: Use FISTA, restarted whenever the momentum points uphill. The parameters are then the
            extrapolated point, and the sparse one is `proximal_params(state)`.

    Examples:
        >>> prox = lambda w, step: jc.penalties.prox_l1(w, step, strength=1)
        >>> optimizer = jc.optim.proximal_gradient(1.0, prox)
        >>> params = jnp.array([3.0, 0.3])
        >>> update, _ = optimizer.update(jnp.zeros(2), optimizer.init(params), params)
        >>> print(params + update)
        [2. 0.]
    """
    check_flag("accelerate", accelerate)
    if not callable(prox):
        raise ValueError(
            f"prox must be a function prox(params, step), got {type(prox).__name__}; "
            'under `optax.inject_hyperparams`, pass static_args="prox"'
        )
    schedule = as_schedule("learning_rate", learning_rate)

    def init(params: PyTree) -> ProximalState:
        params = as_arrays(params)
        # A copy, so that a step may donate both its parameters and its state.
        point = jax.tree.map(
            lambda x, like: jnp.copy(cast_like(x, like)), as_float_tree("params", params), params
        )
        return ProximalState(jnp.zeros((), jnp.int32), point, jnp.ones((), jnp.float32))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ProximalState]:
        if params is None:
            raise ValueError("params must be passed to update for the proximal map, got None")
        rate = schedule(state.count)
        # Not compiled with the rest: `prox` may close over values that change between calls.
        point = prox(_forward(updates, params, rate), rate)
        return _advance(point, state, params, accelerate)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled()
def _forward(grads: PyTree, params: PyTree, rate: Array) -> PyTree:
    check_like("grads", grads, "params", params)
    return optax.tree.add_scale(as_float_tree("params", params), -rate, as_float_tree("grads", grads))


@compiled()
def _advance(
    point: PyTree, state: ProximalState, params: PyTree, accelerate: bool
) -> tuple[PyTree, ProximalState]:
    check_like("prox's result", point, "params", params)
    step, t = optax.tree.sub(point, params), state.t
    if accelerate:
        motion = optax.tree.sub(point, state.point)
        agreement = optax.tree.sum(jax.tree.map(jnp.multiply, step, motion))
        t = jnp.where(agreement < 0, 1, t)
        t, previous = (1 + jnp.sqrt(1 + 4 * t**2)) / 2, t
        step = optax.tree.add_scale(step, (previous - 1) / t, motion)
    point = jax.tree.map(cast_like, point, state.point)
    return jax.tree.map(cast_like, step, params), ProximalState(optax.safe_increment(state.count), point, t)


def proximal_params(state: optax.OptState) -> PyTree:
    """The sparse parameters in a state of `proximal_gradient`, also inside a chain or another wrapper.

    Examples:
        >>> prox = lambda w, step: jc.penalties.prox_l1(w, step, strength=1)
        >>> optimizer = jc.optim.proximal_gradient(1.0, prox, accelerate=True)
        >>> params = jnp.array([3.0, 0.3])
        >>> _, state = optimizer.update(jnp.zeros(2), optimizer.init(params), params)
        >>> print(jc.optim.proximal_params(state))
        [2. 0.]
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, ProximalState))
    found = [node for node in nodes if isinstance(node, ProximalState)]
    if len(found) != 1:
        raise ValueError(f"state must hold one state of `proximal_gradient`, got {len(found)}")
    return found[0].point

"""The compiled loop: steps until the end, the target, or a loss that is not finite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, AxisName, PyTree, compiled, count_examples, freeze
from jaxconcepts.train._step import State, Stepper

_NEVER = 2**30


class Run(NamedTuple):
    """A call of `fit` in progress. `first` is the step at which it began."""

    current: State
    previous: State
    first: Array
    losses: Array
    converged: Array
    diverged: Array

    @property
    def steps(self) -> Array:
        return self.current.position.step - self.first

    @property
    def running(self) -> Array:
        return ~(self.converged | self.diverged)


@compiled("objective", "optimizer", "batch_size", "model_fn", "axis_name")
def advance(
    run: Run,
    stop: int,
    data: PyTree,
    target_loss: Array | float | None,
    objective: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    batch_size: int | None,
    model_fn: Callable[..., Array] | None,
    axis_name: AxisName,
) -> Run:
    """Carry on until `run.steps` is `stop`. Where a run pauses has no effect on where it goes."""
    stepper = Stepper(objective, optimizer, data, batch_size, model_fn, axis_name)
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(freeze(data))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return _advance(stepper, run, stop, target_loss)

    # Without `jax.set_mesh`, JAX cannot say where the gradient of parameters that are on no mesh belongs.
    def onto_mesh(leaf: Array) -> Array:
        return jax.sharding.reshard(leaf, jax.typeof(leaf).sharding.spec)

    with jax.sharding.use_abstract_mesh(mesh):
        return _advance(stepper, jax.tree.map(onto_mesh, run), stop, target_loss)


def _advance(stepper: Stepper, run: Run, stop: int, target_loss: Array | float | None) -> Run:
    data, batch_size = stepper.data, stepper.batch_size

    def step(run: Run) -> Run:
        loss, following = stepper.step(run.current)
        converged = run.converged
        if batch_size is None and target_loss is not None:
            converged = _reaches(loss, target_loss)
        diverged = ~converged & ~(jnp.isfinite(loss) & _stays_finite(run.current.params, following.params))
        current, previous = _select(
            converged | diverged, (run.current, run.previous), (following, run.current)
        )
        losses = (
            run.losses.at[run.steps].set(loss.astype(run.losses.dtype)) if run.losses.size else run.losses
        )
        return Run(current, previous, run.first, losses, converged, diverged)

    def steps_until(run: Run, end: Array | int) -> Run:
        return jax.lax.while_loop(lambda run: run.running & (run.steps < end), step, run)

    if target_loss is None:
        run = steps_until(run, stop)
    else:
        # A pass over all the data once an epoch adds a fixed share to a step's cost, at any size.
        period = _NEVER if batch_size is None else -(-count_examples("data", data) // batch_size)

        def on_target(state: State) -> Array:
            return _reaches(stepper.loss(state.params, data, state), target_loss)

        def stretch(carry: tuple[Run, Array]) -> tuple[Run, Array]:
            run, check = carry
            run = steps_until(run, jnp.minimum(check, stop))
            due = run.running & ((run.steps == check) | (run.steps == len(run.losses)))
            converged = jax.lax.cond(due, on_target, lambda _: run.converged, run.current)
            return run._replace(converged=converged), check + period

        check = run.steps + -run.current.position.step % period
        run, _ = jax.lax.while_loop(lambda c: c[0].running & (c[1] - period < stop), stretch, (run, check))

    def last_sound(run: Run) -> State:
        """The parameters that met a bad loss stay if only their batch was at fault."""
        loss = stepper.loss(run.current.params, stepper.batch(run.previous), run.previous)
        return _select(jnp.isfinite(loss), run.current, run.previous)

    return run._replace(current=jax.lax.cond(run.diverged, last_sound, lambda run: run.current, run))


def _reaches(loss: Array, target: Array | float) -> Array:
    return jnp.isfinite(loss) & (loss <= target)


def _stays_finite(old: PyTree, new: PyTree) -> Array:
    """Whether no entry has left the finite numbers. A constant `-inf`, such as a mask, never was in them."""
    sound = jax.tree.map(lambda a, b: jnp.all(jnp.isfinite(b) | (a == b)), old, new)
    return jax.tree.reduce(jnp.logical_and, sound, jnp.array(True))


def _select(condition: Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)

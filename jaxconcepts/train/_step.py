"""One step of training, and everything that it reads and writes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, cast_like, check_like, has_finite_sum, is_floating
from jaxconcepts.train._result import Position
from jaxconcepts.train._shuffle import stream_key
from jaxconcepts.train._task import Task, integers_as_floats

# A run's status. From `REACHED` on, a step was begun and given up.
RUNNING, CONVERGED, REACHED, BAD_LOSS, BAD_GRADIENT, BAD_UPDATE = range(6)


class Point(NamedTuple):
    """Where a run is, but for the optimizer's state."""

    params: PyTree
    model_state: PyTree
    position: Position


class Run(NamedTuple):
    """A call of `fit` in progress.

    Each step writes its point over `previous`, and the two change places. So after a step that was given up
    `previous` is where it began, and after a `BAD_LOSS` `current` is the point before that.
    """

    current: Point
    previous: Point
    opt_state: optax.OptState
    status: Array


class Stepper:
    """A task as functions of a `Point` and a batch."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def evaluate(self, point: Point, batch: PyTree) -> tuple[Array, tuple[PyTree, PyTree]]:
        """The loss, and beside it the model's next state and the metrics."""
        return self.task.evaluate(point.params, batch, point.model_state, self._key(point))

    def is_sound(self, point: Point, batch: PyTree) -> Array:
        """Whether the loss and its gradient are finite."""
        loss, pull_back, _ = self._linearized(point, batch)
        return jnp.isfinite(loss) & has_finite_sum(pull_back())

    def step(
        self, run: Run, batch: PyTree, position: Position, target_loss: Array | float | None = None
    ) -> tuple[Run, tuple[Array, PyTree]]:
        """The run after a step that leads to `position`, and the step's loss and metrics."""
        point, spare = run.current, run.previous
        loss, pull_back, (model_state, metrics) = self._linearized(point, batch)
        status = _with_fault_unless(jnp.isfinite(loss), BAD_LOSS, run.status)
        if target_loss is not None:
            status = _with_fault_unless(~(loss <= target_loss), REACHED, status)
        moved = _keep_types("model_state", model_state, point.model_state), position
        rest = optax.tree.where(status == RUNNING, moved, spare[1:])

        # After a finite loss the previous parameters are not needed. With branches rather than `where`, XLA
        # writes the gradient and then the new parameters over them, and updates the state in place.
        grads = jax.lax.cond(status == RUNNING, lambda _: pull_back(), lambda same: same, spare.params)
        if not _handles_bad_gradients(run.opt_state):
            status = _with_fault_unless(has_finite_sum(grads), BAD_GRADIENT, status)

        def update(grads: PyTree, opt_state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            arguments = point.params, batch, point.model_state, self._key(point)
            updates, new = self.task.update(loss, integers_as_floats(grads), opt_state, *arguments)
            new = _keep_types("the optimizer's state", new, opt_state)
            return _of_floats(optax.apply_updates, point.params, updates), new

        params, opt_state = jax.lax.cond(status == RUNNING, update, lambda *same: same, grads, run.opt_state)
        status = _with_fault_unless(_stays_finite(point.params, params), BAD_UPDATE, status)
        return Run(Point(params, *rest), point, opt_state, status), (loss, metrics)

    def _linearized(self, point: Point, batch: PyTree) -> tuple[Array, Callable[[], PyTree], Any]:
        loss, pull_back, aux = jax.vjp(
            lambda params: self.evaluate(point._replace(params=params), batch), point.params, has_aux=True
        )

        def gradient() -> PyTree:
            (grads,), axis_name = pull_back(jnp.ones_like(loss)), self.task.axis_name
            zeros = jax.tree.map(jnp.zeros_like, point.params)
            # They differ between devices without `check_vma`.
            return _of_floats(
                lambda _, g: g if axis_name is None else jax.lax.pmean(g, axis_name), zeros, grads
            )

        return loss, gradient, aux

    def _key(self, point: Point) -> Array | None:
        (step, _, _, key_data), axis_name = point.position, self.task.axis_name
        if key_data is None:
            return None
        key = stream_key(key_data, 1, step)
        return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def _of_floats(function: Callable[[Array, Array], Array], tree: PyTree, other: PyTree) -> PyTree:
    """The function of each pair of leaves, but the integers of `tree` as they are."""
    return jax.tree.map(lambda leaf, own: function(leaf, own) if is_floating(leaf) else leaf, tree, other)


def _with_fault_unless(fine: Array, fault: int, status: Array) -> Array:
    """The status after a check. An earlier fault stands."""
    return jnp.where((status == RUNNING) & ~fine, fault, status)


def _stays_finite(old: PyTree, new: PyTree) -> Array:
    """Whether no entry has left the finite numbers. A constant `-inf`, such as a mask, never was in them."""

    def by_entry() -> Array:
        sound = jax.tree.map(lambda a, b: jnp.all(jnp.isfinite(b) | (a == b)), old, new)
        return jax.tree.reduce(jnp.logical_and, sound, jnp.array(True))

    quick = has_finite_sum(new)
    return jax.lax.cond(quick, lambda: quick, by_entry)


def _handles_bad_gradients(opt_state: optax.OptState) -> bool:
    """Whether the user has asked optax to skip them, as training in float16 does."""

    def asks(node: Any) -> bool:
        if isinstance(node, optax.MultiStepsState) and node.skip_state:
            return True
        return isinstance(node, optax.ApplyIfFiniteState | optax.ZeroNansState)

    return any(map(asks, jax.tree.leaves(opt_state, is_leaf=asks)))


def _keep_types(name: str, new: PyTree, old: PyTree) -> PyTree:
    """`new` in the types of `old`, as a compiled loop needs."""
    check_like(f"{name} after a step", new, f"{name} before it", old)

    def convert(leaf: Any, before: Array) -> Array:
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            if not jnp.issubdtype(before.dtype, jnp.floating):
                raise ValueError(f"{name} must start with floats where a step makes them, got {before.dtype}")
            return cast_like(jnp.asarray(leaf), before)
        return jnp.asarray(leaf, before.dtype)

    return jax.tree.map(convert, new, old)

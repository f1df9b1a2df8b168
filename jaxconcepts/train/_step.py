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

Record = tuple[Array, PyTree]
"""A step's loss and metrics."""


class Point(NamedTuple):
    """Where a run is, but for the optimizer's state."""

    params: PyTree
    model_state: PyTree
    position: Position


class Run(NamedTuple):
    """A call of `fit` in progress.

    `current` becomes `previous` as soon as its loss lets the step go on. So a step that its loss stopped
    began at `current`, and one that failed later at `previous`.
    """

    current: Point
    previous: Point
    opt_state: optax.OptState
    status: Array

    def steps_taken(self) -> int:
        """Over all calls, and without one that was given up."""
        return int((self.previous if self.status > BAD_LOSS else self.current).position.step)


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
    ) -> tuple[Run, Record]:
        """The run after a step that leads to `position`. The parameters are copied once, to be `previous`."""
        status, pull_back, moved, record = self._begin(run, batch, position, target_loss)
        previous = optax.tree.where(status == RUNNING, run.current, run.previous)
        rest = optax.tree.where(status == RUNNING, moved, run.current[1:])
        # The update reads the copy, so XLA may write over the original.
        params, opt_state, status = self._finish(
            previous, batch, record[0], pull_back(), run.opt_state, status, otherwise=run.current.params
        )
        return Run(Point(params, *rest), previous, opt_state, status), record

    def step_over_previous(self, run: Run, batch: PyTree, position: Position) -> tuple[Run, Record]:
        """A step with no copy and no memory of its own for the gradient: the two points change places.

        They do so even if the loss stops the step, or the run had ended. The caller has to undo that.
        """
        status, pull_back, moved, record = self._begin(run, batch, position, None)
        rest = optax.tree.where(status == RUNNING, moved, run.previous[1:])
        # With branches rather than `where`, XLA writes the gradient and then the new parameters over the old.
        grads = jax.lax.cond(status == RUNNING, pull_back, lambda: run.previous.params)
        params, opt_state, status = self._finish(
            run.current, batch, record[0], grads, run.opt_state, status, otherwise=grads
        )
        return Run(Point(params, *rest), run.current, opt_state, status), record

    def _begin(
        self, run: Run, batch: PyTree, position: Position, target_loss: Array | float | None
    ) -> tuple[Array, Callable[[], PyTree], tuple[PyTree, Position], Record]:
        """The status after the loss, its gradient, the next point but for `params`, and the record."""
        loss, pull_back, (model_state, metrics) = self._linearized(run.current, batch)
        status = _with_fault_unless(jnp.isfinite(loss), BAD_LOSS, run.status)
        if target_loss is not None:
            status = _with_fault_unless(~(loss <= target_loss), REACHED, status)
        model_state = _keep_types("model_state", model_state, run.current.model_state)
        return status, pull_back, (model_state, position), (loss, metrics)

    def _finish(
        self,
        point: Point,
        batch: PyTree,
        loss: Array,
        grads: PyTree,
        opt_state: optax.OptState,
        status: Array,
        otherwise: PyTree,
    ) -> tuple[PyTree, optax.OptState, Array]:
        """The next parameters, state and status. After a fault the parameters are `otherwise`."""
        if not _handles_bad_gradients(opt_state):
            status = _with_fault_unless(has_finite_sum(grads), BAD_GRADIENT, status)

        def update() -> tuple[PyTree, optax.OptState, Array]:
            arguments = point.params, batch, point.model_state, self._key(point)
            updates, new = self.task.update(loss, integers_as_floats(grads), opt_state, *arguments)
            new = _keep_types("the optimizer's state", new, opt_state)
            params = _of_floats(optax.apply_updates, point.params, updates)
            # Within the branch, a leaf is checked while it is still in the cache.
            return params, new, _with_fault_unless(_stays_finite(point.params, params), BAD_UPDATE, status)

        return jax.lax.cond(status == RUNNING, update, lambda: (otherwise, opt_state, status))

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

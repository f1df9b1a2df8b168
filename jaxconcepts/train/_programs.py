"""What `fit` compiles: many steps, one step, and the cause of a failure."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, explicit_mesh, with_auto_axes
from jaxconcepts.train._batches import Dataset
from jaxconcepts.train._step import BAD_GRADIENT, BAD_LOSS, CONVERGED, RUNNING, Point, Run, Stepper
from jaxconcepts.train._streams import StackedBatches
from jaxconcepts.train._task import Task

R = TypeVar("R")

_NEVER = 2**30
_MAX_STRETCH = 1024
"""Enough steps to hide the cost of a call from Python, however small the model."""
_MAX_METRIC_ENTRIES = 2**20


def _on_the_mesh(function: Callable[..., R]) -> Callable[..., R]:
    """Without `jax.set_mesh`, JAX cannot say where the gradient of parameters that are on no mesh belongs."""

    def onto_mesh(leaf: Array) -> Array:
        return jax.sharding.reshard(leaf, jax.typeof(leaf).sharding.spec)

    @functools.wraps(function)
    def wrapper(**arguments: Any) -> R:
        mesh = explicit_mesh(arguments)
        if mesh is None or not jax.sharding.get_abstract_mesh().empty:
            return function(**arguments)
        with jax.sharding.use_abstract_mesh(mesh):
            runs = {name: value for name, value in arguments.items() if isinstance(value, Run | Point)}
            return function(**arguments | jax.tree.map(onto_mesh, runs))

    return wrapper


@_on_the_mesh
def stretch(
    run: Run,
    count: Array,
    last: Array,
    task: Task,
    dataset: Dataset | StackedBatches,
    target_loss: Array | float | None,
    capacity: int | None,
    shardings: Run | None,
) -> tuple[Run, PyTree, Array]:
    """Up to `count` steps, their losses and metrics, and a status that outlives the donated run.

    Where a run pauses has no effect on where it goes. `last` is the step at which the whole run ends. The
    records have `capacity` rows, which limits the steps too. By default that does not depend on `count`, so
    that one program serves runs of any length.
    """
    stepper, first = Stepper(task), run.current.position.step
    whole = isinstance(dataset, Dataset) and dataset.batch_size is None
    loss, (_, metrics) = jax.eval_shape(
        lambda at: stepper.evaluate(at, dataset.batch(at.position)), run.current
    )
    if capacity is None:
        entries = 1 + sum(leaf.size for leaf in jax.tree.leaves(metrics))
        capacity = min(_MAX_STRETCH, -(-_MAX_METRIC_ENTRIES // entries))
    records = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), (loss, metrics))
    stop = first + jnp.minimum(count, capacity)

    def step(carry: tuple[Run, PyTree]) -> tuple[Run, PyTree]:
        run, records = carry
        position = run.current.position
        run, record = stepper.step(
            run, dataset.batch(position), dataset.after(position), target_loss if whole else None
        )
        record = with_auto_axes(lambda same: same, record)  # Replicated, as the records are.
        return run, jax.tree.map(lambda rows, row: rows.at[position.step - first].set(row), records, record)

    def steps_until(end: Array, run: Run, records: PyTree) -> tuple[Run, PyTree]:
        def going(carry: tuple[Run, PyTree]) -> Array:
            return (carry[0].status == RUNNING) & (carry[0].current.position.step < end)

        return jax.lax.while_loop(going, step, (run, records))

    if target_loss is None:
        run, records = steps_until(stop, run, records)
        return _constrained(run, shardings), records, run.status

    # A pass over all the data once an epoch adds a fixed share to a step's cost, at any size.
    assert isinstance(dataset, Dataset)
    period = _NEVER if whole else dataset.steps_per_epoch()

    def check_target(run: Run) -> Array:
        loss = stepper.evaluate(run.current, dataset.data)[0]
        return jnp.where(jnp.isfinite(loss) & (loss <= target_loss), CONVERGED, run.status)

    def epoch(carry: tuple[Run, PyTree, Array]) -> tuple[Run, PyTree, Array]:
        *rest, check = carry
        run, records = steps_until(jnp.minimum(check, stop), *rest)  # type: ignore[arg-type]
        now = run.current.position.step
        due = (run.status == RUNNING) & (((now == check) & (not whole)) | (now == last))
        status = jax.lax.cond(due, check_target, lambda run: run.status, run)
        return run._replace(status=status), records, check + period

    run, records, _ = jax.lax.while_loop(
        lambda carry: (carry[0].status == RUNNING) & (carry[2] - period < stop),
        epoch,
        (run, records, first + -first % period),
    )
    return _constrained(run, shardings), records, run.status


@_on_the_mesh
def one_step(
    current: Point,
    spent: tuple[Point, optax.OptState],
    status: Array,
    batch: PyTree,
    task: Task,
    dataset: Dataset | None,
    shardings: Run | None,
) -> tuple[Point, optax.OptState, Array, PyTree]:
    """One step, which may reuse the memory of `spent`: the previous point and the optimizer's state."""
    if dataset is None:
        position = current.position._replace(step=current.position.step + 1)
    else:
        batch, position = dataset.batch(current.position), dataset.after(current.position)
    run, record = Stepper(task).step_over_previous(Run(current, *spent, status), batch, position)
    run = _constrained(run, shardings)
    return run.current, run.opt_state, run.status, record


@_on_the_mesh
def conclude(
    run: Run, start: Point, batches: Dataset | tuple[PyTree, PyTree], task: Task
) -> tuple[Point, Array]:
    """The last point whose loss was finite, and whether a batch was at fault.

    `batches` is the data set, or a stream's last two batches.
    """
    stepper, older = Stepper(task), run.previous
    failed = optax.tree.where(run.status > BAD_LOSS, older, run.current)
    if isinstance(batches, Dataset):
        batches = batches.batch(older.position), batches.batch(failed.position)
    before, fatal = batches

    def are_parameters_lost() -> Array:
        return ~jnp.isfinite(stepper.evaluate(older._replace(params=failed.params), before)[0])

    def is_batch_bad() -> Array:
        return ~stepper.is_sound(start._replace(position=failed.position), fatal)

    def only_if(condition: Array, question: Callable[[], Array]) -> Array:
        return jax.lax.cond(condition, question, lambda: condition)

    lost = only_if(run.status == BAD_LOSS, are_parameters_lost)
    bad_batch = only_if((run.status == BAD_LOSS) | (run.status == BAD_GRADIENT), is_batch_bad)
    return optax.tree.where(lost, older, failed), bad_batch


def _constrained(run: Run, shardings: Run | None) -> Run:
    """On Auto axes, keep the compiler from laying out the results otherwise than the arguments."""
    return run if shardings is None else jax.lax.with_sharding_constraint(run, shardings)

"""The Python side of a run: calling its programs, keeping its history, and making a result of it."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxconcepts._core import Array, PyTree, align, is_transformed, pinned
from jaxconcepts.train._batches import Dataset
from jaxconcepts.train._placement import mesh_of, replace_by_copies, replicated
from jaxconcepts.train._programs import conclude, one_step, stretch
from jaxconcepts.train._result import FitResult
from jaxconcepts.train._step import BAD_LOSS, CONVERGED, REACHED, RUNNING, Point, Run
from jaxconcepts.train._streams import (
    MAX_BLOCK_ROWS,
    StackedBatches,
    block_rows,
    blocks,
    checked,
    copied,
)
from jaxconcepts.train._task import Task

_STEPS_AHEAD = 8
"""Steps are read once more than this many are under way, so that Python and the device seldom wait.

The number is fixed because all processes of a run must start the same steps.
"""
_LEFT_RUNNING = 2
"""The newest steps are not waited for, and keep the device busy while the others are read."""


class Loop:
    """A run from `start`. Without an `opt_state` the optimizer starts afresh.

    Attributes:
        visible: Whether Python can read the run, which it cannot under `jit` and `vmap`.
        done: The steps taken or, if they are not visible, asked for.
        ended: Whether it is known that there will be no more.
        records: The losses and metrics of those steps, in pieces.
    """

    def __init__(
        self, task: Task, start: Point, opt_state: optax.OptState | None, steps: int | None, data: PyTree
    ) -> None:
        self.task, self.start, self.steps = task, start, steps
        self.done, self.ended = 0, False
        self.records: list[PyTree] = []
        self.visible = not is_transformed()
        self.mesh = mesh_of((start, data)) if self.visible else None
        # Outside `jit`, `init` lays out its state as the parameters are; within, it would be replicated.
        opt_state = strongly_typed(task.init(start.params)) if opt_state is None else opt_state
        self.run = Run(start, start, opt_state, np.zeros((), np.int32))  # type: ignore[arg-type]
        del opt_state
        self.copy_run()
        on_auto_axes = self.mesh is not None and self.mesh.are_all_axes_auto
        self.shardings = jax.tree.map(lambda leaf: leaf.sharding, self.run) if on_auto_axes else None

    def advance(self, count: int) -> None:
        """Take up to `count` more steps."""
        raise NotImplementedError

    def last_batches(self) -> Dataset | tuple[PyTree, PyTree]:
        raise NotImplementedError

    def unrecorded_steps(self) -> int:
        return self.run.steps_taken() - int(self.start.position.step) - self.done

    def copy_run(self) -> None:
        """Go on with copies, so that the arrays which others may hold stay valid."""
        if self.visible:
            leaves, structure = jax.tree.flatten(self.run)
            del self.run
            replace_by_copies(leaves, self.mesh)
            self.run = jax.tree.unflatten(structure, leaves)

    def result(self) -> FitResult:
        """The result so far. It shares the run's arrays, until `copy_run`."""
        run, visible = self.run, self.visible
        read: Any = np.asarray if visible else jnp.asarray
        status = read(run.status)
        if visible and status < BAD_LOSS:
            point, bad_batch = run.current, read(False)
        else:
            inquire = pinned(conclude, task=self.task, batches=self.last_batches())
            point, bad_batch = inquire(run=run, start=self.start)
        steps = read(point.position.step) - read(self.start.position.step)
        losses, metrics = self._history(steps)
        history = {"losses": losses, "metrics": metrics}
        report = {"steps": steps, "converged": (status == CONVERGED) | (status == REACHED)}
        report |= {"diverged": status >= BAD_LOSS, "bad_batch": bad_batch}
        # An empty history stays with NumPy: as a template, Orbax then restores it at its stored length.
        report |= history if self.steps != 0 else {}
        if visible:
            report = jax.tree.map(lambda leaf: replicated(np.asarray(leaf), self.mesh), report)
        return FitResult(**history | report, **point._asdict(), opt_state=run.opt_state)

    def _history(self, steps: Any) -> tuple[Any, PyTree]:
        """The losses and the metrics at the length asked for, with NaN from `steps` on."""
        xp: Any = np if self.visible else jnp
        length = steps if self.steps is None else self.steps
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(self.start.params))
        self.records = [
            jax.tree.map(lambda *rows: xp.concatenate(rows), *self.records or [(xp.zeros(0), None)])
        ]

        def padded(rows: Any) -> Any:
            rows = rows[:length].astype(dtype)
            rows = xp.concatenate([rows, xp.zeros((length - len(rows), *rows.shape[1:]), dtype)])
            return xp.where(align(xp.arange(length), rows.ndim) < steps, rows, np.nan)

        return jax.tree.map(padded, self.records[0])


class ArrayLoop(Loop):
    """Many steps a call, on batches that the program cuts from arrays."""

    def __init__(
        self,
        task: Task,
        start: Point,
        opt_state: optax.OptState | None,
        steps: int,
        dataset: Dataset,
        target_loss: Array | float | None,
    ) -> None:
        super().__init__(task, start, opt_state, steps, dataset)
        self.dataset = dataset
        fixed: Any = {
            "task": task,
            "dataset": dataset,
            "target_loss": target_loss,
            "shardings": self.shardings,
        }
        capacity = None if self.visible else max(steps, 1)
        self.stretch = pinned(stretch, donate=["run"], capacity=capacity, **fixed)
        self.last = start.position.step + np.int32(steps)
        if steps == 0 and target_loss is not None:
            self.advance(0)
        elif steps == 0:  # A template needs the metrics' shapes, and no program.
            rehearsal = functools.partial(stretch, count=0, last=0, capacity=1, **fixed)
            shapes = jax.eval_shape(lambda run: rehearsal(run=run)[1], self.run)
            self.records.append(jax.tree.map(lambda rows: np.zeros((0, *rows.shape[1:])), shapes))

    def advance(self, count: int) -> None:
        self.run, records, status = self.stretch(
            run=self.run, count=np.array(count, np.int32), last=self.last
        )
        count = min(count, len(records[0]))
        if self.visible:
            records, status = jax.device_get((records, status))
            if status != RUNNING:
                self.ended, count = True, self.unrecorded_steps()
        self.records.append(jax.tree.map(lambda rows: rows[:count], records))
        self.done += count

    def last_batches(self) -> Dataset:
        return self.dataset


class StepLoop(Loop):
    """One step a call, on batches from an iterator or cut from arrays.

    For a large model this beats a compiled loop, which copies the parameters to make them `previous`.
    """

    def __init__(
        self,
        task: Task,
        start: Point,
        opt_state: optax.OptState | None,
        steps: int | None,
        source: Iterator[Any] | Dataset,
    ) -> None:
        self.dataset = source if isinstance(source, Dataset) else None
        batches = itertools.repeat(None) if isinstance(source, Dataset) else map(checked, source)
        first = [] if steps == 0 else [copied(batch) for batch in itertools.islice(batches, 1)]
        super().__init__(task, start, opt_state, steps, (first, self.dataset))
        self.batches, self.recent = itertools.chain(first, batches), first * 2
        fixed: Any = {"task": task, "dataset": self.dataset, "shardings": self.shardings}
        self.step = pinned(one_step, donate=["spent"], steady=["current", "status"], **fixed)

    def advance(self, count: int) -> None:
        rows: list[PyTree] = []
        unread: collections.deque[tuple[Array, PyTree, PyTree]] = collections.deque()
        goal = self.done + count

        def read_all_but(kept: int) -> bool:
            """Whether those steps were taken. One wait serves them all, since waking takes a core's time."""
            outcomes = [unread[index][0] for index in range(len(unread) - kept)]
            jax.block_until_ready(outcomes[-1:])
            return all(self._read(*unread.popleft(), rows) for _ in outcomes)

        for batch in map(copied, itertools.islice(self.batches, count)):
            current, previous, opt_state, status = self.run
            point, opt_state, status, record = self.step(
                current=current, spent=(previous, opt_state), status=status, batch=batch
            )
            self.run = Run(point, current, opt_state, status)
            unread.append((status, record, batch))
            if len(unread) > _STEPS_AHEAD and not read_all_but(_LEFT_RUNNING):
                break
        else:
            read_all_but(0)
        # A step that its loss stopped, and each one after a failure, only swapped the two points.
        if (len(unread) + (int(self.run.status) == BAD_LOSS)) % 2:
            self.run = self.run._replace(current=self.run.previous, previous=self.run.current)
        if rows:
            self.records.append(jax.tree.map(lambda *column: np.array(list(map(np.asarray, column))), *rows))
        self.ended = self.done < goal

    def last_batches(self) -> Dataset | tuple[PyTree, PyTree]:
        return self.dataset or (self.recent[0], self.recent[1])

    def _read(self, status: Array, record: PyTree, batch: PyTree, rows: list[PyTree]) -> bool:
        """Note a step's outcome, and say whether it was taken."""
        self.recent = [self.recent[1], batch]
        if taken := np.asarray(status).item() == RUNNING:
            rows.append(record)
            self.done += 1
        return taken


class BlockLoop(StepLoop):
    """Many steps a call if the batches are small and on no mesh: a call outlasts a small model's step."""

    def __init__(
        self,
        task: Task,
        start: Point,
        opt_state: optax.OptState | None,
        steps: int | None,
        source: Iterator[Any],
    ) -> None:
        super().__init__(task, start, opt_state, steps, source)
        leaves = jax.tree.leaves(self.recent[:1])
        self.stacks = self.mesh is None and block_rows((leaf.shape, leaf.dtype) for leaf in leaves) > 1
        fixed: Any = {"task": task, "last": None, "target_loss": None, "shardings": None}
        self.stretch = pinned(stretch, donate=["run"], capacity=MAX_BLOCK_ROWS, **fixed)
        self.recent_rows: collections.deque[tuple[PyTree, int]] = collections.deque(maxlen=2)

    def advance(self, count: int) -> None:
        if not self.stacks:
            return super().advance(count)
        goal, first, unread = self.done + count, int(self.start.position.step) + self.done, None
        # A block is started before the last is read. After a failure it takes no step.
        for data, size in blocks(itertools.islice(self.batches, count)):
            block, first = StackedBatches(data, np.array(first, np.int32)), first + size
            self.run, *outcome = self.stretch(run=self.run, count=np.array(size, np.int32), dataset=block)
            if unread and not self._read_block(*unread):
                break
            unread = outcome, data, size
        else:
            if unread:
                self._read_block(*unread)
        self.ended = self.done < goal

    def last_batches(self) -> Dataset | tuple[PyTree, PyTree]:
        rows = [jax.tree.map(operator.itemgetter((row, ...)), data) for data, row in self.recent_rows]
        *_, before, last = self.recent + rows
        return before, last

    def _read_block(self, outcome: PyTree, data: PyTree, size: int) -> bool:
        """Note a block's outcome, and say whether all its steps were taken."""
        records, status = jax.tree.map(np.asarray, outcome)
        taken = size if status == RUNNING else self.unrecorded_steps()
        self.recent_rows.extend((data, row) for row in range(min(taken + 1, size))[-2:])
        self.records.append(jax.tree.map(lambda rows: rows[:taken], records))
        self.done += taken
        return taken == size


def strongly_typed(tree: PyTree) -> PyTree:
    """Arrays of fixed types: those of Python numbers would make the loop trace its step a second time."""

    def convert(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return jnp.asarray(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else leaf

    return jax.tree.map(convert, tree)

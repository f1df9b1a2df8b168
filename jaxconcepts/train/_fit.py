"""`fit`: its arguments, and its pauses for the progress bar and the callback."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

from jaxconcepts._core import (
    REFUSED_TYPES,
    Array,
    ArrayLike,
    AxisName,
    PyTree,
    as_arrays,
    as_float_tree,
    check_count,
    check_flag,
    check_like,
    in_range,
    is_floating,
    is_transformed,
    progress_bar,
)
from jaxconcepts.train._batches import BatchSize, Dataset
from jaxconcepts.train._loop import ArrayLoop, BlockLoop, Loop, StepLoop, strongly_typed
from jaxconcepts.train._result import FitResult, Position
from jaxconcepts.train._shuffle import seed_of
from jaxconcepts.train._step import BAD_GRADIENT, BAD_LOSS, BAD_UPDATE, Point, Stepper
from jaxconcepts.train._streams import checked, is_stream
from jaxconcepts.train._task import Task, integers_as_floats

_SECONDS_BETWEEN_UPDATES = 0.1
_LONGEST_STRIDE = 4096
_LARGE_MODEL_BYTES = 2**22
"""From here on, copying the parameters takes longer than a call from Python."""


def fit(
    objective: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    *,
    steps: int | None,
    batch_size: BatchSize = None,
    key: Array | None = None,
    target_loss: ArrayLike | None = None,
    model_state: PyTree = None,
    model_fn: Callable[..., Array] | None = None,
    progress: bool = False,
    callback: Callable[[FitResult], Any] | None = None,
    callback_every: int = 100,
    resume: FitResult | None = None,
    axis_name: AxisName = None,
) -> FitResult:
    """Minimise an objective, on arrays or on a stream of batches. The caller's arrays stay valid.

    A loss, a gradient or an update that is not finite ends the run at the last parameters whose loss was
    finite, and a `RuntimeWarning` names the step and says whether its batch was at fault. On arrays and
    without a callback, `fit` also works under `jit` and `vmap`, where only the result tells. It has no
    derivative.

    Args:
        objective: `(params, batch) -> loss` or, given a `model_state`,
            `(params, batch, model_state, key) -> (loss, model_state)`. Either may return a pytree of metrics
            as a further, last result.
        params: Where to start. Integers become floats, unless the objective needs them as they are.
            Then they stay fixed.
        optimizer: Any optax optimizer. Its `update` gets the extras `value`, `grad`, `value_fn` and `batch`.
        data: A pytree with examples along axis 0, which may be sharded. Or an iterator or a loader, which
            gives each step its batch; the run ends if it does.
        steps: The most steps to take in this call. For a stream, `None` is no limit.
        batch_size: `None` for all the data at each step, else the size of the `batches` to cut. For several
            terms, a dictionary of sizes.
        key: Shuffles the batches and gives each step a key. Without it, a step's key is `None`.
        target_loss: Stop once the objective on all the data is at most this. With mini-batches that is
            checked once an epoch and after the last step.
        model_state: What the objective carries between steps, such as batch norm's statistics. For a key
            alone, pass `()`.
        model_fn: `(params, inputs, model_state, key) -> outputs`. It is bound to each step's state and key
            and handed to `update` as `model_fn`, for the Fisher optimizers.
        progress: Show a tqdm bar. Under `jit` and `vmap` there is none.
        callback: Gets the result so far, which it may keep or save. To end the run it raises
            `StopIteration`.
        callback_every: The callback comes whenever `position.step` reaches a multiple of this.
        resume: An earlier result to go on from, exactly as the unbroken run would. Its parameters, model
            state and seed take the place of `params`, `model_state` and `key`. A stream goes on from where
            it stands, so start it at batch number `resume.position.step`.
        axis_name: Under `shard_map`, the mesh axis over which `data` is split. The devices' losses and
            metrics are averaged, by their total weights if a batch is `(inputs, targets, weights)`.
            `batch_size` is then per device, and each device gets step keys of its own.

    Examples:
        >>> def objective(w, batch):
        ...     x, y = batch
        ...     return jnp.mean((x @ w - y) ** 2)
        >>> data = [[1, 4], [2, 5], [5, 1], [4, 2]], [19, 26, 19, 20]
        >>> descent = jc.optim.gradient_descent(0.005)
        >>> result = jc.train.fit(objective, [2, 5], descent, data, steps=1000, target_loss=1e-4)
        >>> print(result.converged, result.params.round(1))
        True [3. 4.]
    """
    if steps is not None or not is_stream(data):
        check_count("steps", steps, minimum=0)
    check_flag("progress", progress)
    check_count("callback_every", callback_every)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of the result so far, got {callback!r}")
    if callback is not None and is_transformed():
        raise ValueError("callback must be None under `jit` and `vmap`, where a run cannot pause")
    if resume is not None and not isinstance(resume, FitResult):
        raise ValueError(f"resume must be a result of `fit`, got {type(resume).__name__}")
    task = Task.of(objective, optimizer, model_fn, axis_name)
    loop: Loop
    if is_stream(data):
        _check_stream(batch_size, target_loss)
        batches = iter(data)
        needs_a_batch = resume is None and _is_mixed(as_arrays(params))
        if needs_a_batch and steps == 0:
            raise ValueError(
                "data must be arrays, such as one batch, when steps=0 and params hold integers beside "
                "floats, since only the objective can tell whether those are indices; got an iterator"
            )
        first = list(itertools.islice(batches, int(needs_a_batch)))
        start, opt_state = _start(params, model_state, key, resume, task, None, lambda _: map(checked, first))
        kind = StepLoop if _is_large(start.params) else BlockLoop
        loop = kind(task, start, opt_state, steps, itertools.chain(first, batches))
    else:
        assert steps is not None
        dataset = Dataset.of(data, batch_size)
        if batch_size is not None and (key if resume is None else resume.position.key_data) is None:
            raise ValueError("key must be a random key when a batch_size is given, got None")
        start, opt_state = _start(
            params, model_state, key, resume, task, batch_size, lambda position: [dataset.batch(position)]
        )
        target_loss = None if target_loss is None else in_range("target_loss", target_loss, -math.inf)
        if _is_large(start.params) and steps and target_loss is None and not is_transformed():
            loop = StepLoop(task, start, opt_state, int(steps), dataset)
        else:
            loop = ArrayLoop(task, start, opt_state, int(steps), dataset, target_loss)

    _drive(loop, progress, callback, int(callback_every))
    result = loop.result()
    if loop.visible and result.diverged:
        warnings.warn(_diagnosis(result, int(loop.run.status)), RuntimeWarning, stacklevel=2)
    return result


def _is_large(params: PyTree) -> bool:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(params)) > _LARGE_MODEL_BYTES


def _is_mixed(params: PyTree) -> bool:
    return len(set(map(is_floating, jax.tree.leaves(params)))) > 1


def _check_stream(batch_size: BatchSize, target_loss: ArrayLike | None) -> None:
    if is_transformed():
        raise ValueError("data must be arrays under `jit` and `vmap`, got an iterator")
    if batch_size is not None:
        raise ValueError(f"batch_size must be None for an iterator, which gives batches, got {batch_size!r}")
    if target_loss is not None:
        raise ValueError(
            "target_loss must be None for an iterator, whose data are never all at hand; "
            "end the run from a callback"
        )


def _start(
    params: PyTree,
    model_state: PyTree,
    key: Array | None,
    resume: FitResult | None,
    task: Task,
    batch_size: BatchSize,
    first_batches: Callable[[Position], Iterable[PyTree]],
) -> tuple[Point, optax.OptState | None]:
    """The first point and, on resuming, the optimizer's state."""
    params = as_arrays(params)
    jax.eval_shape(lambda: as_float_tree("params", params))
    zero = np.zeros((), np.int32)
    counts = jax.tree.map(lambda _: zero, batch_size) if isinstance(batch_size, dict) else zero
    if resume is None:
        position = Position(zero, counts, counts, None if key is None else seed_of(key))  # type: ignore[arg-type]
        given = Point(params, as_arrays(model_state), position)
        point = strongly_typed(given._replace(params=integers_as_floats(params)))
        if not _is_mixed(params):
            return point, None
        try:
            jax.eval_shape(lambda: [Stepper(task).evaluate(point, own) for own in first_batches(position)])
        except REFUSED_TYPES:  # They must be indices or counters.
            point = strongly_typed(given)
        return point, None
    point, opt_state = as_arrays(
        (Point(resume.params, resume.model_state, resume.position), resume.opt_state)
    )
    check_like("resume.params", point.params, "params", params)
    check_like("resume.position.epoch", point.position.epoch, "batch_size", counts)
    expected = jax.eval_shape(lambda params: task.init(params), params)
    check_like("resume.opt_state", opt_state, "this optimizer's state", expected)
    return strongly_typed((point, opt_state))


def _drive(loop: Loop, progress: bool, callback: Callable[[FitResult], Any] | None, every: int) -> None:
    """Run in stretches that end at each callback, and last about as long as the bar may stand still."""
    if not loop.visible:
        return loop.advance(loop.steps) if loop.steps else None
    steps, first = math.inf if loop.steps is None else loop.steps, int(loop.start.position.step)
    stride = 1 if progress else _LONGEST_STRIDE
    with progress_bar(progress, loop.steps, "step") as show:
        while loop.done < steps and not loop.ended:
            before, began = loop.done, time.perf_counter()
            until_callback = every - (first + before) % every if callback else stride
            loop.advance(int(min(stride, steps - before, until_callback)))
            if progress and loop.done > before:
                show(loop.done - before, loss=loop.records[-1][0].mean())
                if time.perf_counter() - began < _SECONDS_BETWEEN_UPDATES:
                    stride = min(2 * stride, _LONGEST_STRIDE)
            if callback and not loop.ended and (first + loop.done) % every == 0:
                try:  # What it returns cannot be the sign: Orbax's `save` returns `True`.
                    callback(loop.result())
                except StopIteration:
                    loop.ended = True
                loop.copy_run()


def _diagnosis(result: FitResult, status: int) -> str:
    what = {BAD_LOSS: "a loss", BAD_GRADIENT: "a gradient", BAD_UPDATE: "an update"}[status]
    step = int(result.position.step)
    if result.bad_batch:
        return (
            f"training stopped at step {step}, whose batch is bad: even at the starting parameters it gives "
            "a loss or a gradient that is not finite. Look for NaN, labels out of range, or inputs at which "
            "the model has no derivative; the parameters are those from before that step"
        )
    return (
        f"training diverged at step {step}, which met or led to {what} that is not finite; "
        "the parameters are those from before that step"
    )

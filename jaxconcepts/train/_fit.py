"""`fit`: starting, resuming, reporting on and finishing a run."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    PyTree,
    as_float_tree,
    cast_like,
    check_count,
    check_flag,
    check_like,
    compiled,
    in_range,
    is_concrete,
)
from jaxconcepts.train._batches import check_batch_size, on_device, seed_of
from jaxconcepts.train._loop import Run, advance
from jaxconcepts.train._step import Position, State

_SECONDS_BETWEEN_UPDATES = 0.1


class FitResult(NamedTuple):
    """What `fit` returns, and what it resumes from.

    Attributes:
        params: The parameters after `steps` steps.
        losses: Each step's loss on its batch, before its update. It has the length asked for, and is NaN
            from `steps` on.
        steps: The steps taken in this call.
        converged: Whether the loss on all the data reached `target_loss`.
        diverged: Whether a loss or an update that was not finite stopped the run.
        model_state: The model's state, or `None`.
        opt_state: The optimizer's state.
        position: The place in the streams of batches and keys.
    """

    params: PyTree
    losses: Array
    steps: Array
    converged: Array
    diverged: Array
    model_state: PyTree
    opt_state: optax.OptState
    position: Position

    def _template_for(self, stored: dict[str, Any]) -> "FitResult":
        """For `upgrade`: `losses` is as long as the stored run was."""
        shape = np.shape(self.losses)[:-1] + np.shape(stored.get("losses", ()))[-1:]
        return self._replace(losses=jax.ShapeDtypeStruct(shape, self.losses.dtype))  # type: ignore[arg-type]


def fit(
    objective: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    *,
    steps: int,
    batch_size: int | None = None,
    key: Array | None = None,
    target_loss: ArrayLike | None = None,
    model_state: PyTree = None,
    model_fn: Callable[..., Array] | None = None,
    progress: bool = False,
    resume: FitResult | None = None,
    axis_name: AxisName = None,
) -> FitResult:
    """Minimise an objective in one compiled loop. It works under `jit` and `vmap`, but not under `grad`.

    A loss or an update that is not finite ends the run at the last parameters whose loss was finite.
    Outside `jit` and `vmap` a `RuntimeWarning` then names the step.

    Args:
        objective: `(params, batch) -> loss` or, given a `model_state`,
            `(params, batch, model_state, key) -> (loss, model_state)`.
        params: Where to start.
        optimizer: Any optax optimizer. Its `update` gets the extras `value`, `grad`, `value_fn` and `batch`.
        data: A pytree with examples along axis 0, which may be sharded.
        steps: The most steps to take in this call.
        batch_size: `None` for all the data at each step, else the size of the `batches` to cut.
        key: Shuffles the batches and gives each step a key. Without it, a step's key is `None`.
        target_loss: Stop once the objective on all the data is at most this. With mini-batches that is
            checked once an epoch and after the last step.
        model_state: What the objective carries between steps, such as batch norm's statistics. For a key
            alone, pass `()`.
        model_fn: `(params, inputs, model_state, key) -> outputs`. It is bound to each step's state and key
            and handed to `update` as `model_fn`, for the Fisher optimizers.
        progress: Show a tqdm bar. Under `jit` and `vmap` there is none.
        resume: An earlier result to go on from, exactly as the unbroken run would. Its parameters, model
            state and seed take the place of `params`, `model_state` and `key`.
        axis_name: Under `shard_map`, the mesh axis over which `data` is split. The devices' losses are
            averaged, by their total weights if a batch is `(inputs, targets, weights)`. `batch_size` is
            then per device, and each device gets step keys of its own.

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
    check_count("steps", steps, minimum=0)
    check_flag("progress", progress)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be an optax GradientTransformation, got {optimizer!r}")
    if target_loss is not None:
        target_loss = in_range("target_loss", target_loss, -math.inf)
    run = _start(params, model_state, key, resume, optimizer, steps)
    data = on_device(data)
    if batch_size is not None:
        check_batch_size(data, batch_size)
        if run.current.position.key_data is None:
            raise ValueError("key must be a random key when a batch_size is given, got None")

    def run_until(run: Run, stop: int) -> Run:
        return advance(run, stop, data, target_loss, objective, optimizer, batch_size, model_fn, axis_name)

    result = _finish(_with_progress(run_until, run, int(steps)) if progress else run_until(run, int(steps)))
    if is_concrete(result.diverged) and result.diverged:
        warnings.warn(
            f"training diverged at step {int(result.position.step)}, which met or led to a value that is "
            "not finite; the parameters are those from before that step",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


@compiled("optimizer", "steps")
def _start(
    params: PyTree,
    model_state: PyTree,
    key: Array | None,
    resume: FitResult | None,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> Run:
    params = jax.tree.map(cast_like, as_float_tree("params", params), params)
    zero, no = jnp.zeros((), jnp.int32), jnp.array(False)
    position = Position(zero, zero, zero, None if key is None else seed_of(key))
    state = State(params, model_state, optimizer.init(_firm(params)), position)
    if resume is not None:
        if not isinstance(resume, FitResult):
            raise ValueError(f"resume must be a result of `fit`, got {type(resume).__name__}")
        check_like("resume.params", resume.params, "params", params)
        check_like("resume.opt_state", resume.opt_state, "this optimizer's state", state.opt_state)
        state = State(resume.params, resume.model_state, resume.opt_state, resume.position)
    state = _firm(state)
    precision = jnp.result_type(jnp.float32, *jax.tree.leaves(state.params))
    return Run(state, state, state.position.step, jnp.full(steps, jnp.nan, precision), no, no)


def _firm(tree: PyTree) -> PyTree:
    """Fix the types of Python numbers, which would make the loop trace its step a second time."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


@compiled()
def _finish(run: Run) -> FitResult:
    losses = jnp.where(jnp.arange(len(run.losses)) < run.steps, run.losses, jnp.nan)
    params, *rest = run.current
    return FitResult(params, losses, run.steps, run.converged, run.diverged, *rest)


def _with_progress(run_until: Callable[[Run, int], Run], run: Run, steps: int) -> Run:
    """Run one compiled program in stretches, each about as long as the bar may stand still."""
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'jaxconcepts[progress]'") from error

    run, stride = run_until(run, min(steps, 1)), 1
    if not is_concrete(run.steps):
        return run_until(run, steps)
    done = int(run.steps)
    with tqdm(total=steps, initial=done, unit="step") as bar:
        while done < steps and run.running:
            began = time.perf_counter()
            run = run_until(run, min(done + stride, steps))
            before, done = done, int(run.steps)
            stride *= 2 if time.perf_counter() - began < _SECONDS_BETWEEN_UPDATES else 1
            if done > before:
                bar.set_postfix(loss=f"{np.asarray(run.losses)[before:done].mean():.4g}", refresh=False)
                bar.update(done - before)
    return run

"""The user's objective and optimizer, as functions of arrays alone."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    REFUSED_TYPES,
    Array,
    AxisName,
    PyTree,
    as_float,
    as_float_tree,
    axis_size,
    freeze,
    is_floating,
    jaxprs,
    psum,
    thaw,
)


class Task(NamedTuple):
    """What a run minimises, and how. Since no function is an argument, a repeated call traces only these."""

    evaluate: Callable[..., tuple[Array, tuple[PyTree, PyTree]]]
    """`(params, batch, model_state, key) -> (loss, (model_state, metrics))`."""
    update: Callable[..., tuple[PyTree, optax.OptState]]
    """`(loss, grads, opt_state, params, batch, model_state, key) -> (updates, opt_state)`."""
    init: Callable[[PyTree], optax.OptState]
    axis_name: AxisName

    @classmethod
    def of(
        cls, objective: Callable[..., Any], optimizer: Any, model_fn: PyTree, axis_name: AxisName
    ) -> "Task":
        optimizer = _taking_extras(optimizer)
        evaluate = _traced_once(functools.partial(_checked_objective, objective, axis_name))

        def update(
            loss: Array,
            grads: PyTree,
            opt_state: optax.OptState,
            params: PyTree,
            batch: PyTree,
            model_state: PyTree,
            key: Array | None,
        ) -> tuple[PyTree, optax.OptState]:
            # optax's line searches refuse any extra that `value_fn` does not name.
            def value_fn(params: PyTree, batch: PyTree = batch, model_fn: Any = None) -> Array:
                return evaluate(params, batch, model_state, key)[0]

            def bound(function: Any) -> Any:
                if isinstance(function, dict):  # One for each term.
                    return {term: bound(own) for term, own in function.items()}
                # Not a closure: the optimizer must see these arrays to move them off Explicit axes.
                return jax.tree_util.Partial(_call_bound, freeze(function), model_state, key)

            extras = {"value": loss, "grad": grads, "value_fn": value_fn, "batch": batch}
            extras |= {} if model_fn is None else {"model_fn": bound(model_fn)}
            return optimizer.update(grads, opt_state, params, **extras)

        def init(params: PyTree) -> optax.OptState:
            if not all(map(is_floating, jax.tree.leaves(params))):
                # optax's moments take their leaf's type, but an optimizer that runs the model needs indices.
                with contextlib.suppress(*REFUSED_TYPES):
                    return optimizer.init(integers_as_floats(params))
            return optimizer.init(params)

        return cls(evaluate, update, init, axis_name)


def integers_as_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if is_floating(leaf) else leaf * 1.0, tree)


def _traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit`, so that the step and line searches share a trace, but it hides no closed-over array."""
    traces: dict[Any, jaxprs.Traced] = {}
    run = jax.jit(lambda traced, args: traced(*args))

    def call(*args: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(frozen := freeze(args))
        context = jax.default_matmul_precision.value, jax.sharding.get_abstract_mesh()
        if (key := (structure, *map(jax.typeof, leaves), context)) not in traces:
            traces[key] = jaxprs.trace(function, *args)
        return run(traces[key], frozen)

    return call


def _taking_extras(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """optax's `with_extra_args_support`, which would withhold the extras from `MultiSteps`."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be an optax GradientTransformation, got {optimizer!r}")
    if any(own.kind is own.VAR_KEYWORD for own in inspect.signature(optimizer.update).parameters.values()):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


def _checked_objective(
    objective: Callable[..., Any],
    axis_name: AxisName,
    params: PyTree,
    batch: PyTree,
    model_state: PyTree,
    key: Array | None,
) -> tuple[Array, tuple[PyTree, PyTree]]:
    if model_state is None:
        results = objective(params, batch)
        loss, *metrics = results if isinstance(results, tuple) else (results,)
        if len(metrics) > 1:
            raise ValueError(f"objective must return a loss or (loss, metrics), got {len(results)} parts")
    else:
        results = objective(params, batch, model_state, key)
        if not isinstance(results, tuple) or len(results) not in (2, 3):
            raise ValueError(
                "objective must return (loss, model_state) or (loss, model_state, metrics), "
                "since a model_state was given"
            )
        loss, model_state, *metrics = results
    if getattr(loss, "shape", None) != () and not isinstance(loss, int | float):
        got = f"shape {loss.shape}" if hasattr(loss, "shape") else type(loss).__name__
        raise ValueError(f"objective must return a scalar loss, got {got}")
    record = as_float("the objective's loss", loss), as_float_tree("metrics", (*metrics, None)[0])
    if axis_name is not None:
        record = _mean_over_devices(record, batch, axis_name)
    return record[0], (model_state, record[1])


def _mean_over_devices(record: tuple[Array, PyTree], batch: PyTree, axis_name: AxisName) -> PyTree:
    """The mean of the devices' losses and metrics, each counted by the weight of its batch."""

    def weights_of(batch: PyTree) -> PyTree:
        return batch[2] if isinstance(batch, tuple | list) and len(batch) == 3 else None

    terms = batch.values() if isinstance(batch, Mapping) else [batch]
    weights = jax.tree.leaves([weights_of(term) for term in terms])
    if len(weights) > 1 or (weights and len(terms) > 1):
        if jax.typeof(record[0]).manual_axis_type.varying:
            raise ValueError(
                "objective must pass axis_name to its risk when several terms or outputs have weights, "
                "since no one weight then stands for a device"
            )
        weights = []
    weight = jnp.sum(as_float("weights", weights[0] if weights else 1))
    total = psum(weight, axis_name)
    share = jnp.where(total == 0, 1 / axis_size(axis_name), weight / total)
    return psum(jax.tree.map(lambda leaf: share.astype(leaf.dtype) * leaf, record), axis_name)


def _call_bound(
    model_fn: Any, model_state: PyTree, key: Array | None, params: PyTree, inputs: PyTree
) -> Array:
    return thaw(model_fn)(params, inputs, model_state, key)

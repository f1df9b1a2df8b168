"""One step of training, and everything that it reads and writes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    AxisName,
    PyTree,
    as_float,
    cast_like,
    check_like,
    count_examples,
    freeze,
    psum,
    thaw,
)
from jaxconcepts.train._batches import cut_batch, stream_key


class Position(NamedTuple):
    """How far a run has come, over all the calls that made it.

    Attributes:
        step: The steps taken.
        epoch: The passes over the data completed.
        offset: The examples used of the present epoch.
        key_data: The seed of all shuffles and step keys, or `None` if the run has no key.
    """

    step: Array
    epoch: Array
    offset: Array
    key_data: Array | None


class State(NamedTuple):
    params: PyTree
    model_state: PyTree
    opt_state: optax.OptState
    position: Position


class Stepper:
    """An objective, an optimizer and data, as functions of a `State`."""

    def __init__(
        self,
        objective: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        data: PyTree,
        batch_size: int | None,
        model_fn: Callable[..., Array] | None,
        axis_name: AxisName,
    ) -> None:
        self.objective, self.model_fn = objective, model_fn
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.data, self.batch_size, self.axis_name = data, batch_size, axis_name
        # Under `jit`, the step, line searches and checks all share one trace of the objective.
        self._evaluate = jax.jit(self._checked_objective)

    def batch(self, state: State) -> PyTree:
        if self.batch_size is None:
            return self.data
        _, epoch, offset, key_data = state.position
        assert key_data is not None
        return cut_batch(key_data, self.data, epoch, offset, self.batch_size)

    def loss(self, params: PyTree, batch: PyTree, state: State) -> Array:
        """The objective at `params`, with the model state and the key of `state`."""
        return self._evaluate(params, batch, state.model_state, self._key(state))[0]

    def step(self, state: State) -> tuple[Array, State]:
        """The loss at `state`, and the state after it."""
        batch, key, model_fn = self.batch(state), self._key(state), self.model_fn

        # optax's line searches refuse any extra that `value_fn` does not name.
        def value_fn(params: PyTree, batch: PyTree = batch, model_fn: Any = None) -> Array:
            return self._evaluate(params, batch, state.model_state, key)[0]

        differentiated = jax.value_and_grad(self._evaluate, has_aux=True)
        (loss, model_state), grads = differentiated(state.params, batch, state.model_state, key)
        if self.axis_name is not None:
            grads = jax.lax.pmean(grads, self.axis_name)  # They differ between devices without `check_vma`.
        extras = {"value": loss, "grad": grads, "value_fn": value_fn, "batch": batch}
        if model_fn is not None:
            # Not a closure: the optimizer must see these arrays to move them off Explicit axes.
            extras["model_fn"] = jax.tree_util.Partial(_call_bound, freeze(model_fn), state.model_state, key)
        updates, opt_state = self.optimizer.update(grads, state.opt_state, state.params, **extras)
        return loss, State(
            optax.apply_updates(state.params, updates),
            _keep_types("model_state", model_state, state.model_state),
            _keep_types("the optimizer's state", opt_state, state.opt_state),
            self._next(state.position),
        )

    def _next(self, position: Position) -> Position:
        step, epoch, offset, key_data = position
        if self.batch_size is None:
            return Position(step + 1, epoch + 1, offset, key_data)
        epochs, offset = jnp.divmod(offset + self.batch_size, count_examples("data", self.data))
        return Position(step + 1, epoch + epochs, offset, key_data)

    def _key(self, state: State) -> Array | None:
        step, _, _, key_data = state.position
        if key_data is None:
            return None
        key = stream_key(key_data, 1, step)
        return key if self.axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))

    def _checked_objective(
        self, params: PyTree, batch: PyTree, model_state: PyTree, key: Array | None
    ) -> tuple[Array, PyTree]:
        if model_state is None:
            loss = self.objective(params, batch)
        else:
            pair = self.objective(params, batch, model_state, key)
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise ValueError("objective must return (loss, model_state), since a model_state was given")
            loss, model_state = pair
        if isinstance(loss, tuple) or jnp.shape(loss) != ():
            got = "a tuple, which needs a model_state" if isinstance(loss, tuple) else f"shape {loss.shape}"
            raise ValueError(f"objective must return a scalar loss, got {got}")
        return self._over_devices(as_float("the objective's loss", loss), batch), model_state

    def _over_devices(self, loss: Array, batch: PyTree) -> Array:
        """The mean of the devices' losses, each counted by the weight of its batch."""
        if self.axis_name is None:
            return loss
        weighted = isinstance(batch, tuple | list) and len(batch) == 3 and batch[2] is not None
        weight = jnp.sum(as_float("weights", batch[2] if weighted else 1)).astype(loss.dtype)
        total = psum(weight, self.axis_name)
        share = jnp.where(total == 0, 1 / psum(1, self.axis_name), weight / total)
        return psum(share * loss, self.axis_name)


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


def _call_bound(
    model_fn: Any, model_state: PyTree, key: Array | None, params: PyTree, inputs: PyTree
) -> Array:
    return thaw(model_fn)(params, inputs, model_state, key)

"""What a batch is: examples, the observations within them, and their weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core._checks import as_float
from jaxconcepts._core._sharding import psum
from jaxconcepts._core._types import Array, ArrayLike, AxisName, Batch, PyTree, Shape


def unpack(batch: Batch) -> tuple[PyTree, Any, Any]:
    """Inputs, targets and weights, which are `None` if absent."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        got = f"{len(batch)} parts" if isinstance(batch, tuple | list) else type(batch).__name__
        raise ValueError(f"batch must be a tuple (inputs, targets) or (inputs, targets, weights), got {got}")
    inputs, targets, weights = (*batch, None)[:3]
    return inputs, targets, weights


def count_examples(name: str, tree: PyTree) -> int:
    """The length of axis 0, which all leaves must share."""
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(
            f"{name} must hold arrays with the same number of examples along axis 0, got {shapes}"
        )
    return shapes[0][0]


def observation_shape(outputs_shape: Shape) -> Shape:
    """The axes that count observations: all but the last, or the only one."""
    return outputs_shape[:-1] if len(outputs_shape) > 1 else outputs_shape


def expand_weights(weights: ArrayLike | None, shape: Shape) -> Array:
    """Weights of the losses' `shape`, from a leading part of it. A negative weight becomes NaN."""
    weights = as_float("weights", jnp.ones((), jnp.float32) if weights is None else weights)
    if weights.shape != shape[: weights.ndim]:
        raise ValueError(
            f"weights must have the losses' shape {shape} or a leading part, got {weights.shape}"
        )
    return jnp.broadcast_to(align(jnp.where(weights < 0, jnp.nan, weights), len(shape)), shape)


def align(array: Array, ndim: int) -> Array:
    """Append axes of length 1, to broadcast along the leading axes of an array of rank `ndim`."""
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    return xp.expand_dims(array, tuple(range(array.ndim, ndim)))


def weighted(weights: Array, values: Array) -> Array:
    """Each observation's values times its weight. A zero weight removes even NaN."""
    weights = align(weights, values.ndim).astype(values.dtype)
    return weights * jnp.where(weights == 0, 0, values)


def live_examples(weights: Array) -> Array:
    """Which examples have any weight."""
    return jnp.any(weights != 0, axis=tuple(range(1, weights.ndim)))


def positions(size: int, axis_name: AxisName) -> Array:
    """The places of this device's examples in the whole batch."""
    return jnp.arange(size) + (0 if axis_name is None else size * jax.lax.axis_index(axis_name))


def stand_in(inputs: PyTree, live: Array, axis_name: AxisName = None) -> PyTree:
    """The first live example, with its axis 0. Zeros would not do: a model may take their logarithm."""
    # A masked sum, since indexing would gather a sharded batch.
    position, never = positions(len(live), axis_name), jnp.iinfo(jnp.int32).max
    earliest = jnp.min(jnp.where(live, position, never), initial=never)
    earliest = earliest if axis_name is None else jax.lax.pmin(earliest, axis_name)
    first = position == earliest

    def pick(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.number):
            return leaf
        picked = jnp.sum(jnp.where(align(first, leaf.ndim), leaf, 0), axis=0, keepdims=True, dtype=leaf.dtype)
        return jnp.where(earliest < never, psum(picked, axis_name), 1)

    return jax.lax.stop_gradient(jax.tree.map(pick, inputs))


def replace_padding(inputs: PyTree, live: Array, substitute: PyTree | None = None) -> PyTree:
    """Replace the inputs of examples that are not `live`, whose NaN would survive a zero cotangent.

    Boolean leaves and keys are kept: they cannot be NaN, and may be the mask of a batch norm.
    """

    def replace(leaf: Array, other: Array) -> Array:
        numeric = jnp.issubdtype(leaf.dtype, jnp.number)
        return jnp.where(align(live, leaf.ndim), leaf, other) if numeric else leaf

    return jax.tree.map(replace, inputs, stand_in(inputs, live) if substitute is None else substitute)

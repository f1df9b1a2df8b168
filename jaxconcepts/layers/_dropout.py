"""Dropping units or whole branches at random, keeping the mean."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    align,
    as_float,
    cast_like,
    check_flag,
    compiled,
    in_range,
)


@compiled("rate", "training", "axis_name")
def dropout(
    key: Array | None, x: ArrayLike, rate: ArrayLike, *, training: bool, axis_name: AxisName = None
) -> Array:
    """Zero each entry with probability `rate`, and multiply the survivors by `1/(1 − rate)`.

    Args:
        key: A random key. It may be `None` when not training.
        x: Activations of any shape.
        rate: The chance to drop, in [0, 1]. A rate of 1 gives zeros.
        training: If false, `x` comes back unchanged.
        axis_name: Under `shard_map`, the mesh axis whose devices share `key` but need masks of their own.

    Examples:
        >>> y = jc.layers.dropout(jax.random.key(0), jnp.ones(100), 0.5, training=True)
        >>> print(jnp.unique(y))
        [0. 2.]
    """
    return _drop(key, jnp.asarray(x), rate, jnp.asarray(x).ndim, training, axis_name)


@compiled("rate", "training", "axis_name")
def stochastic_depth(
    key: Array | None, branch: ArrayLike, rate: ArrayLike, *, training: bool, axis_name: AxisName = None
) -> Array:
    """Dropout of a residual branch's whole output, per example: use `x + stochastic_depth(key, f(x), …)`.

    `branch` has examples along axis 0. The other arguments are those of `dropout`.

    Examples:
        >>> y = jc.layers.stochastic_depth(jax.random.key(0), jnp.ones((100, 3)), 0.5, training=True)
        >>> print(jnp.unique(y, axis=0))
        [[0. 0. 0.]
         [2. 2. 2.]]
    """
    branch = jnp.asarray(branch)
    if branch.ndim == 0:
        raise ValueError("branch must have examples along axis 0, got shape ()")
    return _drop(key, branch, rate, 1, training, axis_name)


def _drop(
    key: Array | None, x: Array, rate: ArrayLike, axes: int, training: bool, axis_name: AxisName
) -> Array:
    """Toss one coin for each position along the first `axes` axes."""
    check_flag("training", training)
    values, chance = as_float("x", x), in_range("rate", rate, 0, 1)
    if not training:
        return cast_like(values, x)
    if key is None:
        raise ValueError("key must be a random key when training, got None")
    if axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))

    # On Explicit axes, every device would otherwise draw the whole batch's coins.
    sharding = jax.typeof(x).sharding
    layout = tuple(sharding.spec)[:axes]
    like_x = NamedSharding(sharding.mesh, PartitionSpec(*layout)) if any(layout) else None
    with jax.sharding.use_abstract_mesh(sharding.mesh if like_x else jax.sharding.get_abstract_mesh()):
        draws = jax.random.uniform(key, x.shape[:axes], jnp.float32, out_sharding=like_x)

    kept = jnp.where(align(draws < chance, x.ndim), 0, values)
    return cast_like(kept / jnp.where(chance == 1, 1, 1 - chance), x)

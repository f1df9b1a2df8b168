"""The little that sharded batches need beyond what JAX does by itself."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxconcepts._compile import freeze, thaw
from jaxconcepts._types import Array, AxisName, PyTree

R = TypeVar("R")


def psum(tree: PyTree, axis_name: AxisName) -> PyTree:
    """The sum over the devices of a `shard_map` axis, if there is one."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def varying_like(tree: PyTree, reference: PyTree) -> PyTree:
    """Under `shard_map`, mark `tree` as differing between devices wherever `reference` does.

    A loop's carry needs this, and so does a gradient that is not to be summed over devices.
    """

    def varying_axes(leaf: Any) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(reference)))

    def mark(leaf: Any) -> Any:
        missing = tuple(axes - varying_axes(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(mark, tree)


def with_auto_axes(function: Callable[..., R], *args: PyTree) -> R:
    """Call `function(*args)`, leaving shardings to the compiler even on a mesh with Explicit axes.

    There the results come back replicated. Sharded arrays must be among `args`, not closed over.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(freeze(args))]
    mesh = next((mesh for mesh in [*meshes, jax.sharding.get_abstract_mesh()] if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        replicated = NamedSharding(mesh, PartitionSpec())
        auto = jax.sharding.auto_axes(
            lambda args: function(*thaw(args)), axes=mesh.explicit_axes, out_sharding=replicated
        )
        try:
            return auto(freeze(args))
        except ValueError as error:
            if "aval mesh" not in str(error):
                raise
            raise ValueError(
                "model must not close over arrays on a mesh with Explicit axes; bind them with "
                "`jax.tree_util.Partial`, or use Auto axes"
            ) from error


def sum_over_chunks(function: Callable[[PyTree, Array], PyTree], data: PyTree, chunk_size: int) -> PyTree:
    """Sum `function(chunk, fresh)` over chunks of about `chunk_size` rows of `data`, copying none of it.

    The last chunk overlaps the one before, and `fresh` is false on its repeated rows. Each chunk takes
    equally from every device's share, since a chunk of consecutive rows would gather a sharded batch.
    """
    size = len(jax.tree.leaves(data)[0])
    shards = math.gcd(size, jax.device_count())
    share = size // shards
    steps = -(-share // max(chunk_size // shards, 1))
    if steps <= 1:
        return function(data, jnp.ones(size, bool))
    width = -(-share // steps)

    def of_step(step: Array) -> PyTree:
        start = jnp.minimum(step * width, share - width)

        def cut(leaf: Array) -> Array:
            rows = jax.lax.dynamic_slice_in_dim(leaf.reshape(shards, share, *leaf.shape[1:]), start, width, 1)
            return rows.reshape(shards * width, *leaf.shape[1:])

        return function(jax.tree.map(cut, data), jnp.tile(start + jnp.arange(width) >= step * width, shards))

    return sum_over_steps(of_step, steps)


def sum_over_steps(function: Callable[[Array], PyTree], steps: int) -> PyTree:
    """Sum `function(step)` over `range(steps)` in a loop that traces it once."""
    if steps == 1:
        return function(jnp.zeros((), int))
    function = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, function(jnp.zeros((), int)))  # The compiler drops this call.

    def add(total: PyTree, step: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(step)), None

    return jax.lax.scan(add, zeros, jnp.arange(steps))[0]

"""The little that sharded batches need beyond what JAX does by itself."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxconcepts._core._static import freeze, thaw
from jaxconcepts._core._types import AxisName, PyTree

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


def with_auto_axes(function: Callable[..., R], *args: PyTree, out_spec: PartitionSpec | None = None) -> R:
    """Call `function(*args)`, leaving shardings to the compiler even on a mesh with Explicit axes.

    There the results come back replicated, or by `out_spec`. Sharded arrays must be among `args`.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(freeze(args))]
    mesh = next((mesh for mesh in [*meshes, jax.sharding.get_abstract_mesh()] if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        layout = NamedSharding(mesh, out_spec or PartitionSpec())
        auto = jax.sharding.auto_axes(
            lambda args: function(*thaw(args)), axes=mesh.explicit_axes, out_sharding=layout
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


def count_devices(tree: PyTree) -> int | None:
    """How many devices the arrays may be spread over, or `None` if their types name no mesh."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    counts = (
        math.prod(m.shape[axis] for axis in m.auto_axes + m.explicit_axes) for m in meshes if not m.empty
    )
    return max(counts, default=None)

"""Whose arrays are whose. A run updates its own in place, so it copies what it gets and what it hands out."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxconcepts._core import PyTree


def mesh_of(tree: PyTree) -> Mesh | None:
    """The devices on which a computation with these arrays runs, if they are on a mesh."""
    shardings = (leaf.sharding for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = [own.mesh for own in shardings if isinstance(own, NamedSharding)] + [jax.sharding.get_mesh()]
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)


def replace_by_copies(leaves: list[Any], mesh: Mesh | None) -> None:
    """Replace each array by a copy, replicated on the mesh unless it lies there already.

    One is copied at a time, so that those which nobody else holds never take their room twice.
    """
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array) and (mesh is None or getattr(leaf.sharding, "mesh", None) == mesh):
            leaves[index] = jax.device_put(leaf, may_alias=False).block_until_ready()
        else:
            leaves[index] = replicated(leaf, mesh)


def replicated(array: Any, mesh: Mesh | None) -> jax.Array:
    """A copy of an array that every process holds, on all devices of the mesh."""
    if mesh is None:
        return jax.device_put(array.copy())
    sharding = NamedSharding(mesh, PartitionSpec())
    copies = [jax.device_put(array.copy(), device) for device in mesh.local_devices]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)

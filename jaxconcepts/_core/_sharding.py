"""The little that sharded arrays need beyond what JAX does by itself."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxconcepts._core._inputs import is_concrete
from jaxconcepts._core._static import freeze, is_array, thaw
from jaxconcepts._core._types import Array, AxisName, PyTree, Shape

R = TypeVar("R")


def psum(tree: PyTree, axis_name: AxisName) -> PyTree:
    """The sum over the devices of a `shard_map` axis, if there is one."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def axis_size(axis_name: AxisName) -> int:
    """How many devices a `shard_map` axis has, or 1 if there is none."""
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def explicit_mesh(tree: PyTree) -> AbstractMesh | None:
    """The first mesh with Explicit axes that an array of `tree` lies on."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if is_array(leaf))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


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


def with_auto_axes(function: Callable[..., R], *args: PyTree, like: PyTree = 0) -> R:
    """Call `function(*args)`, leaving shardings to the compiler even on a mesh with Explicit axes.

    There the results come back split as `like` says, which is a prefix of them with arrays or specs for
    leaves. By default they are replicated. Sharded arrays must be among `args`, not closed over.
    """
    mesh = explicit_mesh(args) or jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = jax.tree.map(lambda leaf: NamedSharding(mesh, _spec_of(leaf)), like)
        auto = jax.sharding.auto_axes(
            lambda args: function(*thaw(args)), axes=mesh.explicit_axes, out_sharding=shardings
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


def with_split_results(function: Callable[..., R], *args: PyTree, leaves: Sequence[Any]) -> R:
    """`with_auto_axes` for results that are made from these parameters, and split as they are."""
    explicit = [jax.typeof(leaf).sharding for leaf in leaves]
    if not any(any(sharding.spec) for sharding in explicit):
        return with_auto_axes(function, *args)
    shapes = jax.eval_shape(lambda: with_auto_axes(function, *args))
    like = jax.tree.map(lambda sharding: sharding.spec, _shardings_of_results(shapes, leaves))
    return with_auto_axes(function, *args, like=like)


def placed_like(results: R, leaves: Sequence[Any]) -> R:
    """The same for finished results on Auto axes, where the compiler has chosen a layout of its own."""
    if not all(map(is_concrete, [*leaves, *jax.tree.leaves(results)])):
        return results
    named = [leaf for leaf in leaves if isinstance(getattr(leaf, "sharding", None), NamedSharding)]
    if not any(any(leaf.sharding.spec) for leaf in named):
        return results
    return jax.device_put(results, _shardings_of_results(results, named))


def _shardings_of_results(results: PyTree, leaves: Sequence[Any]) -> PyTree:
    """The k-th array of a shape is split as the k-th leaf of that shape. Of the others, only factors are."""
    shapes = {jnp.shape(leaf) for leaf in leaves}
    alike = {
        shape: itertools.cycle([leaf for leaf in leaves if jnp.shape(leaf) == shape]) for shape in shapes
    }
    whole = sharding_for((), leaves)

    def of_result(result: Any) -> Any:
        if result.shape in alike:
            return sharding_for(result.shape, [next(alike[result.shape])]) or whole
        is_factor = result.ndim == 3 and result.shape[1] == result.shape[2]
        return sharding_for(result.shape, leaves) if is_factor else whole

    return jax.tree.map(of_result, results)


def count_devices(tree: PyTree) -> int | None:
    """How many devices the arrays may be spread over, or `None` if their types name no mesh."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    counts = (
        math.prod(m.shape[axis] for axis in m.auto_axes + m.explicit_axes) for m in meshes if not m.empty
    )
    return max(counts, default=None)


def sharding_for(shape: Shape, leaves: Sequence[Any]) -> NamedSharding | None:
    """For an array made from these parameters: as the one of its shape, else over the axes they use."""
    found = [
        (jnp.shape(leaf), sharding)
        for leaf in leaves
        if isinstance(sharding := _sharding_of(leaf), NamedSharding) and not sharding.mesh.empty
    ]
    if not found:
        return None
    if same := [sharding for own, sharding in found if own == shape]:
        return same[0]
    mesh = found[0][1].mesh
    used = jax.tree.leaves([tuple(sharding.spec) for _, sharding in found])
    left, spec = [name for name in mesh.axis_names if name in used], []
    for size in shape:
        names: list[Any] = []
        for name in list(left):
            if size % mesh.shape[name] == 0:
                size //= mesh.shape[name]
                names.append(left.pop(left.index(name)))
        spec.append(tuple(names) or None)
    return NamedSharding(mesh, PartitionSpec(*spec))


def zeros_for(shapes: PyTree, leaves: Sequence[Any]) -> PyTree:
    """Zeros of these shapes and types, split by `sharding_for`. No device ever holds the whole of one."""

    def zeros(like: Any) -> Array:
        sharding = sharding_for(like.shape, leaves)
        if sharding is None:  # From NumPy, which compiles nothing.
            is_traced = not all(map(is_concrete, leaves))
            return (
                jnp.zeros(like.shape, like.dtype)
                if is_traced
                else jax.device_put(np.zeros(like.shape, like.dtype))
            )
        if isinstance(sharding.mesh, Mesh):
            part = np.zeros(sharding.shard_shape(like.shape), like.dtype)
            return jax.make_array_from_callback(like.shape, sharding, lambda _: part)
        return jnp.zeros(like.shape, like.dtype, out_sharding=sharding if any(sharding.spec) else None)

    return jax.tree.map(zeros, shapes)


def over_devices(function: Callable[[Array], PyTree], stack: Array) -> PyTree:
    """`function(stack)`, for one that treats each entry of axis 0 by itself, with a share for each device."""
    mesh = jax.typeof(stack).sharding.mesh
    axes, count = mesh.auto_axes, len(stack)
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if devices == 1 or count == 1 or mesh.manual_axes:
        return function(stack)
    share = -(-count // devices)

    def of_device(part: Array) -> PyTree:
        def among_zeros(own: Array) -> Array:
            whole = varying_like(jnp.zeros((devices, *own.shape), own.dtype), own)
            return jax.lax.collapse(whole.at[jax.lax.axis_index(axes)].set(own), 0, 2)[:count]

        return jax.lax.psum(jax.tree.map(among_zeros, function(part)), axes)

    padded = jnp.concatenate([stack, *[stack[:1]] * (share * devices - count)])
    specs: dict[str, Any] = {"in_specs": PartitionSpec(axes), "out_specs": PartitionSpec()}
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(of_device, mesh=mesh, axis_names=set(axes), **specs)(padded)


def _sharding_of(leaf: Any) -> Any:
    """Only an array itself knows how it is split over Auto axes."""
    return leaf.sharding if isinstance(leaf, jax.Array) and is_concrete(leaf) else jax.typeof(leaf).sharding


def _spec_of(like: Any) -> PartitionSpec:
    return like if isinstance(like, PartitionSpec) else jax.typeof(like).sharding.spec

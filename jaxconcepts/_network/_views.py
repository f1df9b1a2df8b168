"""Following a weight through the operations that only rearrange it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from jaxconcepts._core import Shape

RESHAPES = {primitives.reshape_p, primitives.squeeze_p, primitives.broadcast_in_dim_p}
# Those of shard_map and Explicit meshes are not exported, so they go by name.
IDENTITIES = {primitives.copy_p.name, primitives.name_p.name, primitives.sharding_constraint_p.name}
IDENTITIES |= {"pvary", "reshard"}


class StridedRun(NamedTuple):
    """Evenly spaced entries of a leaf's flat storage. The stride is negative if they are reversed."""

    size: int
    stride: int


Axis: TypeAlias = tuple[StridedRun, ...]
"""The runs that an axis walks through, slowest first. An axis of length 1 has none."""


@dataclasses.dataclass(frozen=True)
class View:
    """A value that holds each entry of one leaf once, given the steps of the loops around it."""

    leaf: int
    axes: tuple[Axis, ...]
    loops: tuple[Axis | None, ...] = ()
    """For each enclosing `scan`, the axis that it walks, or `None` if every step sees the same weight."""

    @classmethod
    def of_leaf(cls, leaf: int, shape: Shape) -> "View":
        runs = [StridedRun(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
        return cls(leaf, tuple((run,) if run.size > 1 else () for run in runs))

    def inside_loop(self, *, stacked: bool) -> "View":
        if stacked:
            return View(self.leaf, self.axes[1:], (*self.loops, self.axes[0]))
        return View(self.leaf, self.axes, (*self.loops, None))


def follow(view: View, eqn: JaxprEqn) -> View | None:
    """The view that `eqn` makes of its only operand, or `None` if it does more than rearrange."""
    primitive, params = eqn.primitive, eqn.params
    result: Any = eqn.outvars[0].aval
    axes: tuple[Axis, ...] | None = None
    if primitive.name in IDENTITIES:
        axes = view.axes
    elif primitive is primitives.convert_element_type_p:
        axes = view.axes if jnp.issubdtype(result.dtype, jnp.floating) else None
    elif primitive is primitives.transpose_p:
        axes = tuple(view.axes[axis] for axis in params["permutation"])
    elif primitive is primitives.rev_p:
        axes = tuple(
            tuple(StridedRun(run.size, -run.stride) for run in runs) if axis in params["dimensions"] else runs
            for axis, runs in enumerate(view.axes)
        )
    elif primitive in RESHAPES:
        reordered = params.get("dimensions") if primitive is primitives.reshape_p else None
        order = reordered or range(len(view.axes))
        axes = regroup([run for axis in order for run in view.axes[axis]], result.shape)
    return None if axes is None else dataclasses.replace(view, axes=axes)


def regroup(runs: Sequence[StridedRun], shape: Shape) -> tuple[Axis, ...] | None:
    """Deal the runs out to axes of the given lengths, or `None` if they do not divide that way."""
    if math.prod(run.size for run in runs) != math.prod(shape):
        return None
    pending = _joined(runs)
    axes = []
    for length in shape:
        axis = []
        while length > 1:
            run = pending.pop(0)
            if run.size % length == 0 and run.size > length:
                pending.insert(0, StridedRun(run.size // length, run.stride))
                run = StridedRun(length, run.stride * pending[0].size)
            if length % run.size:
                return None
            axis.append(run)
            length //= run.size
        axes.append(tuple(axis))
    return tuple(axes)


def _joined(runs: Sequence[StridedRun]) -> list[StridedRun]:
    joined: list[StridedRun] = []
    for run in runs:
        if joined and joined[-1].stride == run.size * run.stride:
            run = StridedRun(joined.pop().size * run.size, run.stride)
        joined.append(run)
    return joined

"""The linear operations on a weight, each read as rows of inputs and rows of output cotangents."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from jaxconcepts._core import Array, Shape
from jaxconcepts._network._layout import BLOCK, INPUT, OUTPUT, Layout
from jaxconcepts._network._rewrites import by_group, is_ragged_dot
from jaxconcepts._network._views import Axis, StridedRun, View, regroup
from jaxconcepts._network._windows import Window, patches


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of a weight, whose gradient is the sum over rows of input ⊗ cotangent.

    The axes of the inputs and of the result are labelled with the weight's runs, or `None` for rows.
    """

    kind: str
    view: View
    roles: dict[StridedRun, str]
    input_axes: Sequence[Axis | None]
    result_axes: Sequence[Axis | None]
    read_inputs: Callable[..., Array] = lambda operand: operand
    """Takes the operands that are not the weight."""
    route: Callable[..., Array] | None = None
    """For experts: takes an array of rows and those operands, and gives each block its own rows."""

    @property
    def copies(self) -> int:
        """In how many blocks each row of the result appears."""
        return _count(self.result_axes[0] or ()) if self.route else 1

    def layout(self, shape: Shape) -> Layout:
        runs = _in_storage_order(self._all_roles())
        groups = [(role, list(group)) for role, group in itertools.groupby(runs, self._all_roles().get)]
        sizes = tuple(_count(group) for _, group in groups)
        return Layout(shape, sizes, "".join(str(role) for role, _ in groups))

    def inputs(self, operands: Sequence[Array]) -> Array:
        """The other operands as `(blocks, *rows, inputs)`. An embedding has one input, the row's index."""
        return self._arrange(self._at_each_step(self.read_inputs)(*operands), self.input_axes)

    def cotangents(self, cotangent: Array, operands: Sequence[Array]) -> Array:
        """The result's cotangent as `(blocks, *rows, outputs)`."""
        if self.route is not None:
            cotangent = self._at_each_step(self.route)(cotangent, *operands)
        return self._arrange(cotangent, self.result_axes)

    def _at_each_step(self, function: Callable[..., Array]) -> Callable[..., Array]:
        for _ in self.view.loops:
            function = jax.vmap(function)
        return function

    def _all_roles(self) -> dict[StridedRun, str]:
        return self.roles | {run: BLOCK for axis in self.view.loops for run in axis or ()}

    def _arrange(self, array: Array, axes: Sequence[Axis | None]) -> Array:
        # Rows keep their own axes: merging them could cut across a sharded one.
        labels: list[StridedRun | int] = []
        sizes = []
        for axis, runs in enumerate([*self.view.loops, *axes]):
            if runs is not None:
                labels += runs
                sizes += [run.size for run in runs]
            elif array.shape[axis] != 1:
                labels.append(axis)
                sizes.append(array.shape[axis])
        ordered = _in_storage_order(label for label in labels if isinstance(label, StridedRun))
        blocks = [run for run in ordered if self._all_roles()[run] == BLOCK]
        features = [run for run in ordered if run not in blocks]
        rows = [label for label in labels if not isinstance(label, StridedRun)]
        array = jnp.flip(array.reshape(sizes), [labels.index(run) for run in ordered if run.stride < 0])
        order: list[StridedRun | int] = [*blocks, *rows, *features]
        array = array.transpose(list(map(labels.index, order)))
        return array.reshape(_count(blocks), *(sizes[labels.index(row)] for row in rows), _count(features))


def recognise(eqn: JaxprEqn, position: int, view: View) -> Use | None:
    """The use that `eqn` makes of the weight that is its operand at `position`, if it is a known one."""
    if eqn.primitive is primitives.dot_general_p:
        use: Use | None = _dense(eqn, position, view)
    elif eqn.primitive is primitives.conv_general_dilated_p and position == 1:
        use = _convolution(eqn, view)
    elif eqn.primitive is primitives.gather_p and position == 0:
        use = _embedding(eqn, view)
    elif is_ragged_dot(eqn) and position == 1:
        use = _experts(eqn, view)
    else:
        return None
    result: Any = eqn.outvars[0].aval
    return use if result.size and jnp.issubdtype(result.dtype, jnp.floating) else None


def _dense(eqn: JaxprEqn, position: int, view: View) -> Use:
    contracted, batched = eqn.params["dimension_numbers"]
    paired = [*contracted[position], *batched[position]]
    partners = dict(zip([*contracted[1 - position], *batched[1 - position]], paired, strict=True))
    other: Any = eqn.invars[1 - position].aval
    free = [runs for axis, runs in enumerate(view.axes) if axis not in paired]
    blocks = [view.axes[axis] for axis in batched[position]]
    rows = [None] * (other.ndim - len(paired))
    return Use(
        "dense",
        view,
        _roles(blocks, [view.axes[axis] for axis in contracted[position]], free),
        [view.axes[partners[axis]] if axis in partners else None for axis in range(other.ndim)],
        [*blocks, *free, *rows] if position == 0 else [*blocks, *rows, *free],
    )


def _experts(eqn: JaxprEqn, view: View) -> Use:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (group,), ((_, (contracted,)), _) = numbers.rhs_group_dimensions, numbers.dot_dimension_numbers
    experts, inputs, outputs = (view.axes[axis] for axis in (group, contracted, 3 - group - contracted))
    return Use(
        "dense",
        view,
        _roles([experts], [inputs], [outputs]),
        [experts, None, inputs],
        [experts, None, outputs],
        by_group,
        lambda rows, _, sizes: by_group(rows, sizes),
    )


def _convolution(eqn: JaxprEqn, view: View) -> Use | None:
    params = eqn.params
    image_spec, kernel_spec, result_spec = params["dimension_numbers"]
    outputs, channels, *window = (view.axes[axis] for axis in kernel_spec)
    num_groups = params["feature_group_count"]
    grouped = regroup(outputs, (num_groups, _count(outputs) // num_groups))
    if grouped is None or params["batch_group_count"] != 1:
        return None
    groups, outputs = grouped
    result: Any = eqn.outvars[0].aval
    windows = Window.of_convolution(list(map(_count, window)), params)
    return Use(
        "convolution",
        view,
        _roles([groups], [channels, *window], [outputs]),
        [*[None] * (1 + len(window)), *window, groups + channels],
        [groups + outputs if axis == result_spec[1] else None for axis in range(result.ndim)],
        lambda image: patches(image.transpose(image_spec[0], *image_spec[2:], image_spec[1]), windows),
    )


def _embedding(eqn: JaxprEqn, view: View) -> Use | None:
    numbers, slice_sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    cut = [axis for axis, runs in enumerate(view.axes) if slice_sizes[axis] != _count(runs)]
    if len(cut) != 1 or slice_sizes[cut[0]] != 1 or numbers.operand_batching_dims:
        return None
    vocabulary = view.axes[cut[0]]
    if list(vocabulary) != _in_storage_order(run for run in vocabulary if run.stride > 0):
        return None
    features = [() if axis in cut else runs for axis, runs in enumerate(view.axes)]
    kept = [runs for axis, runs in enumerate(features) if axis not in numbers.collapsed_slice_dims]
    offsets = dict(zip(numbers.offset_dims, kept, strict=True))
    result: Any = eqn.outvars[0].aval
    size = _count(vocabulary)

    def row_indices(indices: Array) -> Array:
        """The same gather from a table of row numbers, which drops what the real one's gradient drops."""
        table = jnp.arange(size).reshape([size if axis in cut else 1 for axis in range(len(features))])
        mode = "clip" if eqn.params["mode"] is jax.lax.GatherScatterMode.CLIP else "fill"
        return jax.lax.gather(table, indices, numbers, (1,) * table.ndim, mode=mode, fill_value=size)

    return Use(
        "embedding",
        view,
        _roles([], [vocabulary], features),
        [() if axis in offsets else None for axis in range(result.ndim)],
        [offsets.get(axis) for axis in range(result.ndim)],
        row_indices,
    )


def _roles(blocks: Sequence[Axis], inputs: Sequence[Axis], outputs: Sequence[Axis]) -> dict[StridedRun, str]:
    by_role = {BLOCK: blocks, INPUT: inputs, OUTPUT: outputs}
    return {run: role for role, axes in by_role.items() for runs in axes for run in runs}


def _in_storage_order(runs: Iterable[StridedRun]) -> list[StridedRun]:
    return sorted(runs, key=lambda run: -abs(run.stride))


def _count(runs: Iterable[StridedRun]) -> int:
    return math.prod(run.size for run in runs)

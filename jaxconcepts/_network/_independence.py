"""Proofs, from shapes alone, that a model treats each example by itself.

The model is traced on two batch sizes, so an axis counts examples exactly if its length differs.
A proof holds if every operation carries that one axis through without acting along it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxconcepts._core import jaxprs, same_constant
from jaxconcepts._network._views import IDENTITIES, RESHAPES

# These cannot act along an axis and leave its length as it was.
_SHOWN_BY_SHAPES = {
    *(lax.broadcast_in_dim_p, lax.transpose_p, lax.squeeze_p, lax.slice_p, lax.dynamic_slice_p),
    *(lax.concatenate_p, lax.split_p, lax.dot_general_p, lax.top_k_p, lax.argmax_p, lax.argmin_p),
    *(lax.reduce_sum_p, lax.reduce_prod_p, lax.reduce_max_p, lax.reduce_min_p),
    *(lax.reduce_and_p, lax.reduce_or_p),
}
_STACKING = {"stack", "unstack", "tile"}  # By name, since not every release has them.
_ALONG_AN_AXIS = {
    **dict.fromkeys((lax.cumsum_p, lax.cumprod_p, lax.cummax_p, lax.cummin_p, lax.cumlogsumexp_p), "axis"),
    lax.sort_p: "dimension",
    lax.rev_p: "dimensions",
}
_POOLING = {lax.reduce_window_sum_p, lax.reduce_window_max_p, lax.reduce_window_min_p}
_CONTROL = {*jaxprs.CUSTOM_RULES, lax.scan_p, lax.cond_p}
_ELEMENTWISE_OPTIONS = {"accuracy", "y", "new_dtype", "out_dtype", "weak_type", "sharding", "rounding_method"}
_SIZE_OPTIONS = {"shape", "new_sizes", "limit_indices", "slice_sizes"}


class Proof(NamedTuple):
    """What two traces show, given their numbers of examples. False means only that it is not shown."""

    sizes: tuple[int, int]
    alike: bool
    """Without it the claim is that no example reads another's inputs. With it, also that an example's
    outputs depend neither on its place nor on the batch's size, as they do under dropout."""

    def holds(self, traced: jaxprs.Traced, twin: jaxprs.Traced) -> bool:
        results = zip(traced.jaxpr.outvars, twin.jaxpr.outvars, strict=True)
        return all(example_axes(*pair) == [0] for pair in results) and self._of_jaxprs(
            (traced.jaxpr, traced.consts), (twin.jaxpr, twin.consts)
        )

    def _of_jaxprs(self, body: tuple[Jaxpr, Sequence[Any]], twin: tuple[Jaxpr, Sequence[Any]]) -> bool:
        return (
            (not self.alike or same_constants(body[1], twin[1]))
            and len(body[0].eqns) == len(twin[0].eqns)
            and all(map(self._of_equations, body[0].eqns, twin[0].eqns))
        )

    def _of_equations(self, eqn: JaxprEqn, twin: JaxprEqn) -> bool:
        variables: list[Any] = [*eqn.invars, *eqn.outvars]
        twins: list[Any] = [*twin.invars, *twin.outvars]
        if eqn.primitive is not twin.primitive or len(variables) != len(twins):
            return False
        found = list(map(example_axes, variables, twins))
        if not self.alike and not any(found[: len(eqn.invars)]):
            return True  # It reads no example.
        lengths = {
            (a.aval.shape[axis], b.aval.shape[axis])
            for a, b, axes in zip(variables, twins, found, strict=True)
            for axis in axes
        }
        if any(len(axes) > 1 for axes in found) or not all(self._count_examples(*pair) for pair in lengths):
            return False
        if self.alike and not (
            same_constants(literals(eqn), literals(twin)) and _options(eqn) == _options(twin)
        ):
            return False
        if not all(map(self._of_jaxprs, jaxprs.bodies(eqn), jaxprs.bodies(twin))):
            return False
        if not lengths or eqn.primitive in _CONTROL or jaxprs.is_call(eqn):
            return eqn.params.get("length") == twin.params.get("length")
        axes = [axes[0] if axes else None for axes in found]
        operands, results = axes[: len(eqn.invars)], axes[len(eqn.invars) :]
        if all(axis is None for axis in operands):
            return eqn.primitive is lax.broadcast_in_dim_p
        if None in results or (len(lengths) > 1 and eqn.primitive is not lax.reshape_p):
            return False
        return _spares_examples(eqn, operands, results[0] or 0)

    def _count_examples(self, length: int, other: int) -> bool:
        """Whether each example has the same whole number of places on such an axis."""
        return length % self.sizes[0] == 0 and length * self.sizes[1] == other * self.sizes[0]


def example_axes(variable: Any, twin: Any) -> list[int]:
    shapes = (getattr(each.aval, "shape", ()) for each in (variable, twin))
    return [axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]


def literals(eqn: JaxprEqn) -> list[Any]:
    return [variable.val for variable in eqn.invars if isinstance(variable, Literal)]


def same_constants(some: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(some) == len(others) and all(map(same_constant, some, others))


def _options(eqn: JaxprEqn) -> dict[str, Any]:
    """The numbers among its parameters that no batch size may change."""

    def is_numeric(value: Any) -> bool:
        return (
            all(map(is_numeric, value)) if isinstance(value, tuple) else isinstance(value, int | np.integer)
        )

    return {
        name: value for name, value in eqn.params.items() if name not in _SIZE_OPTIONS and is_numeric(value)
    }


def _spares_examples(eqn: JaxprEqn, operands: list[int | None], axis: int) -> bool:
    """Whether `eqn` does nothing along the examples, which its results have on `axis`."""
    primitive, params = eqn.primitive, eqn.params
    first: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    if primitive in _SHOWN_BY_SHAPES or primitive.name in IDENTITIES | _STACKING:
        return True
    if primitive in _ALONG_AN_AXIS:
        return axis not in np.atleast_1d(params[_ALONG_AN_AXIS[primitive]])
    if primitive in _POOLING:
        return params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
    if primitive in RESHAPES:
        # Examples must stay the slowest part of their axis.
        before = math.prod(first.shape[: operands[0]])
        return params["dimensions"] is None and before == math.prod(result.shape[:axis])
    if primitive is lax.pad_p:
        return not any(params["padding_config"][axis])
    if primitive is lax.dynamic_update_slice_p:
        return operands[1] is not None
    if primitive is lax.conv_general_dilated_p:
        return operands == [params["dimension_numbers"].lhs_spec[0], None]
    if primitive is lax.gather_p:
        if operands[0] is None or operands[0] in params["dimension_numbers"].operand_batching_dims:
            return True
        return params["slice_sizes"][operands[0]] == first.shape[operands[0]]
    if primitive.name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        indexed = {*numbers.inserted_window_dims, *numbers.scatter_dims_to_operand_dims}
        whole_window = axis not in indexed and operands[1] is None and operands[2] is not None
        return axis in numbers.operand_batching_dims or whole_window
    return set(params) <= _ELEMENTWISE_OPTIONS and set(operands) <= {None, axis}

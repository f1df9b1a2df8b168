"""A proof, from shapes alone, that a model treats each example by itself and all alike.

The model is traced on two batch sizes, so an axis counts examples exactly if its length differs.
The proof holds if every operation carries that one axis through without acting along it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives

from jaxconcepts._core import Array, Model, PyTree, count_examples, is_concrete
from jaxconcepts.fisher._finder._jaxprs import CALLS
from jaxconcepts.fisher._finder._views import IDENTITIES

_NESTING = {*CALLS, primitives.custom_jvp_call_p, primitives.custom_vjp_call_p, lax.scan_p, lax.cond_p}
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
_ELEMENTWISE_OPTIONS = {"accuracy", "y", "new_dtype", "out_dtype", "weak_type", "sharding", "rounding_method"}


def proves_independence(model: Model, leaves: Sequence[Array], inputs: PyTree) -> bool:
    """True only if examples cannot interact. False means that they may."""
    size = max(count_examples("inputs", inputs), 2)

    def trace(size: int) -> Any:
        batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), inputs)
        return jax.make_jaxpr(model)(leaves, batch)

    try:
        small, large = trace(size), trace(size + 1)
    except Exception:  # A model may refuse another batch size in any way it likes.
        return False
    return (
        len(small.consts) == len(large.consts)
        and all(map(_same_constant, small.consts, large.consts))
        and _example_axes(small.jaxpr.outvars[0], large.jaxpr.outvars[0]) == [0]
        and _holds(small.jaxpr, large.jaxpr, size)
    )


def _same_constant(a: Any, b: Any) -> bool:
    return a is b or (is_concrete(a) and is_concrete(b) and np.array_equal(a, b, equal_nan=True))


def _example_axes(small: Any, large: Any) -> list[int]:
    shapes = (getattr(variable.aval, "shape", ()) for variable in (small, large))
    return [axis for axis, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]


def _holds(small: Jaxpr, large: Jaxpr, size: int) -> bool:
    return len(small.eqns) == len(large.eqns) and all(
        _equation_holds(a, b, size) for a, b in zip(small.eqns, large.eqns, strict=True)
    )


def _equation_holds(eqn: JaxprEqn, twin: JaxprEqn, size: int) -> bool:
    variables: list[Any] = [*eqn.invars, *eqn.outvars]
    twins: list[Any] = [*twin.invars, *twin.outvars]
    if eqn.primitive is not twin.primitive or len(variables) != len(twins):
        return False
    axes: list[int | None] = []
    lengths = set()
    for a, b in zip(variables, twins, strict=True):
        if isinstance(a, Literal) and not (isinstance(b, Literal) and _same_constant(a.val, b.val)):
            return False
        found = _example_axes(a, b)
        axis = found[0] if found else None
        if len(found) > 1 or (
            axis is not None and a.aval.shape[axis] * (size + 1) != b.aval.shape[axis] * size
        ):
            return False
        axes.append(axis)
        lengths |= set() if axis is None else {a.aval.shape[axis]}

    inner = list(zip(jaxprs_in_params(eqn.params), jaxprs_in_params(twin.params), strict=False))
    if eqn.params.get("length") != twin.params.get("length") or not all(
        _holds(*pair, size) for pair in inner
    ):
        return False
    if not lengths or eqn.primitive in _NESTING:
        return True
    operands, results = axes[: len(eqn.invars)], axes[len(eqn.invars) :]
    if all(axis is None for axis in operands):
        return eqn.primitive is lax.broadcast_in_dim_p
    if None in results or (len(lengths) > 1 and eqn.primitive is not lax.reshape_p):
        return False
    return _spares_examples(eqn, operands, results[0] or 0)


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
    if primitive is lax.reshape_p:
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
    return set(params) <= _ELEMENTWISE_OPTIONS and set(operands) <= {None, axis}

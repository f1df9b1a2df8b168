"""Primitives that run in another form with the same values, for the sake of their derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconcepts._core import Array, on_cpu
from jaxconcepts._network._cpu_forms import cpu_form_of


def is_ragged_dot(eqn: JaxprEqn) -> bool:
    """Whether it multiplies consecutive groups of rows, each by the matrix of its own expert."""
    if eqn.primitive.name != "ragged_dot_general" or eqn.params["group_offset"] is not None:
        return False
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    ranks = [getattr(variable.aval, "ndim", 0) for variable in eqn.invars]
    axes = *numbers.lhs_ragged_dimensions, *numbers.dot_dimension_numbers[0][0]
    return ranks == [2, 3, 1] and axes == (0, 1) and len(numbers.rhs_group_dimensions) == 1


def by_group(rows: Array, sizes: Array) -> Array:
    """`(groups, rows, features)`, with zeros for the rows of other groups."""
    ends, row = jnp.cumsum(sizes)[:, None, None], jnp.arange(len(rows))[None, :, None]
    return jnp.where((ends - sizes[:, None, None] <= row) & (row < ends), rows[None], 0)


def _ragged_dot(rows: Array, experts: Array, sizes: Array, **params: Any) -> Array:
    """As one dense product, since `vmap` takes neither the primitive nor its backward pass."""
    numbers = params["ragged_dot_dimension_numbers"]
    contracted = (0, 2), (*numbers.rhs_group_dimensions, *numbers.dot_dimension_numbers[0][1])
    return lax.dot_general(
        by_group(rows, sizes),
        experts,
        (contracted, ((), ())),
        params["precision"],
        params["preferred_element_type"],
    )


def _gather(table: Array, indices: Array, **params: Any) -> Array:
    """An index past the end has no gradient, so it must have no tangent either: JAX would clip it."""
    dropping = params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": 0}
    consistent = jax.custom_jvp(lambda table, indices: lax.gather_p.bind(table, indices, **params))
    consistent.defjvps(
        lambda tangent, _, table, indices: lax.gather_p.bind(tangent, indices, **dropping), None
    )
    return consistent(table, indices)


def rewrite_of(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """What to call in place of the equation's primitive, if anything."""
    if is_ragged_dot(eqn):
        return _ragged_dot
    if eqn.primitive is lax.gather_p and eqn.params["mode"] is lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        table: Any = eqn.invars[0].aval
        return _gather if jnp.issubdtype(table.dtype, jnp.floating) else None
    return cpu_form_of(eqn) if on_cpu() else None

"""Derivatives of curves that pass through an infinity on the way to a finite value.

At a dose of 0, `1/(1 + (c/x)**h)` is 0 whatever the parameters. But the chain rule multiplies 0 by infinity
there, and JAX gives NaN. Here such a value counts as a constant if it stays put when the parameters move.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jaxconcepts._core import Array, PyTree, jaxprs

_ROOTS = {lax.pow_p, lax.sqrt_p, lax.cbrt_p}  # Finite at 0, with a derivative that is not.
_SOURCES = {*_ROOTS, lax.div_p, lax.log_p, lax.log1p_p, lax.rsqrt_p, lax.integer_pow_p}
_GUARDED = {*_SOURCES, lax.mul_p, lax.square_p, lax.exp_p, lax.exp2_p, lax.expm1_p, lax.cosh_p, lax.sinh_p}


def guarded(function: Callable[[Array], PyTree], params: Array) -> Callable[[Array], PyTree]:
    """`function` of a vector near `params`, with the same values and no NaN derivative from a constant."""
    traced = jaxprs.trace(function, params)
    if not is_singular(traced):
        return traced

    def run(params: Array, guard: Callable[[JaxprEqn, list[Any]], Array]) -> list[Array]:
        def rule(_: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            if eqn.primitive is primitives.jit_p:
                return jaxprs.interpret(*jaxprs.opened(eqn.params["jaxpr"]), operands, rule)
            aval: Any = eqn.outvars[0].aval if eqn.primitive in _GUARDED else None
            if aval is not None and jnp.issubdtype(aval.dtype, jnp.floating):
                return [guard(eqn, operands)]
            return jaxprs.bind(eqn, operands)

        return jaxprs.interpret(traced.jaxpr, traced.consts, [params], rule)

    def remember(eqn: JaxprEqn, operands: list[Any]) -> Array:
        nearby.extend(jaxprs.bind(eqn, operands))
        return nearby[-1]

    nearby: list[Array] = []
    nudge = np.sqrt(np.arange(2, len(params) + 2) / len(params), dtype=params.dtype) / 1000
    run(lax.stop_gradient(params + nudge * jnp.where(params == 0, 1, params)), remember)

    def mended(params: Array) -> PyTree:
        others = iter(nearby)
        return traced.results.filled(
            run(params, lambda eqn, operands: _held_where_singular(eqn, operands, next(others)))
        )

    return mended


def is_singular(traced: jaxprs.Traced) -> bool:
    """Whether it has an operation with a pole or a branch point."""
    equations = jaxprs.leaf_equations(traced.jaxpr.eqns)
    return any(eqn.primitive in _SOURCES and eqn.params.get("y", -1) < 0 for eqn, _ in equations)


def _held_where_singular(eqn: JaxprEqn, operands: list[Any], nearby: Array) -> Array:
    """The selects drop a NaN tangent or cotangent, and the compiler drops them from the value."""
    (value,) = jaxprs.bind(eqn, lax.stop_gradient(operands))
    singular = ~jnp.isfinite(value) | (eqn.primitive in _ROOTS and operands[0] == 0)
    for operand in operands:
        singular |= ~jnp.isfinite(operand)
    held = singular & ((value == nearby) | (jnp.isnan(value) & jnp.isnan(nearby)))

    def hold(x: Array) -> Array:
        return jnp.where(held, lax.stop_gradient(x), x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return hold(jaxprs.bind(eqn, [hold(jnp.asarray(operand)) for operand in operands])[0])

"""Running a jaxpr with taps: at each, an operand is read out and a shift is added to the result.

The derivative with respect to a shift of zero is the cotangent of that result.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from jaxconcepts._core import Array
from jaxconcepts.fisher._finder._jaxprs import CALLS, body, leaf_equations, scan_counts
from jaxconcepts.fisher._finder._rewrites import REWRITES
from jaxconcepts.fisher._finder._search import Address

Taps: TypeAlias = dict[Address, Array]


def run(jaxpr: Jaxpr, consts: Sequence[Any], args: Sequence[Any], shifts: Taps) -> tuple[list[Any], Taps]:
    """The jaxpr's results, and at each address in `shifts` the operand that is not the weight."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    by_equation: dict[int, Taps] = {}
    for (index, *rest), shift in shifts.items():
        by_equation.setdefault(index, {})[tuple(rest)] = shift

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    tapped: Taps = {}
    for index, eqn in enumerate(jaxpr.eqns):
        results, found = _run_equation(eqn, read(eqn.invars), by_equation.get(index, {}))
        values.update(zip(eqn.outvars, results, strict=True))
        tapped.update({(index, *rest): operand for rest, operand in found.items()})
    return read(jaxpr.outvars), tapped


def _run_equation(eqn: JaxprEqn, operands: list[Any], shifts: Taps) -> tuple[list[Any], Taps]:
    if eqn.primitive in CALLS and (shifts or _holds_rewrites(eqn)):
        return run(*body(eqn), operands, shifts)
    if shifts and eqn.primitive is primitives.scan_p:
        return _run_scan(eqn, operands, shifts)
    with eqn.ctx.manager:
        bind = REWRITES.get(eqn.primitive, eqn.primitive.bind)
        result: Any = bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    if eqn.primitive.multiple_results:
        return result, {}
    return [sum(shifts.values(), result)], {(position,): operands[1 - position] for (position,) in shifts}


def _holds_rewrites(eqn: JaxprEqn) -> bool:
    return any(inner.primitive in REWRITES for inner, _ in leaf_equations(body(eqn)[0]))


def _run_scan(eqn: JaxprEqn, operands: list[Any], shifts: Taps) -> tuple[list[Any], Taps]:
    constants, carries = scan_counts(eqn)

    def step(carry: Any, sliced: Any) -> tuple[Any, Any]:
        results, tapped = run(*body(eqn), [*operands[:constants], *carry, *sliced[0]], sliced[1])
        return results[:carries], (results[carries:], tapped)

    carry, (stacked, tapped) = jax.lax.scan(
        step,
        operands[constants : constants + carries],
        (operands[constants + carries :], shifts),
        **{option: eqn.params[option] for option in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked], tapped

"""Running a jaxpr with taps: at each, the operands are read out and a shift is added to the result.

The derivative with respect to a shift of zero is the cotangent of that result.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from jaxconcepts._core import Array, jaxprs
from jaxconcepts._network._rewrites import rewrite_of
from jaxconcepts._network._search import Address

Shifts: TypeAlias = dict[Address, Array]
Operands: TypeAlias = dict[Address, list[Array]]


def run(
    jaxpr: Jaxpr, consts: Sequence[Any], args: Sequence[Any], shifts: Shifts
) -> tuple[list[Any], Operands]:
    """The jaxpr's results, and at each address in `shifts` the operands that are not the weight."""
    by_equation: dict[int, Shifts] = {}
    for (index, *rest), shift in shifts.items():
        by_equation.setdefault(index, {})[tuple(rest)] = shift
    tapped: Operands = {}

    def rule(index: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        results, found = _run_equation(eqn, operands, by_equation.get(index, {}))
        tapped.update({(index, *rest): others for rest, others in found.items()})
        return results

    return jaxprs.interpret(jaxpr, consts, args, rule), tapped


def _run_equation(eqn: JaxprEqn, operands: list[Any], shifts: Shifts) -> tuple[list[Any], Operands]:
    is_scan = eqn.primitive is primitives.scan_p
    if (is_scan or jaxprs.is_call(eqn)) and (shifts or _holds_rewrites(eqn)):
        return (_run_scan if is_scan else _run_call)(eqn, operands, shifts)
    if (rewrite := rewrite_of(eqn)) is None:
        results = jaxprs.bind(eqn, operands)
    else:
        with eqn.ctx.manager:
            results = [rewrite(*operands, **eqn.params)]
    if not shifts:
        return results, {}
    others: Operands = {(position,): operands[:position] + operands[position + 1 :] for (position,) in shifts}
    return [sum(shifts.values(), results[0])], others


def _holds_rewrites(eqn: JaxprEqn) -> bool:
    return any(rewrite_of(inner) for inner, _ in jaxprs.leaf_equations([eqn]))


def _run_call(eqn: JaxprEqn, operands: list[Any], shifts: Shifts) -> tuple[list[Any], Operands]:
    def call(operands: list[Any], shifts: Shifts) -> tuple[list[Any], Operands]:
        return run(*jaxprs.bodies(eqn)[0], operands, shifts)

    options = jaxprs.checkpoint_options(eqn)
    return (call if options is None else jax.checkpoint(call, **options))(operands, shifts)


def _run_scan(eqn: JaxprEqn, operands: list[Any], shifts: Shifts) -> tuple[list[Any], Operands]:
    constants, carries = jaxprs.scan_counts(eqn)

    def step(carry: Any, sliced: Any) -> tuple[Any, Any]:
        results, tapped = run(*jaxprs.bodies(eqn)[0], [*operands[:constants], *carry, *sliced[0]], sliced[1])
        return results[:carries], (results[carries:], tapped)

    carry, (stacked, tapped) = jax.lax.scan(
        step,
        operands[constants : constants + carries],
        (operands[constants + carries :], shifts),
        **{option: eqn.params[option] for option in ("length", "reverse", "unroll")},
    )
    return [*carry, *stacked], tapped

"""Which leaf is added to each layer's outputs. It only shapes a preconditioner, so a guess is enough."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from jax.extend.core import Jaxpr, Literal, primitives

from jaxconcepts._core import jaxprs
from jaxconcepts._network._search import Address
from jaxconcepts._network._views import IDENTITIES, RESHAPES

Origin: TypeAlias = int | Address | None
"""A value is a leaf, the result of the equation at an address, or neither, up to rearrangement."""

_PASSING = {*RESHAPES, primitives.transpose_p, primitives.convert_element_type_p}


def find_addends(jaxpr: Jaxpr, num_leaves: int) -> dict[Address, int]:
    """The first leaf that is added to each equation's result."""
    addends: dict[Address, int] = {}

    def walk(jaxpr: Jaxpr, arguments: Sequence[Origin], at: Address) -> list[Origin]:
        origins = dict(zip(jaxpr.invars, arguments, strict=False))

        def read(variables: Sequence[Any]) -> list[Origin]:
            return [
                None if isinstance(variable, Literal) else origins.get(variable) for variable in variables
            ]

        for index, eqn in enumerate(jaxpr.eqns):
            operands: list[Origin] = read(eqn.invars)
            results: list[Origin] = [(*at, index)]
            if jaxprs.is_call(eqn) or eqn.primitive is primitives.scan_p:
                results = walk(jaxprs.bodies(eqn)[0][0], operands, (*at, index))
            elif eqn.primitive in _PASSING or eqn.primitive.name in IDENTITIES:
                results = operands
            elif eqn.primitive is primitives.add_p:
                for result, leaf in (operands, operands[::-1]):
                    if isinstance(result, tuple) and isinstance(leaf, int):
                        addends.setdefault(result, leaf)
                results = [origin for origin in operands if isinstance(origin, tuple)]
            origins.update(zip(eqn.outvars, results, strict=False))
        return read(jaxpr.outvars)

    walk(jaxpr, range(num_leaves), ())
    return addends

"""Which leaf is added to each layer's outputs. It only shapes a preconditioner, so a guess is enough."""

import functools
from typing import TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, primitives

from jaxconcepts._core import jaxprs
from jaxconcepts._network._search import Address
from jaxconcepts._network._views import IDENTITIES, RESHAPES

Origin: TypeAlias = int | Address | None
"""A value is a leaf, the result of the equation at an address, or neither, up to rearrangement."""

_PASSING = {*RESHAPES, primitives.transpose_p, primitives.convert_element_type_p}


def find_addends(jaxpr: Jaxpr, num_leaves: int) -> dict[Address, int]:
    """The first leaf that is added to each equation's result."""
    addends: dict[Address, int] = {}

    def origins(at: Address, index: int, eqn: JaxprEqn, operands: list[Origin]) -> list[Origin]:
        if jaxprs.is_call(eqn) or eqn.primitive is primitives.scan_p:
            return jaxprs.propagate(
                jaxprs.bodies(eqn)[0][0], operands, functools.partial(origins, (*at, index))
            )
        if eqn.primitive in _PASSING or eqn.primitive.name in IDENTITIES:
            return operands
        if eqn.primitive is not primitives.add_p:
            return [(*at, index)]
        for result, leaf in (operands, operands[::-1]):
            if isinstance(result, tuple) and isinstance(leaf, int):
                addends.setdefault(result, leaf)
        return [origin for origin in operands if isinstance(origin, tuple)]

    jaxprs.propagate(jaxpr, range(num_leaves), functools.partial(origins, ()))
    return addends

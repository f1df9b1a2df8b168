"""The walk through a jaxpr that lists every use of every leaf."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from jaxconcepts._core import Shape
from jaxconcepts.fisher._finder._jaxprs import CALLS, body, scan_counts
from jaxconcepts.fisher._finder._uses import Use, recognise
from jaxconcepts.fisher._finder._views import View, follow

Address: TypeAlias = tuple[int, ...]
"""The equation's index at each level of nesting, then the weight's position among its operands."""


class Site(NamedTuple):
    """Where a weight is used, and the result there, stacked over the loops around it."""

    address: Address
    use: Use
    result: jax.ShapeDtypeStruct


@dataclasses.dataclass
class Search:
    sites: list[Site] = dataclasses.field(default_factory=list)
    unrecognised: set[int] = dataclasses.field(default_factory=set)
    """Leaves with any use that is not among `sites`."""
    view_entries: int = 0
    """The size of all rearranged weights, which take no memory per example."""

    def walk(
        self, jaxpr: Jaxpr, views: Sequence[View | None], at: Address, loops: Shape
    ) -> list[View | None]:
        """Record the uses in `jaxpr` of those arguments that are views, and return its results' views."""
        known = dict(zip(jaxpr.invars, views, strict=True))

        def read(variables: Sequence[Any]) -> list[View | None]:
            return [None if isinstance(variable, Literal) else known.get(variable) for variable in variables]

        for index, eqn in enumerate(jaxpr.eqns):
            if any(operands := read(eqn.invars)):
                known.update(zip(eqn.outvars, self._step(eqn, operands, (*at, index), loops), strict=False))
        return read(jaxpr.outvars)

    def give_up(self, views: Sequence[View | None]) -> None:
        self.unrecognised.update(view.leaf for view in views if view)

    def _step(
        self, eqn: JaxprEqn, operands: list[View | None], at: Address, loops: Shape
    ) -> list[View | None]:
        if eqn.primitive in CALLS:
            return self.walk(body(eqn)[0], operands, at, loops)
        if eqn.primitive is primitives.scan_p:
            constants, carries = scan_counts(eqn)
            carried = range(constants, constants + carries)
            self.give_up([operands[position] for position in carried])
            inside = [
                view.inside_loop(stacked=position >= constants) if view and position not in carried else None
                for position, view in enumerate(operands)
            ]
            self.give_up(self.walk(body(eqn)[0], inside, at, (*loops, eqn.params["length"])))
            return []
        for position, view in enumerate(operands):
            if view is None:
                continue
            if len(operands) == len(eqn.outvars) == 1 and (rearranged := follow(view, eqn)):
                self.view_entries += _result(eqn, loops).size
                return [rearranged]
            if use := recognise(eqn, position, view):
                self.sites.append(Site((*at, position), use, _result(eqn, loops)))
            else:
                self.give_up([view])
        return []


def _result(eqn: JaxprEqn, loops: Shape) -> jax.ShapeDtypeStruct:
    result: Any = eqn.outvars[0].aval
    return jax.ShapeDtypeStruct((*loops, *result.shape), result.dtype)

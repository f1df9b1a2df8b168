"""The walk through a jaxpr that lists every use of every leaf."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from jaxconcepts._core import Shape, jaxprs
from jaxconcepts._network._uses import Use, recognise
from jaxconcepts._network._views import View, follow

Address: TypeAlias = tuple[int, ...]
"""The equation's index at each level of nesting, then the weight's position among its operands."""

_PRODUCTS = {primitives.dot_general_p, primitives.conv_general_dilated_p}


class Site(NamedTuple):
    """Where a weight is used, and the result there, stacked over the loops around it."""

    address: Address
    use: Use
    result: jax.ShapeDtypeStruct


class Provenance(NamedTuple):
    """What a value is made of. By default it is a constant."""

    of_inputs: bool = False
    of_leaves: bool = False
    view: View | None = None
    """Given if it is one leaf, rearranged."""
    factors: frozenset[int] = frozenset()
    """If no input reaches it, the leaves that have been multiplied into it, as in `W + A @ B`."""

    @classmethod
    def of(cls, operands: Sequence["Provenance"], factors: Sequence[int] = ()) -> "Provenance":
        of_inputs = any(operand.of_inputs for operand in operands)
        every = frozenset(factors).union(*(operand.factors for operand in operands))
        of_leaves = any(operand.of_leaves for operand in operands)
        return cls(of_inputs, of_leaves, None, frozenset() if of_inputs else every)


@dataclasses.dataclass
class Search:
    sites: list[Site] = dataclasses.field(default_factory=list)
    unrecognised: set[int] = dataclasses.field(default_factory=set)
    """Leaves with any use that is not among `sites`."""
    forward_entries: int = 0
    """How many numbers the pass makes of the inputs."""
    backward_entries: int = 0
    """How many of its numbers have a cotangent. Rearranged weights take no memory, and do not count."""

    def walk(self, jaxpr: Jaxpr, given: Sequence[Provenance], at: Address, loops: Shape) -> list[Provenance]:
        """Record the uses in `jaxpr` of those arguments that are views, and say what its results are."""

        def rule(index: int, eqn: JaxprEqn, operands: list[Provenance]) -> list[Provenance]:
            is_constant = not any(operand.of_inputs or operand.of_leaves for operand in operands)
            return [] if is_constant else self._step(eqn, operands, (*at, index), loops)

        return jaxprs.propagate(jaxpr, given, rule, Provenance())

    def give_up(self, values: Sequence[Provenance]) -> None:
        self.unrecognised.update(value.view.leaf for value in values if value.view)

    def _step(self, eqn: JaxprEqn, operands: list[Provenance], at: Address, loops: Shape) -> list[Provenance]:
        if jaxprs.is_call(eqn):
            return self.walk(jaxprs.bodies(eqn)[0][0], operands, at, loops)
        if eqn.primitive is primitives.scan_p:
            return self._scan(eqn, operands, at, loops)
        only = operands[0].view if len(operands) == len(eqn.outvars) == 1 else None
        if only and (rearranged := follow(only, eqn)):
            return [operands[0]._replace(view=rearranged)]

        multiplied = []
        for position, operand in enumerate(operands):
            if operand.view and (use := recognise(eqn, position, operand.view)):
                result: Any = eqn.outvars[0].aval
                stacked = jax.ShapeDtypeStruct((*loops, *result.shape), result.dtype)
                self.sites.append(Site((*at, position), use, stacked))
                multiplied += [operand.view.leaf] if eqn.primitive in _PRODUCTS else []
            else:
                self.give_up([operand])
        made = Provenance.of(operands, multiplied)
        if eqn.primitive in _PRODUCTS and made.of_inputs:
            # Their product serves as a weight, so the rows that they met are no example's.
            self.unrecognised.update(*(operand.factors for operand in operands))
        entries = sum(
            getattr(variable.aval, "size", 0) * repeats
            for inner, repeats in jaxprs.leaf_equations([eqn], math.prod(loops))
            for variable in inner.outvars
        )
        self.forward_entries += entries * made.of_inputs
        self.backward_entries += entries * made.of_leaves
        return [made] * len(eqn.outvars)

    def _scan(self, eqn: JaxprEqn, operands: list[Provenance], at: Address, loops: Shape) -> list[Provenance]:
        constants, carries = jaxprs.scan_counts(eqn)
        carried, mixture = range(constants, constants + carries), Provenance.of(operands)
        self.give_up([operands[position] for position in carried])
        inside = [
            mixture
            if position in carried
            else operand._replace(
                view=operand.view and operand.view.inside_loop(stacked=position >= constants)
            )
            for position, operand in enumerate(operands)
        ]
        results = self.walk(jaxprs.bodies(eqn)[0][0], inside, at, (*loops, eqn.params["length"]))
        self.give_up(results)
        return [Provenance.of([result, mixture]) for result in results]

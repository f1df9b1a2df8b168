"""Whether a model does to a single example what it does to each of several.

An axis of length 1 is special to `squeeze`, so that it may not. It is also special to `jnp.matmul` and to
broadcasting, which mean no harm, so the two traces are compared without the steps that only move such axes.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from jaxconcepts._core import Shape, jaxprs
from jaxconcepts._network._independence import example_axes, literals, same_constants
from jaxconcepts._network._views import IDENTITIES, RESHAPES


def same_on_one(single: jaxprs.Traced, several: jaxprs.Traced, twin: jaxprs.Traced, size: int) -> bool:
    """Compare with the trace on `size` examples, whose `twin` on another number proves them independent."""
    found, wanted = list(_steps(single, single, 1)), list(_steps(several, twin, size))
    return (
        same_constants(single.consts, several.consts)
        and [step for step, _ in found] == [step for step, _ in wanted]
        and all(same_constants(a, b) for (_, a), (_, b) in zip(found, wanted, strict=True))
    )


def _steps(traced: jaxprs.Traced, twin: jaxprs.Traced, size: int) -> Iterator[tuple[Hashable, list[Any]]]:
    """What each operation does to one example, and the numbers that are written into it."""

    def of_one(variable: Any, other: Any) -> Shape:
        axes = example_axes(variable, other)
        return tuple(
            n // size if axis in axes else n for axis, n in enumerate(getattr(variable.aval, "shape", ()))
        )

    pairs = (jaxprs.leaf_equations(each.jaxpr.eqns) for each in (traced, twin))
    for (eqn, repeats), (other, _) in zip(*pairs, strict=True):
        shapes = list(map(of_one, [*eqn.invars, *eqn.outvars], [*other.invars, *other.outvars]))
        if (step := _step(eqn, shapes)) is not None:
            yield (eqn.primitive, repeats, step), literals(eqn)


def _step(eqn: JaxprEqn, shapes: list[Shape]) -> Hashable:
    """`None` if it leaves the numbers and their order alone: the next step's shapes show what it did."""
    primitive, params = eqn.primitive, eqn.params
    if primitive.name in IDENTITIES or (
        primitive in RESHAPES and math.prod(shapes[0]) == math.prod(shapes[-1])
    ):
        return None
    if primitive is lax.transpose_p:
        shape, order = _without_unit_axes(shapes[0], params["permutation"])
        return None if list(order) == sorted(order) else (shape, order)
    if primitive is lax.dot_general_p:
        contracted, batched = params["dimension_numbers"]
        return tuple(map(_without_unit_axes, shapes[:2], contracted, batched))
    if primitive is lax.broadcast_in_dim_p:
        kept = [axis for axis, n in zip(params["broadcast_dimensions"], shapes[0], strict=True) if n != 1]
        return _without_unit_axes(shapes[-1], kept)
    return tuple(shapes)


def _without_unit_axes(shape: Shape, *groups: Sequence[int]) -> tuple[Shape, ...]:
    """The shape, and each group of its axes renumbered."""
    kept = [axis for axis, length in enumerate(shape) if length != 1]
    renumbered = (tuple(kept.index(axis) for axis in axes if axis in kept) for axes in groups)
    return tuple(shape[axis] for axis in kept), *renumbered

"""Tracing functions, and reading and running their traces, in every supported release of JAX."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

from jaxconcepts._core._static import Skeleton, partition
from jaxconcepts._core._types import PyTree

Rule: TypeAlias = Callable[[int, JaxprEqn, list[Any]], Sequence[Any]]
"""`(the equation's index, the equation, its operands) -> its results`."""

CUSTOM_RULES = {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}

_KERNELS = "scatter", "pallas_call"  # Their bodies work on pieces, and do not show the sizes.


def opened(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def checkpoint_options(eqn: JaxprEqn) -> dict[str, Any] | None:
    """The keywords of `jax.checkpoint` if the equation is a call of it, with `jax_remat3` or without."""
    params = parameters_of(eqn)
    if eqn.primitive is not primitives.remat_p and params is eqn.params:
        return None
    return {"policy": params["policy"], "prevent_cse": params.get("prevent_cse", True) is not False}


def is_call(eqn: JaxprEqn) -> bool:
    """Whether its body can be inlined. One with a custom derivative cannot: it would lose its rule."""
    return eqn.primitive is primitives.jit_p or checkpoint_options(eqn) is not None


def bodies(eqn: JaxprEqn) -> list[tuple[Jaxpr, list[Any]]]:
    """The jaxprs that the equation holds, each with its constants."""
    values = (value if isinstance(value, tuple) else (value,) for value in parameters_of(eqn).values())
    return [opened(item) for items in values for item in items if isinstance(item, Jaxpr | ClosedJaxpr)]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants and carries. All others have lost an axis inside."""

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    ((jaxpr, _),) = bodies(eqn)
    carries = unstacked(eqn.outvars, jaxpr.outvars)
    return unstacked(eqn.invars, jaxpr.invars) - carries, carries


def parameters_of(eqn: JaxprEqn) -> dict[str, Any]:
    """The equation's parameters. Under `jax_remat3` a checkpoint keeps them in an object of its own."""
    boxes = [value for value in eqn.params.values() if type(value).__name__ == "RematTraced"]
    return boxes[0].params if boxes else eqn.params


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The equation's results."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr, consts: Sequence[Any], args: Sequence[Any], rule: Rule | None = None
) -> list[Any]:
    """The jaxpr's results, with each equation run by `rule` if there is one."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, Literal) else values[variable] for variable in variables]

    for index, eqn in enumerate(jaxpr.eqns):
        operands = read(eqn.invars)
        results = bind(eqn, operands) if rule is None else rule(index, eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def propagate(jaxpr: Jaxpr, given: Sequence[Any], rule: Rule, unknown: Any = None) -> list[Any]:
    """`interpret` for facts about values. Constants, and results that `rule` leaves out, are `unknown`."""
    known = dict(zip(jaxpr.invars, given, strict=False))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [unknown if isinstance(v, Literal) else known.get(v, unknown) for v in variables]

    for index, eqn in enumerate(jaxpr.eqns):
        known.update(zip(eqn.outvars, rule(index, eqn, read(eqn.invars)), strict=False))
    return read(jaxpr.outvars)


def leaf_equations(eqns: Sequence[JaxprEqn], repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation that holds no other, with how often the scans around it run it."""
    for eqn in eqns:
        inner = [] if eqn.primitive.name.startswith(_KERNELS) else bodies(eqn)
        if not inner:
            yield eqn, repeats
        length = eqn.params["length"] if eqn.primitive is primitives.scan_p else 1
        for body, _ in inner:
            yield from leaf_equations(body.eqns, repeats * length)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function as it was when it was traced: a pytree whose leaves are the arrays that it closed over."""

    consts: list[Any]
    jaxpr: Jaxpr = dataclasses.field(metadata={"static": True})
    results: Skeleton = dataclasses.field(metadata={"static": True})

    @property
    def types(self) -> list[Any]:
        """The shapes and types of the arrays among its results."""
        return [variable.aval for variable in self.jaxpr.outvars]

    def __call__(self, *args: PyTree) -> PyTree:
        return self.results.filled(interpret(self.jaxpr, self.consts, partition(args)[0]))


def hoisted(traced: Traced) -> tuple[Callable[..., PyTree], list[Any]]:
    """The function, with all that does not depend on its arguments computed now, and the results so known.

    The others are `None`. XLA's CPU moves no costly operation out of a loop.
    """
    known: dict[int, list[Any]] = {}

    def early(index: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn.effects or any(operand is None for operand in operands):
            return [None] * len(eqn.outvars)
        return known.setdefault(index, bind(eqn, operands))

    def late(index: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return known[index] if index in known else bind(eqn, operands)

    def function(*args: PyTree) -> PyTree:
        return traced.results.filled(interpret(traced.jaxpr, traced.consts, partition(args)[0], late))

    return function, interpret(traced.jaxpr, traced.consts, [None] * len(traced.jaxpr.invars), early)


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    """`function` on arrays with the types of those in `args`."""
    arrays, skeleton = partition(args)
    return trace_types(function, skeleton, list(map(jax.typeof, arrays)))


def trace_abstract(function: Callable[..., PyTree], *types: PyTree) -> Traced:
    """`function` on arguments whose leaves are all arrays of these types, as `jax.typeof` gives them."""
    leaves, treedef = jax.tree.flatten(types)
    return trace_types(function, Skeleton(treedef, (None,) * len(leaves)), leaves)


def trace_types(function: Callable[..., PyTree], skeleton: Skeleton, types: Sequence[Any]) -> Traced:
    skeletons = []

    def flat(*arrays: Any) -> list[Any]:
        results, own = partition(function(*skeleton.filled(arrays)))
        skeletons.append(own)
        return results

    closed = jax.make_jaxpr(flat)(*types)
    if any(map(_hides_constants, closed.eqns)):
        nested = opened(closed)
        closed = jax.make_jaxpr(lambda *arrays: interpret(*nested, arrays, _inlining))(*types)
    jaxpr, consts = opened(closed)
    return Traced(consts, _without_values(jaxpr), skeletons[0])


def _without_values(jaxpr: Any) -> Jaxpr:
    """Newer releases keep the constants in the jaxpr itself, where a cache would keep them alive.

    They also tell constants from arguments by the number of those values, so each leaves a placeholder.
    """
    consts = getattr(jaxpr, "consts", ())
    return jaxpr.with_consts([None] * len(consts)) if consts else jaxpr


def _hides_constants(eqn: JaxprEqn) -> bool:
    """A function under `jit` keeps the arrays that it closes over to itself."""
    if eqn.primitive is not primitives.jit_p:
        return False
    jaxpr, consts = opened(eqn.params["jaxpr"])
    return bool(consts) or any(map(_hides_constants, jaxpr.eqns))


def _inlining(_: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if _hides_constants(eqn):
        return interpret(*opened(eqn.params["jaxpr"]), operands, _inlining)
    return bind(eqn, operands)

"""What differs between JAX releases in the equations that hold other jaxprs."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

CALLS = {primitives.jit_p, primitives.remat_p}
"""Calls that can be inlined. One with a custom derivative cannot: it would lose its rule."""


def body(eqn: JaxprEqn) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of a call or a scan, and its constants."""
    inner = eqn.params["jaxpr"]
    return getattr(inner, "jaxpr", inner), list(getattr(inner, "consts", ()))


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants and carries. All others have lost an axis inside."""

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    jaxpr, _ = body(eqn)
    carries = unstacked(eqn.outvars, jaxpr.outvars)
    return unstacked(eqn.invars, jaxpr.invars) - carries, carries


def leaf_equations(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation that holds no other, with how often the scans around it run it."""
    for eqn in jaxpr.eqns:
        inner = list(jaxprs_in_params(eqn.params))
        if not inner:
            yield eqn, repeats
        length = eqn.params["length"] if eqn.primitive is primitives.scan_p else 1
        for sub in inner:
            yield from leaf_equations(sub, repeats * length)

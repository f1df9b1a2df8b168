"""Telling whether two traces compute the same."""

import hashlib
import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxconcepts._core._inputs import is_concrete, is_key
from jaxconcepts._core._static import Static
from jaxconcepts._core.jaxprs import CUSTOM_RULES, bind, opened, parameters_of

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def same_constant(a: Any, b: Any) -> bool:
    if a is b:
        return True
    return np.shape(a) == np.shape(b) and is_concrete(a) and is_concrete(b) and _array_key(a) == _array_key(b)


def fingerprint(jaxpr: Jaxpr, *, rules: bool = True) -> Hashable:
    """Equal for two jaxprs only if they compute the same of their constants and arguments.

    With `rules`, the derivatives that users have defined for parts of them are the same too.
    """
    if rules and (known := _fingerprints.get(jaxpr)) is not None:
        return known
    numbers = {variable: number for number, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def read(variables: Sequence[Any]) -> Hashable:
        return tuple((v.aval, _array_key(v.val)) if isinstance(v, Literal) else numbers[v] for v in variables)

    parts: list[Hashable] = [tuple(variable.aval for variable in numbers)]
    for eqn in jaxpr.eqns:
        parts.append((eqn.primitive, read(eqn.invars), _parameters_key(eqn, rules)))
        for variable in eqn.outvars:
            numbers[variable] = len(numbers)
    result = (*parts, read(jaxpr.outvars))
    if rules:
        _fingerprints[jaxpr] = result
    return result


def _parameters_key(eqn: JaxprEqn, rules: bool) -> Hashable:
    def key(value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            jaxpr, consts = opened(value)
            return fingerprint(jaxpr, rules=rules), tuple(map(_array_key, consts))
        return tuple(map(key, value)) if isinstance(value, tuple | list) else Static(value)

    if eqn.primitive not in CUSTOM_RULES:
        return tuple((name, key(value)) for name, value in parameters_of(eqn).items())
    # The rule is a function that JAX has yet to call, made anew at each trace.
    primal = eqn.params["call_jaxpr"]
    source = opened(primal)[0].debug_info.func_src_info or ""
    return key(primal), (source if _JAX_FOLDER in source or not rules else _derivative_key(eqn))


def _derivative_key(eqn: JaxprEqn) -> Hashable:
    def backward(*operands: Any) -> Any:
        def run(moving: list[Any]) -> list[Any]:
            results = bind(eqn, [*operands[:fixed], *moving])
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        results, pullback = jax.vjp(run, list(operands[fixed:]))
        return [leaf for leaf in pullback(results)[0] if leaf.dtype != jax.dtypes.float0]

    fixed = eqn.params["num_consts"]
    try:
        jaxpr, consts = opened(jax.make_jaxpr(backward)(*(variable.aval for variable in eqn.invars)))
    except Exception:  # Then nothing can differentiate it, and no rule can be out of date.
        return None
    return fingerprint(jaxpr, rules=False), tuple(map(_array_key, consts))


def _array_key(array: Any) -> Hashable:
    if not is_concrete(array):
        return object()
    plain = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    content = plain.tobytes()
    return plain.shape, plain.dtype, content if len(content) <= 64 else hashlib.blake2b(content).digest()

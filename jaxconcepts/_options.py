"""Hyperparameters, flags and parameter masks, which may be fixed or traced."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._arguments import nan_unless, option
from jaxconcepts._types import Array, PyTree


def in_range(name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float | Array:
    """A scalar in `[low, high]`. Outside it, a Python number is an error and an array becomes NaN."""
    array, allowed = option(name, value, f"in [{low:g}, {high:g}]", lambda x: (low <= x) & (x <= high))
    return float(value) if isinstance(value, numbers.Real) else nan_unless(allowed, array)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be a static True or False, got {value!r}")


def cast_like(result: Array, original: Any) -> Array:
    """Round `result` back to the type of `original`, if that is a floating one."""
    dtype = jnp.result_type(original)
    return result.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else result


def where_masked(mask: Any, chosen: PyTree, otherwise: PyTree = None) -> PyTree:
    """`chosen` where `mask` is true, and `otherwise` (zeros by default) elsewhere.

    As in optax, `mask` is a prefix of the tree with booleans for leaves, or a function that makes one.
    """
    if mask is None:
        return chosen
    # An Equinox model with boolean leaves is callable too.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(chosen)
    try:
        flags = jax.tree.broadcast(mask, chosen)
    except ValueError as error:
        expected, got = jax.tree.structure(chosen), jax.tree.structure(mask)
        raise ValueError(f"mask must be a prefix of the parameters, {expected}, got {got}") from error

    def select(flag: Any, leaf: Array, other: Array) -> Array:
        if jnp.shape(flag) not in ((), leaf.shape):
            raise ValueError(f"mask must hold scalars or arrays of shape {leaf.shape}, got {jnp.shape(flag)}")
        return jnp.where(flag, leaf, other)

    otherwise = jax.tree.map(jnp.zeros_like, chosen) if otherwise is None else otherwise
    return jax.tree.map(select, flags, chosen, otherwise)

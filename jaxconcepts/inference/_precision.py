"""Working in 64 bits when the data have them, whatever JAX's setting."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import PyTree, is_floating, is_list_of_numbers, is_tracing, jaxprs

R = TypeVar("R")

Cast: TypeAlias = Callable[[PyTree], PyTree]


def in_data_precision(run: Callable[[Cast], R], data: PyTree, others: PyTree = None) -> R:
    """`run(cast)`, in 64 bits if `data` have them and the model can take them.

    `run` converts the data itself, and passes parameters and inputs through `cast`, which then widens their
    floats. If it raises a `TypeError`, as JAX does for mixed types, it runs again in the model's own types.
    So it does under `jit`, or if `data` or the `others` among the arguments are under `vmap`.
    64-bit results come back as NumPy arrays unless `jax_enable_x64` is on, since JAX would round them.
    """
    enabled = jax.enable_x64.value
    is_bare = not is_tracing() and not any(map(_is_traced, jax.tree.leaves((data, others))))
    if (enabled or is_bare) and _has_64_bits(data):
        try:
            with jax.enable_x64():
                result = run(widened)
                return result if enabled else jax.tree.map(_on_host, result)
        except TypeError:  # Also for a model that closes over a value of `vmap`, which cannot leave it.
            pass
    return run(lambda tree: tree)


def widened(tree: PyTree) -> PyTree:
    def widen(leaf: Any) -> Any:
        return leaf.astype(np.float64) if is_floating(leaf) and leaf.dtype != np.float64 else leaf

    return jax.tree.map(widen, tree)


def check_widened(traced: jaxprs.Traced) -> None:
    """Raise the `TypeError` for a model that runs in 64 bits, but is not the same model or narrows them."""
    if any(aval.dtype != np.float64 for aval in traced.types):
        raise TypeError("the model narrows its outputs")
    if any(eqn.primitive.name == "random_bits" for eqn, _ in jaxprs.leaf_equations(traced.jaxpr.eqns)):
        raise TypeError("the model would draw other random numbers")


def _has_64_bits(data: PyTree) -> bool:
    """Python's numbers have them. Integers count only where float32 is too short, or there are no floats."""
    floats, integers = set(), []
    for leaf in jax.tree.leaves(data, is_leaf=is_list_of_numbers):
        kinds = list(leaf.dtypes) if hasattr(leaf, "columns") else [getattr(leaf, "dtype", None)]
        for dtype in kinds:
            dtype = np.asarray(leaf).dtype if dtype is None else getattr(dtype, "numpy_dtype", dtype)
            if dtype in (np.int64, np.uint64):
                integers.append(leaf)
            elif isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating):
                floats.add(dtype.itemsize)
    if integers and floats and max(floats) < 8:
        plain = (np.asarray(leaf) for leaf in integers if not isinstance(leaf, jax.Array))
        return any(np.max(np.abs(array), initial=0) > 2**24 for array in plain)
    return bool(integers) or max(floats, default=0) >= 8


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not hasattr(leaf, "sharding")


def _on_host(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, jax.Array) else leaf

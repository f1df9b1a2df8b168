"""From the pytrees that optax hands over to the leaves that are trained, and back."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    PyTree,
    as_arrays,
    cast_like,
    check_like,
    is_tracing,
    on_cpu,
    static_mask,
    zeros_for,
)

Leaves: TypeAlias = tuple[Array, ...]
"""The parameters that are trained, or a vector like them."""


def trained_leaves(params: PyTree, mask: Any) -> tuple[bool, ...]:
    """Those that the mask picks. Beside floats, integers are indices or counters, and stay as they are."""
    floating = [jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in jax.tree.leaves(params)]
    chosen = jax.tree.leaves(static_mask(True if mask is None else mask, params))
    return tuple(flag and (own or not any(floating)) for flag, own in zip(chosen, floating, strict=True))


def select(trained: Sequence[bool], tree: PyTree) -> Leaves:
    return tuple(leaf for leaf, flag in zip(jax.tree.leaves(tree), trained, strict=True) if flag)


def in_form_of(template: PyTree, leaves: Any) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def vector_for(trained: Sequence[bool], params: PyTree) -> PyTree:
    """Zeros in at least float32, split as the parameters are, and `None` for those that are not trained."""
    dtype = jnp.result_type(jnp.float32, *select(trained, params))
    zeros = (
        zeros_for(jax.ShapeDtypeStruct(leaf.shape, dtype), [leaf]) if flag else None
        for leaf, flag in zip(jax.tree.leaves(params), trained, strict=True)
    )
    return in_form_of(params, zeros)


def trained_gradients(trained: Sequence[bool], grads: PyTree, params: PyTree) -> Leaves:
    check_like("grads", grads, "params", params)
    return select(trained, grads)


def as_updates(trained: Sequence[bool], leaves: Sequence[Array], grads: PyTree) -> PyTree:
    """`leaves` in the form and types of `grads`, with zeros for the parameters that are not trained."""
    remaining = iter(leaves)
    return in_form_of(
        grads,
        [
            cast_like(next(remaining), leaf) if flag else jnp.zeros_like(leaf)
            for leaf, flag in zip(jax.tree.leaves(grads), trained, strict=True)
        ],
    )


def as_gradients(grads: PyTree) -> PyTree:
    """As arrays. An integer's gradient has a type without arithmetic, and becomes a zero that adds to any."""

    def usable(leaf: Any) -> Any:
        return jnp.zeros(leaf.shape, bool) if getattr(leaf, "dtype", None) == jax.dtypes.float0 else leaf

    return as_arrays(jax.tree.map(usable, grads))


def unfolded(gradient: Array) -> Array:
    """The same array, made by the product that JAX wrote. It has no effect within an inner `jit`.

    A weight's gradient is a transposed product. Unless something else reads that product, XLA folds the
    transposition into its operands. On a CPU that makes a sequence model's step up to a third longer.
    """
    if gradient.ndim < 2 or not (on_cpu() and is_tracing()):
        return gradient
    return jax.lax.optimization_barrier((gradient, gradient.T))[0]

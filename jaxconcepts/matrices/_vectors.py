"""The vectors that a matrix multiplies, and the checks that all structures share."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import (
    Array,
    PyTree,
    as_arrays,
    as_float_tree,
    check_like,
    in_range,
    is_none,
    precise,
    restricted,
    shapes_of,
    with_split_results,
)

P = ParamSpec("P")
R = TypeVar("R")

MAX_DENSE_PARAMS = 32_768
"""A dense matrix of this many rows takes 4 GiB in float32."""


def template_of(matrix: Any) -> PyTree:
    """The shapes and types of the matrix's vectors."""
    if "template" in getattr(matrix, "_fields", ()):  # A dense matrix holds them, which spares a trace.
        return shapes_of(matrix.template)
    source = getattr(matrix, "diagonal", None) or getattr(matrix, "template", None)
    if not callable(source) or not hasattr(matrix, "matvec"):
        raise ValueError(
            "matrix must have the methods `matvec`, and `diagonal` or `template`, got "
            f"{type(matrix).__name__}"
        )
    return jax.eval_shape(lambda: as_float_tree("matrix", source()))


def decomposed(matrix: Any) -> Any:
    """The matrix in its eigenbasis if it has a method for that, so that later calls need not decompose it."""
    return matrix.decomposed() if hasattr(matrix, "decomposed") else matrix


def mask_of(matrix: Any, params: PyTree) -> PyTree:
    """The `mask=` that the matrix was made with, if it is one of these parameters."""
    template = template_of(matrix)
    check_like("params", without_frozen(as_arrays(params), template), "the matrix's parameters", template)
    return jax.tree.map(lambda leaf: leaf is not None, template, is_leaf=is_none)


def without_frozen(tree: PyTree, template: PyTree) -> PyTree:
    """`tree` without the leaves that a mask has frozen, if it still has them. A misfit stays as it is."""
    try:
        return restricted(tree, template)
    except ValueError:
        return tree


def checks_damping(method: Callable[P, R]) -> Callable[P, R]:
    """Check `damping` before it is traced, so that a wrong number raises and a new one compiles nothing."""

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if "damping" in kwargs:
            kwargs["damping"] = in_range("damping", kwargs["damping"])
        return method(*args, **kwargs)

    return checked


def keeps_layout(method: Callable[P, R]) -> Callable[P, R]:
    """`precise`, for a method of a matrix that may be split over devices. A vector keeps its layout."""

    @functools.wraps(method)
    def split(*args: P.args, **kwargs: P.kwargs) -> R:
        given = kwargs.get("vector"), kwargs  # `precise` passes every argument by name.
        leaves = [leaf for leaf in jax.tree.leaves(given) if isinstance(leaf, jax.Array)]
        if not any(any(jax.typeof(leaf).sharding.spec) for leaf in leaves):
            return method(*args, **kwargs)
        return with_split_results(lambda args, kwargs: method(*args, **kwargs), args, kwargs, leaves=leaves)

    return precise()(split)


def as_vector(vector: PyTree, params: PyTree) -> PyTree:
    """`vector` in floats at least as wide as those of `params`, whose structure it must have."""
    vector = without_frozen(vector, params)
    check_like("vector", vector, "params", params)
    vector = as_float_tree("vector", vector)
    return jax.tree.map(lambda leaf, like: leaf.astype(jnp.result_type(leaf, like.dtype)), vector, params)


def check_dense_size(params: PyTree) -> None:
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    if size > MAX_DENSE_PARAMS:
        raise ValueError(
            f"params has {size:,} entries, and a dense matrix holds at most {MAX_DENSE_PARAMS:,}; "
            "use `fisher.operator` for exact products, or `fisher.diagonal`, `fisher.kfac` or `fisher.ekfac`"
        )


def dense_of(matvec: Callable[[PyTree], PyTree], params: PyTree, columns_at_once: int | None = 64) -> Array:
    """The symmetric matrix that `matvec` multiplies by, column by column."""
    check_dense_size(params)
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, params))

    def column(index: Array) -> Array:
        return ravel_pytree(matvec(unravel(zeros.at[index].set(1))))[0]

    columns = jax.lax.map(column, jnp.arange(zeros.size), batch_size=columns_at_once)
    return (columns + columns.T) / 2

"""The interface that all Fisher matrices share."""

import functools
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, ArrayLike, PyTree, as_float_tree, check_like, in_range

P = ParamSpec("P")
R = TypeVar("R")

MAX_DENSE_PARAMS = 32_768
"""A dense matrix of this many rows takes 4 GiB in float32."""


@runtime_checkable
class Matrix(Protocol):
    """A Fisher matrix `F`, as a mean per observation. Vectors are pytrees shaped like the parameters."""

    @property
    def num_observations(self) -> Array:
        """The total weight behind the mean."""

    def matvec(self, vector: PyTree) -> PyTree:
        """`F v`."""

    def quadratic(self, vector: PyTree) -> Array:
        """`vᵀ F v`."""

    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        """`(F + damping·I)⁻¹ v`. A singular system gives a result that is not finite."""

    def to_dense(self) -> Array:
        """`F` as one array in `ravel_pytree` order, for at most 32,768 parameters."""


@runtime_checkable
class StoredMatrix(Matrix, Protocol):
    """A matrix held as a NamedTuple of arrays, which any checkpoint library can store."""

    def diagonal(self) -> PyTree:
        """The diagonal, shaped like the parameters."""

    def trace(self) -> Array:
        """The sum of the diagonal."""

    def eigenvalues(self) -> Array:
        """All eigenvalues, as a flat array in no particular order."""

    def logdet(self, *, damping: ArrayLike) -> Array:
        """`log det(F + damping·I)`."""

    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        """A draw from `N(0, (F + damping·I)⁻¹)`, shaped like the parameters."""


def damped(method: Callable[P, R]) -> Callable[P, R]:
    """Check `damping` before it is traced, so that a wrong number raises and a new one compiles nothing."""

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if "damping" in kwargs:
            kwargs["damping"] = in_range("damping", kwargs["damping"])
        return method(*args, **kwargs)

    return checked


def as_vector(vector: PyTree, params: PyTree) -> PyTree:
    """`vector` in floats at least as wide as those of `params`, whose structure it must have."""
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

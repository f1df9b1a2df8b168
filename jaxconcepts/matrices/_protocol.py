"""The interface that all matrices share, and that a structure of the user's own can meet."""

from typing import Protocol, runtime_checkable

from jaxconcepts._core import Array, ArrayLike, PyTree


@runtime_checkable
class Matrix(Protocol):
    """A symmetric matrix `F`, as a mean per observation. Vectors are pytrees shaped like the parameters.

    Three more methods are optional. `merged(other)` serves `merge`. `template()`, a pytree like the
    parameters, tells `eigenpairs` the shapes where there is no `diagonal()`. `decomposed()`, an
    `EigenKronecker` or a `Diagonal` that equals the matrix, lets influence and posteriors work layer by
    layer.
    """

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

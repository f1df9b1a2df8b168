"""Fisher matrices with a Kronecker product for each layer: K-FAC, and EKFAC in its eigenbasis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, ArrayLike, PyTree, align, precise
from jaxconcepts.fisher._diagonal import Diagonal
from jaxconcepts.fisher._layout import Layout, StoredLayout
from jaxconcepts.fisher._matrix import as_vector, damped, dense_of


class Factors(NamedTuple):
    """One layer's `left ⊗ right`. A factor is `(blocks, n, n)`, or `(blocks, n)` if it is diagonal."""

    layout: StoredLayout
    terms: tuple[tuple[Array, Array], ...]
    """One `(left, right)`, or two for a weight that is also used transposed. Kept apart, they can merge."""

    def pooled(self) -> tuple[Array, Array]:
        """The one product that has the same partial traces as the sum of the terms."""
        if len(self.terms) == 1:
            return self.terms[0]
        lefts, rights = zip(*self.terms, strict=True)
        left_traces, right_traces = ([diagonal_of(f).sum(-1) for f in side] for side in (lefts, rights))
        total = sum(a * b for a, b in zip(left_traces, right_traces, strict=True))
        shares = [trace / jnp.where(total == 0, 1, total) for trace in right_traces]
        return _combination(shares, lefts), _combination(left_traces, rights)


class Basis(NamedTuple):
    """One layer's eigenvectors, as the columns of `(blocks, n, n)` arrays. `None` is the identity."""

    layout: StoredLayout
    left: Array | None
    right: Array | None


class EigenKronecker(NamedTuple):
    """A `StoredMatrix` that is diagonal in a Kronecker product of two rotations for each layer."""

    bases: tuple[Basis | None, ...]
    """One for each leaf of the parameters, `None` where it is no layer."""
    spectrum: PyTree
    """The eigenvalues, shaped like the parameters."""
    num_observations: Array

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        return self.from_eigenbasis(self._rotated().matvec(self.to_eigenbasis(vector)))

    @precise()
    def quadratic(self, vector: PyTree) -> Array:
        return self._rotated().quadratic(self.to_eigenbasis(vector))

    @damped
    @precise()
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        return self.from_eigenbasis(self._rotated().solve(self.to_eigenbasis(vector), damping=damping))

    @precise()
    def to_dense(self) -> Array:
        return dense_of(self.matvec, self.spectrum)

    @precise()
    def diagonal(self) -> PyTree:
        return self._replace(bases=jax.tree.map(jnp.square, self.bases)).from_eigenbasis(self.spectrum)

    def trace(self) -> Array:
        return self._rotated().trace()

    def eigenvalues(self) -> Array:
        return self._rotated().eigenvalues()

    def logdet(self, *, damping: ArrayLike) -> Array:
        return self._rotated().logdet(damping=damping)

    @damped
    @precise()
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        return self.from_eigenbasis(self._rotated().sample(key, damping=damping))

    @precise()
    def to_eigenbasis(self, vector: PyTree) -> PyTree:
        """`Qᵀ v`, where `F = Q diag(spectrum) Qᵀ`."""
        return self._replace(bases=jax.tree.map(jnp.matrix_transpose, self.bases)).from_eigenbasis(vector)

    @precise()
    def from_eigenbasis(self, vector: PyTree) -> PyTree:
        """`Q v`."""
        leaves, treedef = jax.tree.flatten(as_vector(vector, self.spectrum))
        return jax.tree.unflatten(
            treedef,
            [
                leaf if basis is None else _product(basis.layout, basis.left, basis.right, leaf)
                for basis, leaf in zip(self.bases, leaves, strict=True)
            ],
        )

    def _rotated(self) -> Diagonal:
        return Diagonal(self.spectrum, self.num_observations)


class Kronecker(NamedTuple):
    """A `StoredMatrix` that is a Kronecker product for each layer, and diagonal elsewhere.

    `solve`, `logdet` and `sample` decompose the factors. To do that only once, call them on `decomposed()`.
    """

    blocks: PyTree
    """The parameters' tree, with a layer's `Factors` or the diagonal at each leaf."""
    num_observations: Array

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        def times(block: Factors | Array, leaf: Array) -> Array:
            if isinstance(block, Factors):
                return _product(block.layout, *block.pooled(), leaf)
            return block * leaf

        return jax.tree.map(times, self.blocks, as_vector(vector, self.diagonal()), is_leaf=is_factors)

    @precise()
    def quadratic(self, vector: PyTree) -> Array:
        return optax.tree.vdot(as_vector(vector, self.diagonal()), self.matvec(vector))

    @damped
    @precise()
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        return self.decomposed().solve(vector, damping=damping)

    @precise()
    def to_dense(self) -> Array:
        return dense_of(self.matvec, self.diagonal())

    @precise()
    def diagonal(self) -> PyTree:
        def of_block(block: Factors | Array) -> Array:
            return (
                _outer(block.layout, *map(diagonal_of, block.pooled()))
                if isinstance(block, Factors)
                else block
            )

        return jax.tree.map(of_block, self.blocks, is_leaf=is_factors)

    @precise()
    def trace(self) -> Array:
        return jnp.asarray(optax.tree.sum(self.diagonal()))

    @precise()
    def eigenvalues(self) -> Array:
        return self.decomposed().eigenvalues()

    @damped
    @precise()
    def logdet(self, *, damping: ArrayLike) -> Array:
        return self.decomposed().logdet(damping=damping)

    @damped
    @precise()
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        return self.decomposed().sample(key, damping=damping)

    @precise()
    def decomposed(self) -> EigenKronecker:
        """The same matrix in its eigenbasis."""

        def decompose(block: Factors | Array) -> tuple[Basis | None, Array]:
            if not isinstance(block, Factors):
                return None, block
            (left_values, left), (right_values, right) = map(_eigh, block.pooled())
            return Basis(block.layout, left, right), _outer(block.layout, left_values, right_values)

        blocks, treedef = jax.tree.flatten(self.blocks, is_leaf=is_factors)
        bases, spectrum = zip(*map(decompose, blocks), strict=True)
        return EigenKronecker(bases, jax.tree.unflatten(treedef, spectrum), self.num_observations)


def is_factors(node: Any) -> bool:
    return isinstance(node, Factors)


def diagonal_of(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diagonal(factor, axis1=1, axis2=2)


def each_block(decompose: Callable[[Array], Any], factor: Array) -> Any:
    """One block after the other: on few CPU cores, two batched LAPACK calls at once wait for each other."""
    return jax.lax.map(decompose, factor)


def add_factors(factors: list[Array]) -> Array:
    """Their sum, which is diagonal only if all of them are."""
    if any(factor.ndim == 3 for factor in factors):
        factors = [jax.vmap(jnp.diag)(factor) if factor.ndim == 2 else factor for factor in factors]
    return functools.reduce(jnp.add, factors)


def matrix_product(left: Array | None, right: Array | None, matrices: Array) -> Array:
    """`left ⊗ right` times a weight, that is `left W rightᵀ` for each of its `(blocks, inputs, outputs)`."""
    if left is not None:
        matrices = left[:, :, None] * matrices if left.ndim == 2 else left @ matrices
    if right is not None:
        matrices = right[:, None] * matrices if right.ndim == 2 else matrices @ right.mT
    return matrices


def _product(stored: StoredLayout, left: Array | None, right: Array | None, weight: Array) -> Array:
    layout = Layout.from_stored(stored)
    return layout.from_matrices(matrix_product(left, right, layout.to_matrices(weight)))


def _outer(layout: StoredLayout, left: Array, right: Array) -> Array:
    return Layout.from_stored(layout).from_matrices(left[:, :, None] * right[:, None, :])


def _eigh(factor: Array) -> tuple[Array, Array | None]:
    if factor.ndim == 2:
        return factor, None
    values, vectors = each_block(jnp.linalg.eigh, factor)
    return jnp.maximum(values, 0), vectors  # A factor is a sum of squares: anything below is rounding.


def _combination(weights: list[Array], factors: tuple[Array, ...]) -> Array:
    return add_factors(
        [align(weight, factor.ndim) * factor for weight, factor in zip(weights, factors, strict=True)]
    )

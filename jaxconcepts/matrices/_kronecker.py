"""Matrices with a Kronecker product for each layer: K-FAC, and EKFAC in its eigenbasis."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, ArrayLike, PyTree, check_like, nan_where, refuse_if
from jaxconcepts._network import Layout, StoredLayout
from jaxconcepts.matrices._diagonal import Diagonal
from jaxconcepts.matrices._factors import Basis, Factors, diagonal_of, eigh_all, is_factors
from jaxconcepts.matrices._merge import Assumptions, differ, weighted_mean, with_stored_assumptions
from jaxconcepts.matrices._vectors import as_vector, checks_damping, dense_of, keeps_layout


class EigenKronecker(NamedTuple):
    """A `StoredMatrix` that is diagonal in a Kronecker product of two rotations for each layer."""

    bases: tuple[Basis | None, ...]
    """One for each leaf of the parameters, `None` where it is no layer."""
    spectrum: PyTree
    """The eigenvalues, shaped like the parameters."""
    num_observations: Array
    assumed: Assumptions = None

    @keeps_layout
    def matvec(self, vector: PyTree) -> PyTree:
        return self.from_eigenbasis(self._rotated().matvec(self.to_eigenbasis(vector)))

    @keeps_layout
    def quadratic(self, vector: PyTree) -> Array:
        return self._rotated().quadratic(self.to_eigenbasis(vector))

    @checks_damping
    @keeps_layout
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        return self.from_eigenbasis(self._rotated().solve(self.to_eigenbasis(vector), damping=damping))

    @keeps_layout
    def to_dense(self) -> Array:
        return dense_of(self.matvec, self.spectrum)

    @keeps_layout
    def diagonal(self) -> PyTree:
        return self._replace(bases=jax.tree.map(jnp.square, self.bases)).from_eigenbasis(self.spectrum)

    def trace(self) -> Array:
        return self._rotated().trace()

    def eigenvalues(self) -> Array:
        return self._rotated().eigenvalues()

    def logdet(self, *, damping: ArrayLike) -> Array:
        return self._rotated().logdet(damping=damping)

    @checks_damping
    @keeps_layout
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        return self.from_eigenbasis(self._rotated().sample(key, damping=damping))

    @keeps_layout
    def to_eigenbasis(self, vector: PyTree) -> PyTree:
        """`Qᵀ v`, where `F = Q diag(spectrum) Qᵀ`."""
        return self._replace(bases=jax.tree.map(jnp.matrix_transpose, self.bases)).from_eigenbasis(vector)

    @keeps_layout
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

    def decomposed(self) -> "EigenKronecker":
        return self

    def scaled(self, factor: Array) -> "EigenKronecker":
        return self._replace(spectrum=optax.tree.scale(factor, self.spectrum))

    def merged(self, other: "EigenKronecker") -> "EigenKronecker":
        check_like("b's bases", other.bases, "a", self.bases)
        apart = differ(self.bases, other.bases)
        refuse_if(apart, "a and b must share their eigenvectors; give `ekfac` the same `basis=` for both")
        mean = weighted_mean(self._replace(bases=()), other._replace(bases=()))
        return mean._replace(bases=self.bases, spectrum=nan_where(apart, mean.spectrum))

    def _template_for(self, stored: dict[str, Any]) -> "EigenKronecker":
        """A stored matrix keeps a layer that today's finder would not call one."""
        found = [(stored.get("bases") or {}).get(str(index)) for index in range(len(self.bases))]
        bases = [
            own or (kept and Basis(**_shapes(kept))) for own, kept in zip(self.bases, found, strict=True)
        ]
        return with_stored_assumptions(self._replace(bases=tuple(bases)), stored)

    def _rotated(self) -> Diagonal:
        return Diagonal(self.spectrum, self.num_observations)


class Kronecker(NamedTuple):
    """A `StoredMatrix` that is a Kronecker product for each layer, and diagonal elsewhere.

    `solve`, `logdet` and `sample` decompose the factors. To do that only once, call them on `decomposed()`.
    """

    blocks: PyTree
    """The parameters' tree, with a layer's `Factors` or the diagonal at each leaf."""
    num_observations: Array
    assumed: Assumptions = None

    @keeps_layout
    def matvec(self, vector: PyTree) -> PyTree:
        def times(block: Factors | Array, leaf: Array) -> Array:
            if isinstance(block, Factors):
                return _product(block.layout, *block.pooled(), leaf)
            return block * leaf

        return jax.tree.map(times, self.blocks, as_vector(vector, self.diagonal()), is_leaf=is_factors)

    @keeps_layout
    def quadratic(self, vector: PyTree) -> Array:
        return optax.tree.vdot(as_vector(vector, self.diagonal()), self.matvec(vector))

    @checks_damping
    @keeps_layout
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        return self.decomposed().solve(vector, damping=damping)

    @keeps_layout
    def to_dense(self) -> Array:
        return dense_of(self.matvec, self.diagonal())

    @keeps_layout
    def diagonal(self) -> PyTree:
        def of_block(block: Factors | Array) -> Array:
            return (
                _outer(block.layout, *map(diagonal_of, block.pooled()))
                if isinstance(block, Factors)
                else block
            )

        return jax.tree.map(of_block, self.blocks, is_leaf=is_factors)

    @keeps_layout
    def trace(self) -> Array:
        return jnp.asarray(optax.tree.sum(self.diagonal()))

    @keeps_layout
    def eigenvalues(self) -> Array:
        return self.decomposed().eigenvalues()

    @checks_damping
    @keeps_layout
    def logdet(self, *, damping: ArrayLike) -> Array:
        return self.decomposed().logdet(damping=damping)

    @checks_damping
    @keeps_layout
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        return self.decomposed().sample(key, damping=damping)

    @keeps_layout
    def decomposed(self) -> EigenKronecker:
        """The same matrix in its eigenbasis."""

        def decompose(block: Factors | Array) -> tuple[Basis | None, Array]:
            if not isinstance(block, Factors):
                return None, block
            (left_values, left), (right_values, right) = next(found), next(found)
            return Basis(block.layout, left, right), _outer(block.layout, left_values, right_values)

        blocks, treedef = jax.tree.flatten(self.blocks, is_leaf=is_factors)
        found = iter(eigh_all([factor for block in blocks if is_factors(block) for factor in block.pooled()]))
        bases, spectrum = zip(*map(decompose, blocks), strict=True)
        return EigenKronecker(bases, jax.tree.unflatten(treedef, spectrum), *self[1:])

    def merged(self, other: "Kronecker") -> "Kronecker":
        return weighted_mean(self, other)

    def _template_for(self, stored: dict[str, Any]) -> "Kronecker":
        """A stored matrix keeps a layer that today's finder would not call one."""

        def as_stored(path: Any, block: Factors | Array) -> Factors | Array:
            names = (jax.tree_util.keystr((key,), simple=True) for key in path)
            kept = functools.reduce(
                lambda node, name: node.get(name, node) if isinstance(node, dict) else node,
                names,
                stored.get("blocks"),
            )
            if is_factors(block) or not (isinstance(kept, dict) and "layout" in kept):
                return block
            terms = ([term[name] for name in sorted(term)] for _, term in sorted(kept["terms"].items()))
            return Factors(kept["layout"], _shapes(tuple(map(tuple, terms))))

        blocks = jax.tree.map_with_path(as_stored, self.blocks, is_leaf=is_factors)
        return with_stored_assumptions(self._replace(blocks=blocks), stored)


def _product(stored: StoredLayout, left: Array | None, right: Array | None, weight: Array) -> Array:
    return Layout.from_stored(stored).product(left, right, weight)


def _outer(layout: StoredLayout, left: Array, right: Array) -> Array:
    return Layout.from_stored(layout).from_matrices(left[:, :, None] * right[:, None, :])


def _shapes(stored: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), stored)

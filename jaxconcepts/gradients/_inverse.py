"""`(F + damping·I)⁻¹` on the gradients of a chunk."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, added
from jaxconcepts._core.numerics import nonzero
from jaxconcepts._network import Gradients, Layer, LayerGradients, Layout, LeafGradients
from jaxconcepts.fisher.estimators import formed_entries, in_bases
from jaxconcepts.matrices import Basis, template_of

ENTRY_ROUNDINGS = 4
"""How many units in the last place a long sum of products is taken to be off by."""
MAX_ERROR = 0.1
"""A form that rounding may have moved by more than this share is lost."""


class Solved(NamedTuple):
    """Some gradients times the inverse, each leaf in the basis in which it best meets other gradients."""

    vectors: list[Array]
    bases: list[Basis | None]

    def inner(self, gradients: Sequence[Gradients]) -> Array:
        """`(E, K, vectors)`."""
        pairs = zip(in_bases(gradients, self.bases), self.vectors, strict=True)
        return added([own.inner(vectors) for own, vectors in pairs])


class LayerwiseInverse:
    """Of a matrix that is diagonal in a rotation of each layer."""

    more_entries = 0

    def __init__(self, matrix: Any, damping: Array, trusts_spectra: bool) -> None:
        self._trusts_spectra = trusts_spectra
        self._bases, self._spectrum = matrix.bases, jax.tree.leaves(matrix.spectrum)
        self._metrics = [1 / (values + jnp.astype(damping, values.dtype)) for values in self._spectrum]

    def entries(self, layer: Layer) -> int:
        return 2 * formed_entries(layer)

    def quadratic(self, gradients: Sequence[Gradients]) -> tuple[Array, Array]:
        """`gᵀ(F + damping·I)⁻¹g` as `(E, K)`, and where the rounding of `F` has destroyed it."""
        return self._form(in_bases(gradients, self._bases))

    def root(self, gradients: Sequence[Gradients]) -> Array:
        """`(E, K, any)`, whose rows have the inner products that the gradients have in the inverse."""
        pairs = zip(in_bases(gradients, self._bases), self._metrics, strict=True)
        roots = [own.root(metric) for own, metric in pairs]
        # A square root of their Gram matrix does as well, and few directions make it small.
        if (count := roots[0].shape[1]) ** 2 < sum(root.shape[-1] for root in roots) or count <= 128:
            return _matrix_root(added([root @ root.mT for root in roots]))
        return jnp.concatenate(roots, -1)

    def solved(self, gradients: Sequence[Gradients]) -> tuple[Solved, Array]:
        """`(E, K, *shape)` for each leaf, and where the rounding of `F` has destroyed them."""
        rotated = in_bases(gradients, self._bases)
        formed, vectors, bases = [own.formed() for own in rotated], [], []
        for own, whole, basis, metric in zip(rotated, formed, self._bases, self._metrics, strict=True):
            vector = LeafGradients(whole.values * metric[None, None])
            # Turning a single row costs less than turning the whole matrix back.
            stays = isinstance(own, LayerGradients) and sum(own.layer.rows) == 1
            if basis is not None and not stays:
                back = jax.tree.map(jnp.matrix_transpose, basis)
                vector = vector.rotated(Layout.from_stored(back.layout), back.left, back.right)
            vectors.append(vector.values)
            bases.append(basis if stays else None)
        return Solved(vectors, bases), self._form(formed)[1]

    def is_destroyed(self) -> Array:
        """Whether rounding outweighs the curvature and the damping along a third of all directions."""
        lost = sum(
            jnp.sum(rounding * m > 1) for rounding, m in zip(self._roundings(), self._metrics, strict=True)
        )
        return jnp.asarray(lost > sum(metric.size for metric in self._metrics) / 3)

    def _form(self, rotated: Sequence[Gradients]) -> tuple[Array, Array]:
        errors = [
            rounding * metric**2 for rounding, metric in zip(self._roundings(), self._metrics, strict=True)
        ]
        value, error = (
            added([own.squared_norms(m) for own, m in zip(rotated, metrics, strict=True)])
            for metrics in (self._metrics, errors)
        )
        return value, error > MAX_ERROR * value

    def _roundings(self) -> list[Array]:
        """A factor's eigenvalues are each uncertain by the last place of its largest."""

        def of_leaf(basis: Basis | None, values: Array) -> Array:
            if basis is None:
                return jnp.zeros_like(values)
            layout = Layout.from_stored(basis.layout)
            matrices = layout.to_matrices(values)
            sides = [axis for axis, vectors in ((1, basis.left), (2, basis.right)) if vectors is not None]
            largest = sum(
                (jnp.max(matrices, axis, keepdims=True) for axis in sides), jnp.zeros_like(matrices)
            )
            if self._trusts_spectra:
                largest *= _is_outer_product(matrices)
            return jnp.finfo(values.dtype).eps * layout.from_matrices(largest)

        return list(map(of_leaf, self._bases, self._spectrum))


class WholeInverse:
    """Of any other matrix, through its `solve` on whole gradients. The methods are `LayerwiseInverse`'s."""

    def __init__(self, matrix: Any, damping: Array) -> None:
        self._matrix, self._damping = matrix, damping
        zeros = jax.tree.map(jnp.zeros_like, template_of(matrix))
        self._treedef = jax.tree.structure(zeros)
        self.more_entries = 4 * optax.tree.size(zeros)
        self._solve: Any = functools.partial(matrix.solve, damping=damping)
        self._diagonal = jax.tree.leaves(matrix.diagonal() if hasattr(matrix, "diagonal") else zeros)
        if hasattr(matrix, "eigenvalues"):  # This factorises a stored matrix once, outside the loop.
            self._solve = jax.linearize(self._solve, zeros)[1]

    def entries(self, layer: Layer) -> int:
        return 0

    def quadratic(self, gradients: Sequence[Gradients]) -> tuple[Array, Array]:
        return self._form(gradients, self._solutions(gradients))

    def root(self, gradients: Sequence[Gradients]) -> Array:
        solved = self._solutions(gradients)
        return _matrix_root(added([a.flat() @ b.flat().mT for a, b in zip(gradients, solved, strict=True)]))

    def solved(self, gradients: Sequence[Gradients]) -> tuple[Solved, Array]:
        solved = self._solutions(gradients)
        return Solved([own.values for own in solved], [None] * len(solved)), self._form(gradients, solved)[1]

    def is_destroyed(self) -> Array:
        """Whether rounding outweighs the curvature and the damping along any direction of a dense matrix."""
        if not hasattr(self._matrix, "cholesky"):
            return jnp.array(False)
        entries = jax.lax.stop_gradient(self._matrix.to_dense())
        shift = jax.lax.stop_gradient(self._damping) - self._rounding() * jnp.abs(jnp.diag(entries))
        return jnp.isnan(jnp.linalg.cholesky(entries + jnp.diag(shift))).any() & jnp.isfinite(entries).all()

    def _solutions(self, gradients: Sequence[Gradients]) -> list[LeafGradients]:
        pairs = zip(gradients, self._diagonal, strict=True)
        vectors: PyTree = jax.tree.unflatten(
            self._treedef, [own.formed().values.astype(d.dtype) for own, d in pairs]
        )
        return list(map(LeafGradients, jax.tree.leaves(jax.vmap(jax.vmap(self._solve))(vectors))))

    def _form(self, gradients: Sequence[Gradients], solved: Sequence[LeafGradients]) -> tuple[Array, Array]:
        value = sum(
            jnp.sum(own.flat() * other.flat(), -1) for own, other in zip(gradients, solved, strict=True)
        )
        # An entry of F is off by a few roundings of the geometric mean of its two diagonal entries.
        error = sum(own.squared_norms(diagonal) for own, diagonal in zip(solved, self._diagonal, strict=True))
        return jnp.asarray(value), self._rounding() * jnp.asarray(error) > MAX_ERROR * value

    def _rounding(self) -> float:
        return ENTRY_ROUNDINGS * float(jnp.finfo(self._diagonal[0].dtype).eps)


def inverse_of(
    matrix: Any, damping: Array, *, trusts_spectra: bool = False
) -> LayerwiseInverse | WholeInverse:
    """`trusts_spectra` takes EKFAC's as exact, which it is in its basis, however rounding has turned that."""
    if hasattr(matrix, "decomposed"):
        return LayerwiseInverse(matrix.decomposed(), damping, trusts_spectra)
    return WholeInverse(matrix, damping)


def _is_outer_product(spectra: Array) -> Array:
    """For each block, whether its spectrum is that of two factors, and not one that was measured."""
    shares = spectra / nonzero(jnp.sum(spectra, (1, 2), keepdims=True))
    products = jnp.sum(shares, 1, keepdims=True) * jnp.sum(shares, 2, keepdims=True)
    return jnp.all(jnp.isclose(shares, products, 1e-3, 1e-20), (1, 2), keepdims=True)


def _matrix_root(covariance: Array) -> Array:
    values, vectors = jnp.linalg.eigh(covariance)
    return vectors * jnp.sqrt(jnp.maximum(values, 0))[..., None, :]

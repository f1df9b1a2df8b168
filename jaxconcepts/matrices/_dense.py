"""A matrix with every entry stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxconcepts._core import Array, ArrayLike, PyTree, precise
from jaxconcepts.matrices._merge import Assumptions, weighted_mean, with_stored_assumptions
from jaxconcepts.matrices._vectors import as_vector, checks_damping


class Dense(NamedTuple):
    """A `StoredMatrix` of P² numbers."""

    entries: Array
    """`(P, P)`, in `ravel_pytree` order."""
    template: PyTree
    """Zeros shaped like the parameters."""
    num_observations: Array
    assumed: Assumptions = None

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(as_vector(vector, self.template))
        return unravel((self.entries @ flat).astype(flat.dtype))

    @precise()
    def quadratic(self, vector: PyTree) -> Array:
        return optax.tree.vdot(as_vector(vector, self.template), self.matvec(vector))

    @checks_damping
    @precise()
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        flat, unravel = ravel_pytree(as_vector(vector, self.template))
        return unravel(cho_solve((self.cholesky(damping), True), flat).astype(flat.dtype))

    def to_dense(self) -> Array:
        return jnp.asarray(self.entries)

    @precise()
    def diagonal(self) -> PyTree:
        return ravel_pytree(self.template)[1](jnp.diag(self.entries))

    @precise()
    def trace(self) -> Array:
        return jnp.trace(self.entries)

    @precise()
    def eigenvalues(self) -> Array:
        values = jnp.linalg.eigvalsh(self.entries)
        return jnp.where(_is_rounding(values), 0, values)

    @checks_damping
    @precise()
    def logdet(self, *, damping: ArrayLike) -> Array:
        return 2 * jnp.sum(jnp.log(jnp.diag(self.cholesky(damping))))

    @checks_damping
    @precise()
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        noise = jax.random.normal(key, self.entries.shape[:1], self.entries.dtype)
        draw = solve_triangular(self.cholesky(damping), noise, lower=True, trans="T")
        return ravel_pytree(self.template)[1](draw)

    def scaled(self, factor: Array) -> "Dense":
        return self._replace(entries=factor * self.entries)

    def merged(self, other: "Dense") -> "Dense":
        return weighted_mean(self, other)

    @precise()
    def cholesky(self, damping: ArrayLike) -> Array:
        """The lower triangular `L` with `L Lᵀ = F + damping·I`, or NaN if there is none."""
        return damped_root(self.entries, damping, jnp.linalg.cholesky)

    def _template_for(self, stored: dict[str, Any]) -> "Dense":
        return with_stored_assumptions(self, stored)


def damped_root(entries: Array, damping: ArrayLike, factorise: Callable[[Array], Array]) -> Array:
    damping = jnp.asarray(damping, entries.dtype)
    plain = factorise(entries + damping * jnp.eye(len(entries), dtype=damping.dtype))

    def repaired() -> Array:
        # Rounding can leave a singular F with negative eigenvalues that outweigh a small damping.
        values, vectors = jnp.linalg.eigh(entries)
        roots = jnp.sqrt(jnp.where(_is_rounding(values), 0, values) + damping)
        upper = jnp.linalg.qr(roots[:, None] * vectors.T, mode="r")
        return upper.T * jnp.sign(jnp.diag(upper))[None]

    return jax.lax.cond(jnp.isnan(plain).any() & (damping > 0), repaired, lambda: plain)


def _is_rounding(eigenvalues: Array) -> Array:
    """Negative by rounding alone. The observed information can be so in earnest, away from an optimum."""
    noise = jnp.finfo(eigenvalues.dtype).eps ** 0.5 * jnp.max(eigenvalues, initial=0)
    return (eigenvalues < 0) & (eigenvalues >= -noise)

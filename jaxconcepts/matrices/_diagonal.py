"""A matrix with only its diagonal stored."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, ArrayLike, PyTree
from jaxconcepts.matrices._merge import Assumptions, weighted_mean, with_stored_assumptions
from jaxconcepts.matrices._vectors import as_vector, check_dense_size, checks_damping, keeps_layout


class Diagonal(NamedTuple):
    """A `StoredMatrix` of P numbers."""

    entries: PyTree
    """Shaped like the parameters."""
    num_observations: Array
    assumed: Assumptions = None

    @property
    def bases(self) -> tuple[None, ...]:
        """As for an `EigenKronecker` without layers. So is `spectrum`."""
        return (None,) * len(jax.tree.leaves(self.entries))

    @property
    def spectrum(self) -> PyTree:
        return self.entries

    @keeps_layout
    def matvec(self, vector: PyTree) -> PyTree:
        return jax.tree.map(jnp.multiply, self.entries, as_vector(vector, self.entries))

    @keeps_layout
    def quadratic(self, vector: PyTree) -> Array:
        return optax.tree.vdot(as_vector(vector, self.entries), self.matvec(vector))

    @checks_damping
    @keeps_layout
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        return jax.tree.map(jnp.divide, as_vector(vector, self.entries), self._plus(damping))

    @keeps_layout
    def to_dense(self) -> Array:
        check_dense_size(self.entries)
        return jnp.diag(self.eigenvalues())

    def diagonal(self) -> PyTree:
        return jax.tree.map(jnp.asarray, self.entries)

    @keeps_layout
    def trace(self) -> Array:
        return jnp.asarray(optax.tree.sum(self.entries))

    @keeps_layout
    def eigenvalues(self) -> Array:
        return ravel_pytree(self.entries)[0]

    @checks_damping
    @keeps_layout
    def logdet(self, *, damping: ArrayLike) -> Array:
        return jnp.asarray(optax.tree.sum(jax.tree.map(jnp.log, self._plus(damping))))

    @checks_damping
    @keeps_layout
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        noise = optax.tree.random_like(key, self.entries)
        return jax.tree.map(lambda draw, precision: draw / jnp.sqrt(precision), noise, self._plus(damping))

    def scaled(self, factor: Array) -> "Diagonal":
        return self._replace(entries=optax.tree.scale(factor, self.entries))

    def merged(self, other: "Diagonal") -> "Diagonal":
        return weighted_mean(self, other)

    def decomposed(self) -> "Diagonal":
        return self

    def from_eigenbasis(self, vector: PyTree) -> PyTree:
        return vector

    def _template_for(self, stored: dict[str, Any]) -> "Diagonal":
        return with_stored_assumptions(self, stored)

    def _plus(self, damping: ArrayLike) -> PyTree:
        return jax.tree.map(lambda entries: entries + jnp.asarray(damping, entries.dtype), self.entries)

"""A matrix with only its diagonal stored."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, ArrayLike, PyTree
from jaxconcepts.matrices._merge import Assumptions, weighted_mean, with_stored_assumptions
from jaxconcepts.matrices._vectors import algebra, as_vector, check_dense_size, damped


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

    @algebra
    def matvec(self, vector: PyTree) -> PyTree:
        return jax.tree.map(jnp.multiply, self.entries, as_vector(vector, self.entries))

    @algebra
    def quadratic(self, vector: PyTree) -> Array:
        return optax.tree.vdot(as_vector(vector, self.entries), self.matvec(vector))

    @damped
    @algebra
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        return jax.tree.map(jnp.divide, as_vector(vector, self.entries), self._plus(damping))

    @algebra
    def to_dense(self) -> Array:
        check_dense_size(self.entries)
        return jnp.diag(self.eigenvalues())

    def diagonal(self) -> PyTree:
        return jax.tree.map(jnp.asarray, self.entries)

    @algebra
    def trace(self) -> Array:
        return jnp.asarray(optax.tree.sum(self.entries))

    @algebra
    def eigenvalues(self) -> Array:
        return ravel_pytree(self.entries)[0]

    @damped
    @algebra
    def logdet(self, *, damping: ArrayLike) -> Array:
        return jnp.asarray(optax.tree.sum(jax.tree.map(jnp.log, self._plus(damping))))

    @damped
    @algebra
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

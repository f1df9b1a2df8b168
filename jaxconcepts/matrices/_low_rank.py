"""A matrix held as its few rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import cho_solve

from jaxconcepts._core import Array, ArrayLike, PyTree, check_like, precise
from jaxconcepts.matrices._dense import Dense, damped_root
from jaxconcepts.matrices._inverse import root_of
from jaxconcepts.matrices._merge import Assumptions, joint_assumptions, shares, with_stored_assumptions
from jaxconcepts.matrices._vectors import as_vector, check_dense_size, checks_damping


class LowRank(NamedTuple):
    """A `StoredMatrix` `RᵀR` of few rows `R`, which solves through their Gram matrix `R Rᵀ`."""

    rows: PyTree
    """Like the parameters, with a leading axis of rows."""
    num_observations: Array
    assumed: Assumptions = None

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        return self.combine(self.project(vector))

    @precise()
    def quadratic(self, vector: PyTree) -> Array:
        return jnp.sum(self.project(vector) ** 2)

    @checks_damping
    @precise()
    def solve(self, vector: PyTree, *, damping: ArrayLike) -> PyTree:
        if self._spare() <= 0:
            return self._dense().solve(vector, damping=damping)
        # The solves below must be substitutions: with an explicit inverse, the cancellation leaves noise.
        vector, factor = (
            as_vector(vector, self.diagonal()),
            damped_root(self.gram().entries, damping, root_of),
        )

        def woodbury(vector: PyTree) -> PyTree:
            explained = self.combine(cho_solve((factor, True), self.project(vector)))
            return optax.tree.scale(1 / jnp.asarray(damping, factor.dtype), optax.tree.sub(vector, explained))

        # Along the rows that difference cancels, and one refinement brings the digits back.
        first = woodbury(vector)
        residual = optax.tree.sub(vector, optax.tree.add_scale(self.matvec(first), damping, first))
        return optax.tree.add(first, woodbury(residual))

    @precise()
    def to_dense(self) -> Array:
        check_dense_size(self.diagonal())
        flat = jnp.concatenate(self._flat(), axis=1)
        return flat.T @ flat

    @precise()
    def diagonal(self) -> PyTree:
        return self._shaped([jnp.sum(rows**2, axis=0) for rows in self._flat()])

    @precise()
    def trace(self) -> Array:
        return jnp.asarray(optax.tree.sum(self.diagonal()))

    @precise()
    def eigenvalues(self) -> Array:
        if self._spare() <= 0:
            return self._dense().eigenvalues()
        return jnp.pad(self.gram().eigenvalues(), (0, self._spare()))

    @checks_damping
    @precise()
    def logdet(self, *, damping: ArrayLike) -> Array:
        if self._spare() <= 0:
            return self._dense().logdet(damping=damping)
        return self.gram().logdet(damping=damping) + self._spare() * jnp.log(jnp.asarray(damping))

    @checks_damping
    @precise()
    def sample(self, key: Array, *, damping: ArrayLike) -> PyTree:
        # Their sum has the covariance F + damping·I, which the solve inverts twice.
        template = self.diagonal()
        along_rows, everywhere = optax.tree.random_like(key, (self.project(template), template))
        noise = optax.tree.add_scale(self.combine(along_rows), jnp.sqrt(jnp.asarray(damping)), everywhere)
        return self.solve(noise, damping=damping)

    def scaled(self, factor: Array) -> "LowRank":
        return self._replace(rows=optax.tree.scale(factor**0.5, self.rows))

    @precise()
    def merged(self, other: "LowRank") -> "LowRank":
        check_like("b's params", other.diagonal(), "a", self.diagonal())
        first, second, total = shares(self, other)
        rows = jax.tree.map(
            lambda a, b: jnp.concatenate([first**0.5 * a, second**0.5 * b]), self.rows, other.rows
        )
        return LowRank(rows, total, joint_assumptions(self, other))

    @precise()
    def project(self, vector: PyTree) -> Array:
        """`R v`."""
        leaves = jax.tree.leaves(as_vector(vector, self.diagonal()))
        return jnp.asarray(sum(rows @ leaf.ravel() for rows, leaf in zip(self._flat(), leaves, strict=True)))

    @precise()
    def combine(self, coefficients: Array) -> PyTree:
        """`Rᵀ c`."""
        return self._shaped([coefficients @ rows for rows in self._flat()])

    @precise()
    def gram(self) -> Dense:
        """`R Rᵀ`."""
        entries = jnp.asarray(sum(rows @ rows.T for rows in self._flat()))
        return Dense(entries, jnp.zeros_like(entries[0]), self.num_observations)

    def _flat(self) -> list[Array]:
        """Every method reads the rows in this one shape, or XLA would make them once for each."""
        return [jax.vmap(jnp.ravel)(rows) for rows in jax.tree.leaves(self.rows)]

    def _shaped(self, parts: list[Array]) -> PyTree:
        remaining = iter(parts)
        return jax.tree.map(lambda rows: next(remaining).reshape(rows.shape[1:]), self.rows)

    def _spare(self) -> int:
        """How many more parameters there are than rows."""
        return sum(rows.shape[1] for rows in self._flat()) - len(self._flat()[0])

    def _dense(self) -> Dense:
        return Dense(self.to_dense(), optax.tree.zeros_like(self.diagonal()), self.num_observations)

    def _template_for(self, stored: dict[str, Any]) -> "LowRank":
        count = len(jax.tree.leaves(stored["rows"])[0])
        rows = jax.tree.map(
            lambda rows: jax.ShapeDtypeStruct((count, *rows.shape[1:]), rows.dtype), self.rows
        )
        return with_stored_assumptions(self._replace(rows=rows), stored)

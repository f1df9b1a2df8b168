"""A matrix as products with vectors."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    ArrayLike,
    PyTree,
    added,
    check_count,
    check_like,
    in_range,
    is_concrete,
    jaxprs,
    precise,
)
from jaxconcepts.matrices._merge import shares
from jaxconcepts.matrices._solve import MAX_SOLVE_STEPS, solve_or_nan
from jaxconcepts.matrices._vectors import as_vector, checks_damping, dense_of


class Operator(NamedTuple):
    """A `Matrix` that keeps only a function's trace and the arrays that it read, as they were then."""

    products: tuple[jaxprs.Traced, ...]
    """For each batch behind it, `v ↦ F v`."""
    weights: tuple[Array, ...]
    """The batches' shares of the observations."""
    num_observations: Array

    @classmethod
    def of(cls, matvec: Callable[[PyTree], PyTree], template: PyTree, num_observations: Array) -> "Operator":
        """The operator of a symmetric linear function of pytrees like `template`."""
        traced = jax.tree.map(jnp.asarray, jaxprs.trace(matvec, template))
        return cls((traced,), (jnp.ones_like(num_observations),), num_observations)

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        vector = as_vector(vector, template := self.template())
        narrowed = optax.tree.cast_like(vector, template)
        parts = [
            optax.tree.scale(w, product(narrowed))
            for w, product in zip(self.weights, self.products, strict=True)
        ]
        return optax.tree.cast_like(added(parts), vector)

    @precise()
    def quadratic(self, vector: PyTree) -> Array:
        product = self.matvec(vector)
        return jnp.asarray(optax.tree.vdot(as_vector(vector, product), product))

    @checks_damping
    def solve(
        self,
        vector: PyTree,
        *,
        damping: ArrayLike,
        tolerance: float | None = None,
        max_steps: int = MAX_SOLVE_STEPS,
    ) -> PyTree:
        """`(F + damping·I)⁻¹ v` by conjugate gradients. If they do not converge, it is NaN and warns.

        Args:
            vector: `v`.
            damping: At least 0.
            tolerance: The largest residual to accept, relative to `‖v‖`. The default is the square root
                of the rounding error: 3e-4 in float32, 1e-8 in float64. The iteration aims 100 times lower.
            max_steps: How many products with `F` it may take.
        """
        check_count("max_steps", max_steps)
        accepted = None if tolerance is None else in_range("tolerance", tolerance)
        solution, residual, failed = self._solve(vector, damping, accepted, max_steps)
        if is_concrete(failed) and failed:
            warnings.warn(
                f"conjugate gradients did not converge (relative residual {residual:.1e}), so the result "
                "is NaN; raise damping, max_steps or tolerance, or use float64",
                RuntimeWarning,
                stacklevel=3,
            )
        return solution

    @precise()
    def to_dense(self) -> Array:
        return dense_of(self._linear(self.template()), self.template(), columns_at_once=None)

    def template(self) -> PyTree:
        """Zeros shaped like the parameters."""
        product = self.products[0]
        return product.results.filled([jnp.zeros(aval.shape, aval.dtype) for aval in product.types])

    def merged(self, other: "Operator") -> "Operator":
        check_like("b's params", jax.eval_shape(other.template), "a", jax.eval_shape(self.template))
        first, second, total = shares(self, other)
        weights = (
            *(first * weight for weight in self.weights),
            *(second * weight for weight in other.weights),
        )
        return Operator(self.products + other.products, weights, total)

    @precise()
    def _solve(
        self, vector: PyTree, damping: Any, tolerance: Any, max_steps: int
    ) -> tuple[PyTree, Array, Array]:
        vector = as_vector(vector, self.template())
        return solve_or_nan(self._linear(vector), vector, damping, tolerance, max_steps)

    def _linear(self, like: PyTree) -> Callable[[PyTree], PyTree]:
        """`matvec` for a loop: whatever does not depend on the vector, such as a forward pass, runs once."""
        return jax.linearize(self.matvec, like)[1]

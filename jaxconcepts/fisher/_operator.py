"""The Fisher matrix as products with vectors, from the model and the batch themselves."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from jaxconcepts._core import (
    Array,
    ArrayLike,
    PyTree,
    check_count,
    in_range,
    is_concrete,
    precise,
    thaw,
    with_auto_axes,
)
from jaxconcepts.fisher._matrix import as_vector, damped
from jaxconcepts.fisher._problem import pose
from jaxconcepts.fisher._product import MAX_SOLVE_STEPS, Product


class Operator(NamedTuple):
    """A `Matrix` that stores nothing but its arguments. A product costs less than two gradients."""

    parts: tuple[PyTree, ...]
    """For each batch behind it, the arguments of `fisher.operator`."""
    num_observations: Array

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        return self._apply(lambda product, vector: product(as_vector(vector, product.template)), vector)

    @precise()
    def quadratic(self, vector: PyTree) -> Array:
        product = self.matvec(vector)
        return optax.tree.vdot(as_vector(vector, product), product)

    @damped
    def solve(
        self,
        vector: PyTree,
        *,
        damping: ArrayLike,
        tolerance: float | None = None,
        max_steps: int = MAX_SOLVE_STEPS,
    ) -> PyTree:
        """`(F + damping·I)⁻¹ v` by conjugate gradients, or NaN if they do not converge.

        Args:
            vector: `v`.
            damping: At least 0.
            tolerance: The largest residual to accept, relative to `‖v‖`. The default is the square root
                of the rounding error: 3e-4 in float32, 1e-8 in float64. The iteration aims 100 times lower.
            max_steps: How many products with `F` it may take.
        """
        check_count("max_steps", max_steps)
        tolerance = None if tolerance is None else in_range("tolerance", tolerance)  # type: ignore[assignment]
        solution, residual, failed = self._solve(vector, damping, tolerance, max_steps)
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
        return self._apply(Product.to_dense)

    def template(self) -> PyTree:
        """Arrays shaped like the parameters."""
        return self.parts[0][2]

    @precise()
    def _solve(
        self, vector: PyTree, damping: ArrayLike, tolerance: float | None, max_steps: int
    ) -> tuple[PyTree, Array, Array]:
        def solve(product: Product, vector: PyTree, *options: Any) -> PyTree:
            return product.solve(as_vector(vector, product.template), *options)

        return self._apply(solve, vector, damping, tolerance, max_steps)

    def _apply(self, function: Callable[..., Any], *args: PyTree) -> Any:
        def run(parts: PyTree, *args: PyTree) -> Any:
            return function(Product([pose(*part) for part in thaw(parts)]), *args)

        return with_auto_axes(run, self.parts, *args)

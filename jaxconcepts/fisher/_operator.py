"""The Fisher matrix as products with vectors, from the model and the batch themselves."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts import _batch, _sharding
from jaxconcepts._checks import check_count
from jaxconcepts._compile import is_concrete
from jaxconcepts._options import in_range
from jaxconcepts._types import Array, ArrayLike, PyTree
from jaxconcepts.fisher._matrix import as_vector, damped, dense_of, divide, nan_where, precise
from jaxconcepts.fisher._problem import Examples, Problem, pose, weighted
from jaxconcepts.fisher._sweep import CHUNK_ENTRIES

Product: TypeAlias = Callable[[PyTree], PyTree]

_MAX_STEPS = 10_000


class Operator(NamedTuple):
    """A `Matrix` that stores nothing but its arguments. A product costs less than two gradients."""

    parts: tuple[PyTree, ...]
    """For each batch behind it, the arguments of `fisher.operator`."""
    num_observations: Array

    @precise()
    def matvec(self, vector: PyTree) -> PyTree:
        return self._apply(lambda product, params, vector: product(as_vector(vector, params)), vector)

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
        max_steps: int = _MAX_STEPS,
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
        return self._apply(functools.partial(dense_of, columns_at_once=8))

    def template(self) -> PyTree:
        """Arrays shaped like the parameters."""
        return self.parts[0][2]

    @precise()
    def _solve(
        self, vector: PyTree, damping: ArrayLike, tolerance: float | None, max_steps: int
    ) -> tuple[PyTree, Array, Array]:
        def solve(product: Product, params: PyTree, vector: PyTree, *options: Any) -> PyTree:
            return solved(product, as_vector(vector, params), *options)

        return self._apply(solve, vector, damping, tolerance, max_steps)

    def _apply(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """`function(product, params, *args)`, where `product` multiplies by this matrix."""

        def run(parts: PyTree, *args: PyTree) -> PyTree:
            problems = [pose(*part) for part in parts]
            products = [total_product(problem) for problem in problems]
            axis_name = problems[0].options.axis_name
            weight = sum(jnp.sum(problem.examples.weights) for problem in problems)

            def product(vector: PyTree) -> PyTree:
                total = functools.reduce(optax.tree.add, [part(vector) for part in products])
                return divide(*_sharding.psum((total, weight), axis_name))

            shapes = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in problems[0].leaves]
            return function(product, problems[0].treedef.unflatten(shapes), *args)

        return _sharding.with_auto_axes(run, self.parts, *args)


def solved(
    product: Product,
    vector: PyTree,
    damping: Array,
    tolerance: float | None = None,
    max_steps: int = _MAX_STEPS,
) -> tuple[PyTree, Array, Array]:
    """The solution or NaN, its true relative residual, and whether that is too large."""
    accepted = jnp.finfo(ravel_pytree(vector)[0].dtype).eps ** 0.5 if tolerance is None else tolerance
    solution, residual = conjugate_gradients(product, vector, damping, accepted / 100, max_steps)
    failed = ~(residual <= accepted)
    return nan_where(failed, solution), residual, failed


def conjugate_gradients(
    product: Product, vector: PyTree, damping: Array, tolerance: Any, max_steps: Any
) -> tuple[PyTree, Array]:
    """The last iterate, and its true relative residual."""
    flat, unravel = ravel_pytree(vector)

    def system(x: Array) -> Array:
        return ravel_pytree(product(unravel(x)))[0] + jnp.astype(damping, x.dtype) * x

    # The iteration squares its vectors, which would overflow or vanish at extreme scales.
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(flat)))
    target = divide(flat, scale)
    x, _ = jax.scipy.sparse.linalg.cg(
        system, target, tol=tolerance, maxiter=jnp.minimum(max_steps, 20 * flat.size)
    )
    return unravel(scale * x), divide(jnp.linalg.norm(system(x) - target), jnp.linalg.norm(target))


def total_product(problem: Problem) -> Product:
    """The product with this device's sum over observations. Examples that may interact stay together."""

    def linearised(examples: Examples) -> Callable[[list[Array]], list[Array]]:
        outputs, pushforward, pullback = linearise(problem, examples.inputs)
        return lambda tangents: pullback(_in_output_space(problem, examples, outputs, pushforward(tangents)))

    size, chunk_size = len(problem.examples.weights), problem.options.chunk_size
    if chunk_size is None:
        chunk_size = CHUNK_ENTRIES * size // max(problem.batched.entries, 1)
    if chunk_size >= size or not problem.independent:
        on_leaves = linearised(problem.usable(problem.examples))
    else:

        def on_leaves(tangents: list[Array]) -> list[Array]:
            def of_chunk(chunk: Examples, fresh: Array) -> list[Array]:
                return linearised(problem.usable(chunk, fresh))(tangents)

            return _sharding.sum_over_chunks(of_chunk, problem.examples, chunk_size)

    def product(vector: PyTree) -> PyTree:
        given = jax.tree.leaves(vector)
        tangents = _sharding.varying_like(optax.tree.cast_like(given, problem.leaves), problem.leaves)
        return problem.treedef.unflatten(optax.tree.cast_like(on_leaves(tangents), given))

    return product


def linearise(
    problem: Problem, inputs: PyTree
) -> tuple[Array, Callable[[list[Array]], Array], Callable[[Array], list[Array]]]:
    """The outputs, `v ↦ J v` and `u ↦ Jᵀ u`."""
    outputs, pullback = jax.vjp(lambda leaves: problem.on_examples(leaves, inputs), problem.leaves)
    # Reversing the reverse pass gives J v also for a model that has no forward mode.
    _, pushforward = jax.vjp(pullback, jnp.zeros_like(outputs))
    return outputs, lambda tangents: pushforward((tangents,))[0], lambda cotangent: pullback(cotangent)[0]


def _in_output_space(problem: Problem, examples: Examples, outputs: Array, tangent: Array) -> Array:
    if problem.options.kind == "exact":
        return weighted(examples.weights, problem.likelihood.fisher_matvec(outputs, tangent))

    def project(index: Array) -> Array:
        direction = problem.direction(examples, outputs, index)
        along = jnp.sum(direction * tangent, axis=tuple(range(1, outputs.ndim)))
        return direction * _batch.align(along, outputs.ndim)

    return _sharding.sum_over_steps(project, problem.num_directions)

"""Products with the Fisher matrix by differentiating the model, and solves by conjugate gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import (
    Array,
    PyTree,
    align,
    divide,
    nan_where,
    psum,
    sum_over_chunks,
    sum_over_steps,
    varying_like,
)
from jaxconcepts.fisher._matrix import dense_of
from jaxconcepts.fisher._problem import Examples, Problem, weighted
from jaxconcepts.fisher._sweep import CHUNK_ENTRIES

MAX_SOLVE_STEPS = 10_000


class Product:
    """`v ↦ F v` for the batches of some problems together, within one trace."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.template = problems[0].template()
        self._axis_name = problems[0].options.axis_name
        self._parts = [_total_product(problem) for problem in problems]
        self._weight = sum(jnp.sum(problem.examples.weights) for problem in problems)

    def __call__(self, vector: PyTree) -> PyTree:
        total = functools.reduce(optax.tree.add, [part(vector) for part in self._parts])
        return divide(*psum((total, self._weight), self._axis_name))

    def to_dense(self) -> Array:
        return dense_of(self, self.template, columns_at_once=None)

    def solve(
        self, vector: PyTree, damping: Array, tolerance: float | None = None, max_steps: int = MAX_SOLVE_STEPS
    ) -> tuple[PyTree, Array, Array]:
        """The solution or NaN, its true relative residual, and whether that is too large."""
        accepted = jnp.finfo(ravel_pytree(vector)[0].dtype).eps ** 0.5 if tolerance is None else tolerance
        solution, residual = self.iterate(vector, damping, accepted / 100, max_steps)
        failed = ~(residual <= accepted)
        return nan_where(failed, solution), residual, failed

    def iterate(self, vector: PyTree, damping: Array, tolerance: Any, max_steps: Any) -> tuple[PyTree, Array]:
        """The last iterate of conjugate gradients, and its true relative residual."""
        flat, unravel = ravel_pytree(vector)

        def system(x: Array) -> Array:
            return ravel_pytree(self(unravel(x)))[0] + jnp.astype(damping, x.dtype) * x

        # The iteration squares its vectors, which would overflow or vanish at extreme scales.
        scale = jax.lax.stop_gradient(jnp.max(jnp.abs(flat)))
        target = divide(flat, scale)
        steps = jnp.minimum(max_steps, 20 * flat.size)
        solve = functools.partial(_conjugate_gradients, tolerance=tolerance, max_steps=steps)
        # `custom_linear_solve`, and with it JAX's own `cg`, fails the type checks of `shard_map`.
        if self._axis_name is None:
            x = jax.lax.custom_linear_solve(system, target, solve, symmetric=True)
        else:
            x = solve(system, target)
        return unravel(scale * x), divide(jnp.linalg.norm(system(x) - target), jnp.linalg.norm(target))


def _conjugate_gradients(
    system: Callable[[Array], Array], target: Array, tolerance: Any, max_steps: Array
) -> Array:
    def unconverged(state: tuple[Array, ...]) -> Array:
        _, residual, _, step = state
        return (residual @ residual > tolerance**2 * (target @ target)) & (step < max_steps)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, step = state
        pushed, square = system(direction), residual @ residual
        length = square / (direction @ pushed)
        residual -= length * pushed
        return x + length * direction, residual, residual + residual @ residual / square * direction, step + 1

    start: tuple[Array, ...] = jnp.zeros_like(target), target, target, jnp.zeros((), int)
    return jax.lax.while_loop(unconverged, advance, start)[0]


def _total_product(problem: Problem) -> Callable[[PyTree], PyTree]:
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

            return sum_over_chunks(of_chunk, problem.examples, chunk_size)

    def product(vector: PyTree) -> PyTree:
        given = jax.tree.leaves(vector)
        tangents = varying_like(optax.tree.cast_like(given, problem.leaves), problem.leaves)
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
        return direction * align(along, outputs.ndim)

    return sum_over_steps(project, problem.num_directions)

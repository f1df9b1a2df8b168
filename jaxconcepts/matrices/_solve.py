"""Conjugate gradients on pytrees."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, divide, nan_where

MAX_SOLVE_STEPS = 10_000


def solve_or_nan(
    matvec: Callable[[PyTree], PyTree],
    vector: PyTree,
    damping: Array,
    tolerance: float | None = None,
    max_steps: Any = MAX_SOLVE_STEPS,
) -> tuple[PyTree, Array, Array]:
    """`(F + damping·I)⁻¹ v` or NaN, its true relative residual, and whether that is too large."""
    accepted = (
        jnp.finfo(jnp.result_type(*jax.tree.leaves(vector))).eps ** 0.5 if tolerance is None else tolerance
    )
    solution, residual = conjugate_gradients(matvec, vector, damping, accepted / 100, max_steps)
    failed = ~(residual <= accepted)
    return nan_where(failed, solution), residual, failed


def conjugate_gradients(
    matvec: Callable[[PyTree], PyTree], vector: PyTree, damping: Array, tolerance: Any, max_steps: Any
) -> tuple[PyTree, Array]:
    """The last iterate towards `(F + damping·I)⁻¹ v`, and its true relative residual."""

    def system(x: PyTree) -> PyTree:
        return jax.tree.map(lambda pushed, own: pushed + jnp.astype(damping, own.dtype) * own, matvec(x), x)

    # The iteration squares its vectors, which would overflow or vanish at extreme scales.
    largest = [jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(vector)]
    scale = jax.lax.stop_gradient(jnp.max(jnp.stack(largest)))
    target = divide(vector, scale)
    steps = jnp.minimum(max_steps, min(20 * optax.tree.size(vector), jnp.iinfo(jnp.int32).max))
    iterate = functools.partial(_iterate, tolerance=tolerance, max_steps=steps)
    # `custom_linear_solve`, and with it JAX's own `cg`, fails the type checks of `shard_map`.
    if jax.sharding.get_abstract_mesh().manual_axes:
        x = iterate(system, target)
    else:
        x = jax.lax.custom_linear_solve(system, target, iterate, symmetric=True)
    residual = divide(optax.tree.norm(optax.tree.sub(system(x), target)), optax.tree.norm(target))
    return jax.tree.map(lambda leaf: scale.astype(leaf.dtype) * leaf, x), residual


def _iterate(system: Callable[[PyTree], PyTree], target: PyTree, tolerance: Any, max_steps: Array) -> PyTree:
    dot, add_scale = optax.tree.vdot, optax.tree.add_scale

    def unconverged(state: tuple[PyTree, ...]) -> Array:
        _, residual, _, step = state
        return (dot(residual, residual) > tolerance**2 * dot(target, target)) & (step < max_steps)

    def advance(state: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        x, residual, direction, step = state
        pushed, square = system(direction), dot(residual, residual)
        length = square / dot(direction, pushed)
        residual = add_scale(residual, -length, pushed)
        following = add_scale(residual, dot(residual, residual) / square, direction)
        return optax.tree.cast_like((add_scale(x, length, direction), residual, following, step + 1), state)

    start: tuple[PyTree, ...] = optax.tree.zeros_like(target), target, target, jnp.zeros((), int)
    return jax.lax.while_loop(unconverged, advance, start)[0]

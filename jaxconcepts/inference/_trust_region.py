"""Fisher scoring within a trust region, scaled as in Moré's Levenberg-Marquardt method."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxconcepts._core import Array
from jaxconcepts.inference._linear_algebra import norm
from jaxconcepts.inference._problem import Point, Problem

_PATIENCE = 10


class Search(NamedTuple):
    """The region is `‖scale·step‖ ≤ radius`. `idle` counts the steps since the `least` decrement."""

    point: Point
    scale: Array
    radius: Array
    least: Array
    idle: Array
    steps: Array
    converged: Array
    done: Array


def minimize(problem: Problem, max_steps: int | Array, tolerance: float | Array) -> Search:
    """Step until the scoring step is within `tolerance` standard errors, or rounding stops all progress."""

    def step(search: Search) -> Search:
        point = search.point
        move = _constrained_step(point, search.scale, search.radius)
        trial = problem.at(point.params + move)
        ratio = _gain_ratio(point, trial)
        # The step that meets the tolerance is still taken: it often doubles the digits.
        close = point.decrement <= jnp.maximum(tolerance * problem.unit(point), point.residual_noise)

        stuck = jnp.all(trial.params == point.params) | ~jnp.all(jnp.isfinite(move))
        point = jax.tree.map(lambda new, old: jnp.where(ratio > 1e-4, new, old), trial, point)

        # A scale that never shrinks keeps a parameter from running off to where it has no effect.
        scale = jnp.maximum(search.scale, point.scale)
        length = norm(search.scale * move)
        radius = jnp.where(ratio > 0.75, jnp.maximum(search.radius, 2 * length), search.radius)
        # The last step is measured anew, lest a leap in the scale leave the region no room at all.
        radius = jnp.maximum(jnp.where(ratio >= 0.25, radius, 0), norm(scale * move) / 4)

        idle = jnp.where(point.decrement < search.least, 0, search.idle + 1)
        near = point.decrement <= jnp.maximum(
            problem.eps**0.25 * problem.unit(point), 100 * point.residual_noise
        )
        converged = jnp.isfinite(point.loss) & (close | (near & (stuck | (idle >= _PATIENCE))))
        least = jnp.minimum(search.least, point.decrement)
        return Search(point, scale, radius, least, idle, search.steps + 1, converged, converged | stuck)

    point = problem.at(problem.start)
    size = norm(point.scale * point.params)
    zero, no = jnp.zeros((), jnp.int32), jnp.array(False)
    radius = jnp.where(size > 0, size, math.inf)
    search = Search(point, point.scale, radius, point.decrement, zero, zero, no, ~jnp.isfinite(point.loss))
    return jax.lax.while_loop(lambda search: ~search.done & (search.steps < max_steps), step, search)


def _gain_ratio(point: Point, trial: Point) -> Array:
    """The fall in the loss over the fall that the quadratic model promised, or −1 for an unusable trial."""
    move = trial.params - point.params
    change = point.root @ (point.scale * move)
    promised = -change @ (point.residual + change / 2)

    # Near the optimum the losses differ by less than their rounding, but the gradients still tell.
    subtracted, integrated = point.loss - trial.loss, -(point.gradient + trial.gradient) @ move / 2
    fall = jnp.where(jnp.abs(subtracted - integrated) <= point.loss_noise, integrated, subtracted)
    usable = jnp.isfinite(trial.loss) & jnp.isfinite(trial.decrement) & (promised > 0)
    return jnp.where(usable, fall / promised, -1)


def _constrained_step(point: Point, scale: Array, radius: Array) -> Array:
    """The quadratic model's best step with `‖scale·step‖` at most about `radius`.

    It solves `(F + λ·scale²)·step = −g`, by QR. Newton's method on `1/‖scale·step‖` raises λ from 0, and
    cannot overshoot since that function is concave.
    """
    size, stretch = len(scale), scale / point.scale
    model = jnp.column_stack([point.root, point.residual])

    def solve(root_damping: Array) -> tuple[Array, Array, Array]:
        # With the damping's rows first, a column that they dominate keeps the model's digits.
        damping = jnp.pad(jnp.diag(root_damping * stretch), ((0, 0), (0, 1)))
        factor = jnp.linalg.qr(jnp.concatenate([damping, model]), mode="r")
        triangle = factor[:size, :size]
        step = -solve_triangular(triangle, factor[:size, size])
        length = norm(stretch * step)
        return step, length, norm(solve_triangular(triangle, stretch * (stretch * step / length), trans="T"))

    def refine(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, root_damping, _, _ = carry
        step, length, slope = solve(root_damping)
        return count + 1, jnp.hypot(root_damping, jnp.sqrt(length / radius - 1) / slope), step, length

    def too_long(carry: tuple[Array, ...]) -> Array:
        count, _, _, length = carry
        return (count == 0) | ((count < 30) & (length > 1.1 * radius))

    zero = jnp.zeros_like(radius)
    start: tuple[Array, ...] = jnp.array(0), zero, jnp.zeros_like(scale), zero
    _, _, step, length = jax.lax.while_loop(too_long, refine, start)
    solved = (length <= 1.1 * radius) & ((length > 0) | (point.decrement == 0))

    # Where the curvature has all but underflowed the solve breaks down, and straight downhill is as good.
    uphill = point.gradient / scale
    return jnp.where(solved, step / point.scale, -(radius / scale) * (uphill / norm(uphill)))

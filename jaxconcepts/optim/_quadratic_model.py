"""The best step in the plane of two directions, by the exact Fisher matrix, and the damping that it earns."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, divide
from jaxconcepts.fisher.estimators import Exact, Problem, gram

DAMPING_BOUNDS = 1e-15, 1e15
LEAST_GAIN = 0.1
"""A step that gains less of what the model promised has left the region where the model holds."""

_FIRST_DAMPING = 3.0
_EASING = 0.65


class Easing(NamedTuple):
    """How the damping falls after a good step."""

    pace: Array
    """1 is the full rate."""
    least: Array
    """It stops at this share of the curvature along the step."""


class Plane(NamedTuple):
    """The model `slopesᵀc + ½ cᵀ(fisher + damping·gram)c` of the change along `Σ cᵢ·directionᵢ / lengthᵢ`."""

    slopes: Array
    fisher: Array
    gram: Array
    lengths: Array

    def first_damping(self) -> Array:
        return jnp.clip(_FIRST_DAMPING * divide(self.fisher[0, 0], self.gram[0, 0]), *DAMPING_BOUNDS)

    def stiffened(self, matrix: Array, directions: tuple[Array, Array], where: Array) -> "Plane":
        units = jnp.stack(list(map(divide, directions, self.lengths)))
        return self._replace(fisher=self.fisher + jnp.where(where, units @ matrix @ units.T, 0))

    def minimiser(self, damping: Array) -> Array:
        (a, b), (_, d) = self.fisher + damping * self.gram
        # The second direction, made conjugate to the first, counts only if more than rounding is left of it.
        overlap = divide(b, a)
        left = d - overlap * b
        apart = left > jnp.finfo(d.dtype).eps ** 0.5 * d
        second = jnp.where(apart, -divide(self.slopes[1] - overlap * self.slopes[0], left), 0)
        return jnp.stack([-divide(self.slopes[0], a) - overlap * second, second])

    def curvature_along(self, coefficients: Array) -> Array:
        """`δᵀFδ / δᵀδ`."""
        unit = divide(coefficients, jnp.max(jnp.abs(coefficients)))
        return divide(unit @ self.fisher @ unit, unit @ self.gram @ unit)


def plane(problem: Problem, gradient: Array, directions: tuple[Array, Array]) -> Plane:
    """The model in the plane of two flat directions."""
    # Scaled to a largest entry of 1, no square below can overflow or vanish.
    lengths = jnp.stack([jnp.max(jnp.abs(direction)) for direction in directions])
    units = list(map(divide, directions, lengths))

    def output_products(precision: str | None) -> Array:
        with jax.default_matmul_precision(precision):
            vectors = list(map(ravel_pytree(problem.leaves)[1], units))
            return gram(dataclasses.replace(problem, directions=Exact()), vectors).astype(gradient.dtype)

    # A CPU never rounds, and at the objective's own precision the compiler shares their forward pass.
    total = jax.lax.platform_dependent(
        cpu=lambda: output_products(None), default=lambda: output_products("highest")
    )
    slopes = jnp.stack([jnp.sum(gradient * unit) for unit in units])
    return Plane(slopes, total, _products(units, units), lengths)


def _products(left: list[Array], right: list[Array]) -> Array:
    a, b, d = (jnp.sum(left[i] * right[j]) for i, j in ((0, 0), (0, 1), (1, 1)))
    return jnp.array([[a, b], [b, d]])


def adapted(
    damping: Array, gain: Array, curvature: Array, easing: Easing, stiffening: Array | float = 0
) -> Array:
    """The Levenberg-Marquardt rule, given the ratio of the real decrease to the promised one.

    Were the objective quadratic, its curvature along the step would be `2 − gain` times the model's.
    When the damping is raised, the model gets at least `stiffening` times as stiff.
    """
    gain = jnp.nan_to_num(gain, nan=-jnp.inf)
    stiffening = jnp.maximum(stiffening, jnp.clip(2 - gain, jnp.where(gain < LEAST_GAIN, 4, 1), 10))
    raised = jnp.minimum((curvature + damping) * stiffening - curvature, DAMPING_BOUNDS[1])
    floor = jnp.maximum(easing.least * curvature, DAMPING_BOUNDS[0])
    lowered = jnp.maximum(_EASING**easing.pace * damping, jnp.minimum(damping, floor))
    return jnp.where(gain < 0.25, raised, jnp.where(gain > 0.75, lowered, damping))

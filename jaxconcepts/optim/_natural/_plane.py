"""The best step in the plane of two directions, by the exact Fisher matrix (Martens and Grosse, 2015)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, count_devices, divide
from jaxconcepts._core.numerics import finite_part
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Exact, Problem, Sampled, TracedTerm
from jaxconcepts.optim._estimates import knows_fisher
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._natural._constants import CONSTANTS

_DRAWS = 16


class Plane(NamedTuple):
    """The model `slopesᵀc + ½ cᵀ(fisher + damping·gram)c` of the change along `Σ cᵢ·directionᵢ / lengthᵢ`."""

    slopes: Array
    """Of the gradients that were given."""
    own_slopes: Array
    """Of the objective on this batch. They differ if the gradients are a mean over several."""
    risk_slopes: Array
    """Of the likelihood's risk."""
    fisher: Array
    gram: Array
    lengths: Array
    rounding: Array
    """How much the risk changes by rounding alone, in a model that computes in a narrower type."""

    def minimiser(self, damping: Array, scale: Array) -> Array:
        """For an objective that holds `scale` times the risk."""
        (a, b), (_, d) = self.fisher + damping * self.gram
        slopes = self.slopes / scale
        # The second direction, made conjugate to the first, counts only if more than rounding is left of it.
        overlap = divide(b, a)
        left = d - overlap * b
        apart = left > jnp.finfo(d.dtype).eps ** 0.5 * d
        second = jnp.where(apart, -divide(slopes[1] - overlap * slopes[0], left), 0)
        return jnp.stack([-divide(slopes[0], a) - overlap * second, second])

    def coasting(self, damping: Array, scale: Array) -> Array:
        """A heavy ball, which averages over noise in the gradients."""
        best = -divide(self.slopes[0] / scale, self.fisher[0, 0] + damping * self.gram[0, 0])
        return jnp.stack([CONSTANTS.coasting_step * best, CONSTANTS.coasting * self.lengths[1]])

    def curvature_along(self, coefficients: Array) -> Array:
        """`δᵀFδ / δᵀδ`."""
        unit = divide(coefficients, jnp.max(jnp.abs(coefficients)))
        return divide(unit @ self.fisher @ unit, unit @ self.gram @ unit)


def plane_of(
    problem: Problem, gradients: Sequence[Leaves], directions: Sequence[Leaves]
) -> tuple[Plane, list[Leaves]]:
    """The plane and its two unit vectors. `gradients` are the given ones, then the batch's own if known."""
    flat = list(map(_joined, (*directions, *gradients)))
    # Scaled to a largest entry of 1, no square below can overflow or vanish.
    lengths = [jnp.max(jnp.stack([jnp.max(jnp.abs(x), initial=0) for x in own])) for own in flat[:2]]
    flat[:2], units = map(divide, flat, lengths), list(map(divide, directions, lengths))
    products = jnp.array([[_dot(unit, other) for unit in flat[:2]] for other in flat])
    risk_slopes, fisher = jnp.zeros_like(products[0]), jnp.zeros_like(products[:2])
    exact = problem.along(Exact() if knows_fisher(problem) else Sampled(_DRAWS))
    if problem.has_products:
        risk_slopes, fisher = optax.tree.cast(estimators.slopes_and_gram(exact, units), products.dtype)
    rounding = jnp.astype(_rounding(exact), products.dtype)
    return Plane(
        products[2], products[-1], risk_slopes, fisher, products[:2], jnp.stack(lengths), rounding
    ), units


def _rounding(problem: Problem) -> Array:
    """The divergence of moving each output by its last bit."""

    def of_term(term: TracedTerm) -> Array:
        if term.model.epsilon <= jnp.finfo(problem.leaves[0].dtype).eps:
            return jnp.zeros(())
        outputs = term.model.apply(term.model.leaves, term.model.safe_inputs())
        heads = term.heads(term.observations, outputs)
        errors = tuple(term.model.epsilon * finite_part(each) for each in outputs)
        return optax.tree.vdot(errors, problem.directions.product(heads, errors)) / 2

    return problem.mean(list(map(of_term, problem.terms)))


def _joined(leaves: Leaves) -> Leaves:
    """One array leaves the compiler one operation for all leaves. On a mesh it would move them about."""
    return leaves if (count_devices(leaves) or 1) > 1 else (jnp.concatenate([x.ravel() for x in leaves]),)


def _dot(left: Leaves, right: Leaves) -> Array:
    return jnp.asarray(sum(jnp.sum(a * b) for a, b in zip(left, right, strict=True)))

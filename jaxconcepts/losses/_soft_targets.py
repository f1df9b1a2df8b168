"""Cross-entropy with probabilities as targets. Rows are checked by their sums, which saves passes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, simplex
from jaxconcepts._core.numerics import finite_part, times
from jaxconcepts._core.simplex import total


def in_domain(targets: Array) -> Array:
    return (jnp.min(targets, axis=-1, initial=jnp.inf) >= 0) & (jnp.sum(targets, axis=-1) < jnp.inf)


@jax.custom_jvp
def loss_and_slope(logits: Array, targets: Array) -> tuple[Array, Array]:
    """`−Σ t log p` and its gradient `p·Σt − t`, whose entry at a peak is summed from the other classes."""
    shifted = simplex.below(logits, simplex.largest(logits))
    weights, mass = jnp.exp(shifted), total(targets)
    normalizer, log_normalizer, others = simplex.normalizers(weights)
    loss = mass * log_normalizer - total(times(targets, shifted))

    # At the peak, the two products that would cancel are left out of `weights·mass − targets·normalizer`.
    # The sign keeps XLA from sharing the rounding with `normalizers`, and so storing it.
    other_mass = jnp.where(normalizer < 1.5, total(targets + targets * jnp.round(-weights)), mass)
    peaked = (normalizer < 1.5) & (weights > 0.5)
    # `weights − 1` is 0 there, but JAX 0.10 differentiates it in a `scan`, instead of using the rule below.
    rest = jnp.where(peaked, others - (weights - 1), normalizer)
    slope = (weights * jnp.where(peaked, other_mass, mass) - targets * rest) / normalizer
    return loss[..., 0], jnp.where(jnp.isfinite(mass + normalizer) & (shifted > -jnp.inf), slope, 0)


@loss_and_slope.defjvp
def _loss_and_slope_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    (logits, targets), (logits_dot, targets_dot) = primals, tangents
    loss, slope = loss_and_slope(logits, targets)
    p, log_p = simplex.softmax(simplex.shift(logits).logits)
    loss_dot = jnp.sum(slope * logits_dot, axis=-1) - jnp.sum(finite_part(log_p) * targets_dot, axis=-1)
    slope_dot = finite_part(total(targets)) * p * simplex.centered(p, logits_dot)
    return (loss, slope), (
        loss_dot,
        slope_dot - simplex.balanced(p, jnp.where(log_p > -jnp.inf, targets_dot, 0)),
    )

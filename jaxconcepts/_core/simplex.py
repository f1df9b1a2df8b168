"""Distributions over the last axis, exact even when one class holds nearly all the probability.

Float32 cannot hold that class's `1 − p`, so everything about it is taken from the other classes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxconcepts._core import numerics
from jaxconcepts._core._checks import is_number, positive
from jaxconcepts._core._types import Array
from jaxconcepts._core.numerics import nonzero


def total(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def is_label(labels: Array, classes: int) -> Array:
    """Marks each row's label, along a new last axis."""
    return labels[..., None] == jnp.expand_dims(jnp.arange(classes), range(labels.ndim))


def dominant(p: Array) -> Array:
    """Marks the one class, if any, that holds most of the probability."""
    return p > 0.75


def centered(p: Array, x: Array) -> Array:
    """`x − Σ p·x`."""
    x = jnp.where(dominant(p), 0, x - total(jnp.where(dominant(p), x, 0)))
    # The mask changes no value. It keeps jaxlib 0.10 from a CPU fusion that is wrong under `vmap` over x.
    return x - total(jnp.where(dominant(p), 0, p * x))


def balanced(p: Array, x: Array) -> Array:
    """`x − p·Σ x`, the transpose of `centered`."""
    return zero_sum(p, x - p * jnp.where(dominant(p), 0, total(x)))  # Masked as in `centered`.


def zero_sum(p: Array, x: Array) -> Array:
    """An `x` that sums to 0 on paper, with its dominant entry taken from the others."""
    others = jnp.where(dominant(p), 0, x)
    return jnp.where(dominant(p), -total(others), others)


def largest(logits: Array) -> Array:
    """Each row's largest logit. It means nothing if there is a NaN, which XLA's CPU maximum may skip."""
    return jnp.max(stop_gradient(logits), axis=-1, keepdims=True)


def below(logits: Array, peak: Array) -> Array:
    """`logits − peak`, which is 0 at a peak of `inf`, and `-inf` throughout a masked row."""
    return jnp.where(logits == jnp.inf, 0, logits - jnp.where(peak == -jnp.inf, 0, peak))


class Shifted(NamedTuple):
    """Logits made safe to exponentiate. All but `logits` have a last axis of length 1."""

    logits: Array
    """`(logits − peak) / temperature`: at most 0, and never NaN."""
    peak: Array
    valid: Array

    @property
    def empty(self) -> Array:
        return self.peak == -jnp.inf


def shift(logits: Array, temperature: Any = 1.0) -> Shifted:
    """Subtract each row's largest logit. A row with a NaN becomes zeros, and is marked as not valid."""
    peak, valid = largest(logits), ~jnp.isnan(total(jnp.abs(stop_gradient(logits))))
    shifted = jnp.where(valid, below(logits, peak), 0)
    if is_number(temperature, 1):
        return Shifted(shifted, peak, valid)
    temperature, allowed = positive("temperature", temperature)
    return Shifted(numerics.times(1 / temperature, shifted), peak, valid & allowed)


def normalizers(weights: Array) -> tuple[Array, Array, Array]:
    """The sum of weights that peak at 1, its logarithm and, if it is below 1.5, the sum without the peak."""
    normalizer = nonzero(total(weights))
    # Beside the peak's weight of 1 the others would round away. Unlike a mask, this fuses into the sum.
    others = total(weights - jnp.round(weights))
    log_normalizer = jnp.where(normalizer < 1.5, jnp.log1p(jnp.maximum(others, -0.5)), jnp.log(normalizer))
    return normalizer, log_normalizer, others


@jax.custom_jvp
def softmax(shifted: Array) -> tuple[Array, Array]:
    """`p` and `log p` from shifted logits. A row of `-inf` gives zeros and `-inf`."""
    weights = jnp.exp(shifted)
    normalizer, log_normalizer, _ = normalizers(weights)
    return weights / normalizer, shifted - log_normalizer


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    p, log_p = softmax(*primals)
    log_p_dot = centered(p, *tangents)
    return (p, log_p), (p * log_p_dot, log_p_dot)


def normalize(counts: Array) -> tuple[Array, Array]:
    """`p` and `log p` from counts that are not all zero."""
    p = counts / total(counts)
    others = total(jnp.where(dominant(p), 0, p))
    others = jnp.where(others < 0.5, others, 0)  # Else no class dominates.
    log_p = jnp.where(dominant(p), jnp.log1p(-others), numerics.log(p))
    return jnp.where(dominant(p), 1 - others, p), log_p


def expectation(p: Array, x: Array) -> Array:
    """`Σ p·x`, where `0 · inf = 0`."""
    return jnp.sum(numerics.times(p, x), axis=-1)

"""Distributions over the last axis, exact even when one class holds nearly all the probability.

Float32 cannot hold that class's `1 − p`, so everything about it is taken from the other classes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxconcepts import _numerics
from jaxconcepts._arguments import is_number, positive
from jaxconcepts._types import Array


def total(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def dominant(p: Array) -> Array:
    """Marks the one class, if any, that holds most of the probability."""
    return p > 0.75


def centered(p: Array, x: Array) -> Array:
    """`x − Σ p·x`."""
    x = jnp.where(dominant(p), 0, x - total(jnp.where(dominant(p), x, 0)))
    return x - total(p * x)


def balanced(p: Array, x: Array) -> Array:
    """`x − p·Σ x`, the transpose of `centered`."""
    x = x - p * total(x)
    return jnp.where(dominant(p), -total(jnp.where(dominant(p), 0, x)), x)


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
    peak = jnp.max(stop_gradient(logits), axis=-1, keepdims=True)
    valid = ~jnp.isnan(peak)
    limit = jnp.where(valid & (logits < jnp.inf), -jnp.inf, 0)
    shifted = jnp.where(jnp.isfinite(peak) & (logits > -jnp.inf), logits - peak, limit)
    if is_number(temperature, 1):
        return Shifted(shifted, peak, valid)
    temperature, allowed = positive("temperature", temperature)
    return Shifted(_numerics.times(1 / temperature, shifted), peak, valid & allowed)


@jax.custom_jvp
def softmax(shifted: Array) -> tuple[Array, Array]:
    """`p` and `log p` from shifted logits. A row of `-inf` gives zeros and `-inf`."""
    weights = jnp.exp(shifted)
    normalizer = jnp.maximum(total(weights), 1)
    others = total(jnp.where(weights > 0.5, 0, weights))
    log_normalizer = jnp.where(normalizer < 1.25, jnp.log1p(others), jnp.log(normalizer))
    return weights / normalizer, shifted - log_normalizer


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    p, log_p = softmax(*primals)
    log_p_dot = centered(p, *tangents)
    return (p, log_p), (p * log_p_dot, log_p_dot)


@jax.custom_jvp
def _proportions(counts: Array) -> Array:
    return counts / total(counts)


@_proportions.defjvp
def _proportions_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    p = _proportions(*primals)
    return p, balanced(p, *tangents) / total(*primals)


def normalize(counts: Array) -> tuple[Array, Array]:
    """`p` and `log p` from counts that are not all zero."""
    p = _proportions(counts)
    log_p = _numerics.log(p)
    log_dominant = jnp.log1p(-total(jnp.where(dominant(p), 0, stop_gradient(p))))
    return p, _numerics.refined(log_p, jnp.where(dominant(p), log_dominant, log_p))


def expectation(p: Array, x: Array) -> Array:
    """`Σ p·x`, where `0 · inf = 0`."""
    return jnp.sum(_numerics.times(p, x), axis=-1)

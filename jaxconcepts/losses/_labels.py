"""Cross-entropy with integer labels, in as few passes over the logits as the plain formula takes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, explicit_mesh, simplex
from jaxconcepts._core.numerics import finite_part


@jax.custom_jvp
def loss_and_slope(logits: Array, labels: Array) -> tuple[Array, Array]:
    """`−log p[y]` and its gradient `p − one_hot(y)`, both with `1 − p[y]` summed from the other classes."""
    peak = simplex.largest(logits)
    own = simplex.below(pick(logits, labels), peak)
    weights = _put(jnp.exp(simplex.below(logits, peak)), labels, jnp.zeros_like(own))
    others = simplex.total(weights)
    normalizer = others + jnp.exp(own)
    ahead = own > -1
    loss = jnp.where(ahead, jnp.log1p(others * jnp.exp(-jnp.where(ahead, own, 0))), jnp.log(normalizer) - own)
    slope = jnp.where(normalizer > 0, _put(weights, labels, -others) / normalizer, 0)  # NaN fails the test.
    return jnp.where(normalizer == 0, jnp.inf, loss)[..., 0], slope


@loss_and_slope.defjvp
def _loss_and_slope_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Any, Any]:
    loss, slope = loss_and_slope(*primals)
    p, _ = simplex.softmax(simplex.shift(primals[0]).logits)
    return (loss, slope), (jnp.sum(slope * tangents[0], axis=-1), p * simplex.centered(p, tangents[0]))


@jax.custom_jvp
def smoothing_cost(logits: Array, labels: Array) -> Array:
    """What moving the target from the label to uniform adds to the loss: `z[y] − mean(z)`."""
    kept, peak = logits != -jnp.inf, simplex.largest(logits)
    mean = simplex.total(jnp.where(kept, simplex.below(logits, peak), 0)) / _count(kept, logits.dtype)
    cost = (finite_part(simplex.below(pick(logits, labels), peak)) - mean)[..., 0]
    return jnp.where(jnp.isnan(cost), 0, cost)  # The loss itself reports a NaN.


@smoothing_cost.defjvp
def _smoothing_cost_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    logits, labels = primals
    slope = jnp.where(logits == -jnp.inf, 0, simplex.is_label(labels, logits.shape[-1]) - uniform(logits))
    return smoothing_cost(logits, labels), jnp.sum(slope * tangents[0], axis=-1)


def uniform(logits: Array) -> Array:
    """Equal probabilities for the classes that are not masked."""
    kept = logits != -jnp.inf
    return jnp.where(kept, 1 / _count(kept, logits.dtype), 0)


def _count(kept: Array, dtype: Any) -> Array:
    return jnp.maximum(jnp.sum(kept, axis=-1, keepdims=True, dtype=dtype), 1)


def pick(x: Array, labels: Array) -> Array:
    """Each row's entry at its label, with a last axis of length 1."""
    if _has_explicit_sharding(x, labels):
        return simplex.total(jnp.where(simplex.is_label(labels, x.shape[-1]), x, 0))
    return _by_row(lambda row, label: row[label], x, labels)[..., None]


def _put(x: Array, labels: Array, values: Array) -> Array:
    if _has_explicit_sharding(x, labels):
        return jnp.where(simplex.is_label(labels, x.shape[-1]), values, x)
    return _by_row(lambda row, label, value: row.at[label].set(value), x, labels, values[..., 0])


def _by_row(function: Callable[..., Array], x: Array, *scalars: Array) -> Array:
    """Indexing under `vmap` keeps a sharded batch in place, which `put_along_axis` would gather."""
    for _ in x.shape[:-1]:
        function = jax.vmap(function)
    return function(x, *scalars)


def _has_explicit_sharding(*arrays: Array) -> bool:
    """Indexing is faster than a mask, but JAX cannot infer its sharding along Explicit axes."""
    return explicit_mesh(arrays) is not None

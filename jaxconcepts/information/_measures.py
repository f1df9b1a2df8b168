"""Entropy and divergences of given distributions, with derivatives in closed form.

Differentiating the sums term by term would give terms that cancel, and take the digits with them.
The sums must stay safe to differentiate all the same: inside a `scan`, JAX 0.10 may fall back on them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, as_float, nan_unless, option
from jaxconcepts._core.numerics import expm1, finite_part, kl_terms, refined, softplus
from jaxconcepts._core.simplex import expectation, zero_sum
from jaxconcepts.information._pairs import Pair


def in_base(nats: Array, base: Any, valid: Array, *arguments: ArrayLike, axis: Any = -1) -> Array:
    """Convert from nats, with NaN for the rows of the `arguments` that are not `valid`."""
    if base is not None:
        base, allowed = option("base", base, "finite and above 1", lambda x: (x > 1) & (x < jnp.inf))
        nats = nan_unless(allowed, nats / jnp.log(jnp.where(allowed, base, 2)))
    return nan_unless(valid[..., 0], nats, *(_zeros_with_slopes(as_float("", x), axis) for x in arguments))


def _zeros_with_slopes(x: Array, axis: Any) -> Array:
    """Zeros with the slopes of a sum, which cost no pass over `x`."""
    total = jax.custom_jvp(lambda x: jnp.zeros_like(jnp.sum(x, axis)))
    total.defjvps(lambda tangent, *_: jnp.sum(tangent, axis))
    return total(x)


@jax.custom_jvp
def entropy(p: Array, log_p: Array, shifted: Array) -> Array:
    """`−Σ p log p`. Its slope uses `shifted = log p + constant`, which keeps its digits near uniformity."""
    return expectation(p, -log_p)


@entropy.defjvp
def _entropy_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return entropy(*primals), -jnp.sum(finite_part(primals[2]) * tangents[0], axis=-1)


def _kl(pair: Pair) -> Array:
    """`Σ p·φ(u)`, a sum of terms that are never negative."""
    return jnp.sum(kl_terms(pair.p, pair.difference, pair.log_ratio), axis=-1)


@jax.custom_jvp
def kl(pair: Pair) -> Array:
    """KL, differentiated through the probabilities."""
    return _kl(pair)


@kl.defjvp
def _kl_jvp(primals: tuple[Pair], tangents: tuple[Pair]) -> tuple[Array, Array]:
    (pair,), (dot,) = primals, tangents
    u = jnp.where(pair.log_ratio == -jnp.inf, 0, pair.log_ratio)
    return kl(pair), -jnp.sum(finite_part(u) * dot.p + expm1(-u) * dot.q, axis=-1)


@jax.custom_jvp
def kl_of_logits(pair: Pair, p_logits: Array, q_logits: Array) -> Array:
    """KL, differentiated through the logits: the slope in `q` holds `p/q`, which may overflow."""
    return _kl(pair)


@kl_of_logits.defjvp
def _kl_of_logits_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (pair, _, _), (_, p_logits_dot, q_logits_dot) = primals, tangents
    value = kl_of_logits(*primals)
    p_slope = zero_sum(pair.p, -pair.p * finite_part(pair.log_ratio + value[..., None]))
    return value, jnp.sum(p_slope * p_logits_dot + pair.difference * q_logits_dot, axis=-1)


@jax.custom_jvp
def js(pair: Pair) -> Array:
    """`½ Σ p log(p/m) + q log(q/m)` with `m = (p + q)/2`."""
    p, q, _, u = pair
    # The two halves cancel to first order in u; in t = (q − p)/(q + p) nothing does.
    close = jnp.abs(u) < 2
    small = jnp.where(close, u, 0)
    t = jnp.tanh(small / 2)
    near = (p + q) / 4 * (t * small + jnp.log1p(-t * t))
    far = (p * finite_part(math.log(2) - softplus(u)) + q * finite_part(math.log(2) - softplus(-u))) / 2
    value = jnp.sum(jnp.where(close, near, far), axis=-1)
    return refined(value, jnp.minimum(value, math.log(2)))


@js.defjvp
def _js_jvp(primals: tuple[Pair], tangents: tuple[Pair]) -> tuple[Array, Array]:
    (pair,), (dot,) = primals, tangents
    value = js(pair)
    apart = value[..., None] > math.log(2) / 2

    def slope(u: Array) -> Array:
        """`log(p/m) = log 2 − softplus(u)`. Constants do not count, and far apart `log 2` drowns the rest."""
        plain = -softplus(u)
        whole = jnp.where(u < 1, -jnp.log1p(jnp.expm1(u) / 2), math.log(2) + plain)
        return finite_part(refined(plain, jnp.where(apart, plain, whole)))

    return value, jnp.sum(slope(pair.log_ratio) * dot.p + slope(-pair.log_ratio) * dot.q, axis=-1) / 2

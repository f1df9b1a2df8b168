"""Tails and quantiles of Student's t, which is the normal distribution at infinite degrees of freedom."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy.special import betainc, ndtr, ndtri

from jaxconcepts._core import Array
from jaxconcepts.inference._linear_algebra import namespace


def two_tails(t: Any, df: Any) -> Any:
    """The chance of a value further from 0 than `t`."""
    if namespace(t, df) is np:
        return 2 * scipy.special.stdtr(df, -abs(t))
    return _two_tails(jnp.abs(t), df)


def half_width(level: Any, df: Any) -> Any:
    """The `t` for which `(−t, t)` has the chance `level`."""
    if namespace(level, df) is np:
        return np.where(level == 1, np.inf, abs(scipy.special.stdtrit(df, (1 - level) / 2)))
    return _half_width(level, df)


@jax.jit
def _two_tails(t: Array, df: Array) -> Array:
    # JAX's incomplete beta function rounds terms as large as df·log(df). Past the threshold, Hill's series
    # for the equivalent normal value (Algorithm 395) is nearer.
    many = df > (40 if t.dtype == jnp.float32 else 2000)
    few = jnp.where(many, 1, df)
    near = t**2 < 1
    x = jnp.where(near, t**2 / (few + t**2), few / (few + t**2))
    beta = betainc(jnp.where(near, 0.5, few / 2), jnp.where(near, few / 2, 0.5), x)

    w = jnp.where(df == jnp.inf, t**2, (df - 0.5) * jnp.log1p(t**2 / df))
    w, b = jnp.minimum(w, 2000), 48 * (df - 0.5) ** 2
    series = (((-0.4 * w - 3.3) * w - 24) * w - 85.5) / (0.8 * w**2 + 100 + b)
    z = ((series + w + 3) / b + 1) * jnp.sqrt(w)
    return jnp.where(many, 2 * ndtr(-z), jnp.where(near, 1 - beta, beta))


@jax.jit
def _half_width(level: Array, df: Array) -> Array:
    normal = -ndtri((1 - level) / 2) * jnp.ones_like(df)
    inner = (normal > 0) & (normal < jnp.inf)

    def improve(_: int, t: Array) -> Array:
        """Newton's method on the log of the tails against log t, which is concave and nearly straight."""
        tails, slope = jax.jvp(lambda t: _two_tails(t, df), (t,), (t,))
        return t * jnp.exp(jnp.clip(jnp.log((1 - level) / tails) * tails / slope, -2, 2))

    return jnp.where(inner, jax.lax.fori_loop(0, 12, improve, jnp.where(inner, normal, 1)), normal)

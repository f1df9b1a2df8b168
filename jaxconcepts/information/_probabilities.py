"""Entropy and divergences of probabilities or counts."""

import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxconcepts._core import (
    Array,
    ArrayLike,
    as_float,
    classes_last,
    compiled,
    numerics,
    same_shape,
    simplex,
)
from jaxconcepts.information import _measures, _pairs


@compiled("axis", "base")
def entropy(p: ArrayLike, *, axis: int = -1, base: float | None = None) -> Array:
    """`H(p) = −Σ p log p`, where `0 log 0 = 0`.

    Args:
        p: Probabilities or counts, which are divided by their sum.
        axis: The class axis.
        base: Of the logarithm: 2 for bits, `None` for nats.

    Returns:
        An array without the class axis. A row with a negative entry, or with only zeros, gives NaN.

    Examples:
        >>> print(jc.information.entropy([2, 1, 1, 0], base=2))
        1.5
    """
    counts, valid = _counts(classes_last("p", as_float("p", p), axis))
    shares, log_p = simplex.normalize(counts)
    peak = jnp.max(counts, axis=-1, keepdims=True)
    shifted = jnp.where(counts > peak / 2, jnp.log1p((counts - peak) / peak), numerics.log(counts / peak))
    nats = _measures.entropy(shares, log_p, numerics.refined(log_p, shifted))
    return _measures.in_base(nats, base, valid, p, axis=axis)


@compiled("axis", "base")
def cross_entropy(p: ArrayLike, q: ArrayLike, *, axis: int = -1, base: float | None = None) -> Array:
    """`H(p, q) = −Σ p log q`, for two arrays of one shape that are read as in `entropy`.

    Returns:
        An array without the class axis, `inf` where only `q` has a zero.

    Examples:
        >>> print(jc.information.cross_entropy([1, 0], [0.25, 0.75], base=2))
        2.0
    """
    *counts, valid = _both(p, q, axis)
    (shares, _), (_, log_q) = map(simplex.normalize, counts)
    return _measures.in_base(simplex.expectation(shares, -log_q), base, valid, p, q, axis=axis)


@compiled("axis", "base")
def kl_divergence(p: ArrayLike, q: ArrayLike, *, axis: int = -1, base: float | None = None) -> Array:
    """`KL(p ‖ q) = Σ p log(p/q)`, for two arrays of one shape that are read as in `entropy`.

    Returns:
        An array without the class axis. It is never negative, and is `inf` where only `q` has a zero.

    Examples:
        >>> print(f"{jc.information.kl_divergence([1, 1, 0], [1, 3, 0]):.5f}")
        0.14384
    """
    *counts, valid = _both(p, q, axis)
    return _measures.in_base(_measures.kl(_pairs.from_counts(*counts)), base, valid, p, q, axis=axis)


@compiled("axis", "base")
def js_divergence(p: ArrayLike, q: ArrayLike, *, axis: int = -1, base: float | None = None) -> Array:
    """The Jensen-Shannon divergence `½ KL(p ‖ m) + ½ KL(q ‖ m)`, where `m = (p + q)/2`.

    The arguments are those of `kl_divergence`.

    Returns:
        An array without the class axis, between 0 and one bit. SciPy's `jensenshannon` is its square root.

    Examples:
        >>> print(jc.information.js_divergence([1, 0], [0, 1], base=2))
        1.0
    """
    *counts, valid = _both(p, q, axis)
    return _measures.in_base(_measures.js(_pairs.from_counts(*counts)), base, valid, p, q, axis=axis)


@compiled("base")
def mutual_information(joint: ArrayLike, *, base: float | None = None) -> Array:
    """`I(X; Y) = Σ p(x, y) log(p(x, y) / (p(x) p(y)))`.

    Args:
        joint: Probabilities or counts, of shape `(..., X, Y)`.
        base: Of the logarithm: 2 for bits, `None` for nats.

    Returns:
        An array of shape `(...)`, never negative.

    Examples:
        >>> print(jc.information.mutual_information([[5, 0], [0, 5]], base=2))
        1.0
    """
    joint = as_float("joint", joint)
    if joint.ndim < 2 or 0 in joint.shape[-2:]:
        raise ValueError(f"joint must have the shape (..., X, Y) with X, Y ≥ 1, got {joint.shape}")
    counts, valid = _counts(joint, axis=(-2, -1))
    return _measures.in_base(
        _measures.kl(_pairs.from_table(counts)), base, valid[..., 0], joint, axis=(-2, -1)
    )


def _counts(counts: Array, axis: int | tuple[int, ...] = -1) -> tuple[Array, Array]:
    """Counts scaled so that their sum cannot overflow, with ones in wrong rows, and which rows are valid."""
    peak = jnp.max(stop_gradient(counts), axis, keepdims=True)
    valid = jnp.all(counts >= 0, axis, keepdims=True) & (peak > 0) & (peak < jnp.inf)
    # A power of two rounds nothing.
    exponent = jnp.minimum(jnp.frexp(jnp.where(valid, peak, 1))[1] - 1, -jnp.finfo(counts.dtype).minexp)
    return jnp.where(valid, counts, 1) * jnp.ldexp(jnp.ones_like(peak), -exponent), valid


def _both(p: ArrayLike, q: ArrayLike, axis: int) -> tuple[Array, Array, Array]:
    p, q = same_shape(p=p, q=q)
    (p, p_valid), (q, q_valid) = _counts(classes_last("p", p, axis)), _counts(classes_last("q", q, axis))
    return p, q, p_valid & q_valid

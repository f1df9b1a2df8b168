"""Penalties on parameters, and their proximal maps.

Each takes an array or a pytree. `mask` picks the leaves that count, as in optax: a prefix of the tree with
booleans for leaves, or a function of the parameters that returns one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    PyTree,
    as_float_tree,
    cast_like,
    check_like,
    compiled,
    in_range,
    where_masked,
)
from jaxconcepts._core.numerics import magnitude, nonzero

__all__ = ["elastic_net", "ewc", "l1", "l2", "lp_norm", "prox_elastic_net", "prox_l1"]


@compiled("mask")
def l1(params: PyTree, *, mask: Any = None) -> Array:
    """The lasso penalty `Σ|w|`, whose slope at 0 is 0.

    Examples:
        >>> print(jc.penalties.l1({"w": [3, -4], "b": [10]}, mask={"w": True, "b": False}))
        7.0
    """
    return _total(magnitude, _penalised("params", params, mask))


@compiled("mask")
def l2(params: PyTree, *, mask: Any = None) -> Array:
    """The ridge penalty `Σw²`, with no ½ and no root.

    Examples:
        >>> print(jc.penalties.l2([3, -4]))
        25.0
    """
    return _total(jnp.square, _penalised("params", params, mask))


@compiled("beta", "mask")
def elastic_net(params: PyTree, beta: ArrayLike, *, mask: Any = None) -> Array:
    """The elastic net penalty `Σ|w| + βw²`, for a scalar `beta` ≥ 0.

    Examples:
        >>> print(jc.penalties.elastic_net([3, -4], 0.5))
        19.5
    """
    weight = in_range("beta", beta)
    return _total(lambda w: magnitude(w) + weight * w * w, _penalised("params", params, mask))


@compiled("p", "mask")
def lp_norm(x: PyTree, p: ArrayLike, *, mask: Any = None) -> Array:
    """The norm `(Σ|x|ᵖ)^(1/p)` over all entries of all leaves, at any scale that the type can hold.

    Args:
        x: An array or a pytree.
        p: A scalar in [0, ∞]. 0 counts the non-zero entries, and ∞ takes the largest magnitude.
        mask: The leaves that count.

    Returns:
        A scalar. Its slope along a zero entry is 0, and for `p = ∞` tied maxima share the slope equally.

    Examples:
        >>> [float(jc.penalties.lp_norm([3, 0, -4], p)) for p in (0, 1, 2, np.inf)]
        [2.0, 7.0, 5.0, 4.0]
    """
    order, leaves = in_range("p", p), _penalised("x", x, mask)
    peaks = (jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.lax.stop_gradient(leaves))
    peak = functools.reduce(jnp.maximum, peaks, jnp.zeros((), jnp.float32))
    usable = (peak > 0) & (peak < jnp.inf)
    scale = jnp.where(usable, peak, 1)  # Powers of x itself would overflow.

    def is_peak(x: Array) -> Array:
        return usable & (jnp.abs(x) == peak)

    def ratio(x: Array) -> Array:
        """`|x|/scale`, exactly 1 at a peak however the division rounds."""
        return jnp.where(is_peak(x), 1 + (magnitude(x) - scale) / scale, magnitude(x) / scale)

    # XLA's CPU maximum may skip a NaN, so this sum passes it on.
    top = _total(lambda x: jnp.where(is_peak(x) | jnp.isnan(x), ratio(x), 0), leaves)
    ties, ordinary = jax.lax.stop_gradient(top), (order > 0) & (order < math.inf)
    exponent: Any = jnp.where(ordinary, order, 2)
    if isinstance(order, float) and order.is_integer() and order < 64:
        exponent = max(int(order), 1)  # Products are many times as fast as `pow`.

    def power(x: Array) -> Array:
        left_out = (x == 0) | (is_peak(x) & (ties == 1)) | ~usable
        at_zero = jnp.where((x == 0) & (exponent == 2), x / scale, 0) ** 2  # No other power is curved there.
        return jnp.where(left_out, at_zero, jnp.where(left_out, 1, ratio(x)) ** exponent)

    norm = scale * _norm_near_one(jnp.where(ties == 1, top, 1), _total(power, leaves), ties == 1, exponent)
    norm = jnp.where(usable, jnp.where(ordinary, norm, scale * (top / nonzero(ties))), peak + ties)
    norm = jnp.where(order == 1, _total(magnitude, leaves), norm)
    norm = jnp.where(order == 0, _total(lambda leaf: jnp.sign(leaf) ** 2, leaves), norm)
    return jnp.where(jnp.isnan(order), jnp.nan, norm)


def _norm_near_one(top: Array, rest: Array, has_top: Array, p: Any) -> Array:
    """`(topᵖ + rest)^(1/p)` at `top = 1`, or without that term.

    Where `top` dominates, it is factored out, or its small curvature would be a difference of large numbers.
    Elsewhere that would make just such a difference of its slope.
    """
    dominates = has_top & (rest < 1)
    factored = top * (1 + jnp.where(dominates, rest, 0) / top**p) ** (1 / p)
    return jnp.where(dominates, factored, nonzero(jnp.where(has_top, top**p, 0) + rest) ** (1 / p))


@compiled("mask")
def ewc(params: PyTree, anchor: PyTree, matrix: Any, *, mask: Any = None) -> Array:
    """Elastic weight consolidation, `½ ΔᵀFΔ` with `Δ = params − anchor`. Add one for each past task.

    Args:
        params: The parameters being trained.
        anchor: The parameters at the end of the past task, shaped like `params`.
        matrix: That task's Fisher at `anchor`, in any structure of `fisher`. It is a mean per observation,
            so a strength of `matrix.num_observations` gives the task's log posterior, if the likelihood
            knows its noise.
        mask: The leaves whose change counts.

    Examples:
        >>> anchor, batch = jnp.zeros(2), (2 * jnp.eye(2), None)
        >>> matrix = jc.fisher.diagonal(lambda w, x: x @ w, jc.likelihoods.gaussian(), anchor, batch)
        >>> print(f"{jc.penalties.ewc(jnp.array([3.0, 4.0]), anchor, matrix):.1f}")
        25.0
    """
    if not hasattr(matrix, "quadratic"):
        raise ValueError(f"matrix must be a matrix from `fisher`, got {type(matrix).__name__}")
    check_like("anchor", anchor, "params", params)
    change = jax.tree.map(jnp.subtract, as_float_tree("params", params), as_float_tree("anchor", anchor))
    return matrix.quadratic(where_masked(mask, change)) / 2


@compiled("strength", "mask")
def prox_l1(params: PyTree, step: ArrayLike, *, strength: ArrayLike, mask: Any = None) -> PyTree:
    """The proximal map of `strength · l1`: soft thresholding, `sign(w)·max(|w| − step·strength, 0)`.

    Returns:
        A tree with the shapes and floating types of `params`. Leaves outside `mask` are unchanged.

    Examples:
        >>> print(jc.penalties.prox_l1([3, -0.5, -2], 0.5, strength=2))
        [ 2.  0. -1.]
    """
    return prox_elastic_net(params, step, strength=strength, beta=0.0, mask=mask)


@compiled("strength", "beta", "mask")
def prox_elastic_net(
    params: PyTree, step: ArrayLike, *, strength: ArrayLike, beta: ArrayLike, mask: Any = None
) -> PyTree:
    """The proximal map of `strength · elastic_net`: `prox_l1(w) / (1 + 2·step·strength·β)`.

    Returns:
        A tree with the shapes and floating types of `params`. Leaves outside `mask` are unchanged.

    Examples:
        >>> print(jc.penalties.prox_elastic_net([3, -0.5, -2], 0.5, strength=2, beta=0.5))
        [ 1.   0.  -0.5]
    """
    threshold = in_range("step", step) * in_range("strength", strength)
    divisor = 1 + 2 * threshold * in_range("beta", beta)

    def shrink(w: Array) -> Array:
        # A threshold of 0 is the identity, with slope 1 at 0 too.
        vanishes = (jnp.abs(w) <= threshold) & (threshold > 0)
        return jnp.where(vanishes, 0, (w - threshold * jnp.sign(w)) / divisor)

    precise = as_float_tree("params", params)
    return jax.tree.map(cast_like, where_masked(mask, jax.tree.map(shrink, precise), precise), params)


def _penalised(name: str, tree: PyTree, mask: Any) -> list[Array]:
    return jax.tree.leaves(where_masked(mask, as_float_tree(name, tree)))


def _total(function: Callable[[Array], Array], leaves: list[Array]) -> Array:
    return sum((jnp.sum(function(leaf)) for leaf in leaves), jnp.zeros((), jnp.float32))

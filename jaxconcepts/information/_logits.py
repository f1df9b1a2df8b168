"""Softmax, entropy and divergences of logits."""

import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, compiled, masked_logits, nan_unless, same_shape, simplex
from jaxconcepts.information import _measures, _pairs


@compiled("axis", "temperature")
def softmax(
    logits: ArrayLike, *, axis: int = -1, where: ArrayLike | None = None, temperature: ArrayLike = 1.0
) -> Array:
    """Probabilities `pᵢ = exp(zᵢ/T) / Σⱼ exp(zⱼ/T)`.

    Args:
        logits: `z`, of any shape. `-inf` masks a class, and `inf` makes it certain.
        axis: The class axis.
        where: The classes to keep, as booleans that broadcast to `logits`.
        temperature: `T`, a positive scalar.

    Returns:
        An array shaped like `logits`. A fully masked row gives zeros, with zero gradient.

    Examples:
        >>> print(jc.information.softmax([1.0, 1.0, 9.0], where=[True, True, False]))
        [0.5 0.5 0. ]
    """
    shifted = simplex.shift(masked_logits("logits", logits, axis, where), temperature)
    p, _ = simplex.softmax(shifted.logits)
    return jnp.moveaxis(nan_unless(shifted.valid, p), -1, axis)


@compiled("axis", "temperature")
def log_softmax(
    logits: ArrayLike, *, axis: int = -1, where: ArrayLike | None = None, temperature: ArrayLike = 1.0
) -> Array:
    """Log probabilities `zᵢ/T − log Σⱼ exp(zⱼ/T)`, with the arguments of `softmax`.

    Returns:
        An array shaped like `logits`. A masked class gives `-inf`, with zero gradient.

    Examples:
        >>> print(f"{jc.information.log_softmax([30.0, 0.0])[0]:.4e}")
        -9.3576e-14
    """
    shifted = simplex.shift(masked_logits("logits", logits, axis, where), temperature)
    _, log_p = simplex.softmax(shifted.logits)
    log_p = jnp.where(shifted.logits == -jnp.inf, -jnp.inf, log_p)
    return jnp.moveaxis(nan_unless(shifted.valid, log_p), -1, axis)


@compiled("axis", "temperature", "base")
def entropy_from_logits(
    logits: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    base: float | None = None,
) -> Array:
    """The entropy `−Σ p log p` of `p = softmax(logits)`, with the arguments of `softmax`.

    Returns:
        An array without the class axis, in nats, or in bits with `base=2`. A fully masked row gives 0.

    Examples:
        >>> print(jc.information.entropy_from_logits([3.0, 3.0, -np.inf], base=2))
        1.0
    """
    shifted = simplex.shift(masked_logits("logits", logits, axis, where), temperature)
    nats = _measures.entropy(*simplex.softmax(shifted.logits), shifted.logits)
    return _measures.in_base(nats, base, shifted.valid, logits, axis=axis)


@compiled("axis", "temperature", "base")
def kl_from_logits(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    base: float | None = None,
) -> Array:
    """`KL(p ‖ q) = Σ p log(p/q)` between the softmaxes of two arrays of one shape.

    `axis`, `where` and `temperature` are those of `softmax`, and apply to both.

    Returns:
        An array without the class axis, in nats, or in bits with `base=2`. It is never negative, and is
        `inf` where a class is masked in `q` alone.

    Examples:
        >>> print(f"{jc.information.kl_from_logits([0.0, 0.0], [0.0, 1e-4]):.4e}")
        1.2500e-09
    """
    *arguments, valid = _pairs.from_logits(*_both(p_logits, q_logits, axis, where), temperature)
    return _measures.in_base(_measures.kl_of_logits(*arguments), base, valid, p_logits, q_logits, axis=axis)


@compiled("axis", "temperature", "base")
def js_from_logits(
    p_logits: ArrayLike,
    q_logits: ArrayLike,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    base: float | None = None,
) -> Array:
    """The Jensen-Shannon divergence `½ KL(p ‖ m) + ½ KL(q ‖ m)`, `m = (p + q)/2`, between two softmaxes.

    The arguments are those of `kl_from_logits`.

    Returns:
        An array without the class axis, between 0 and one bit.

    Examples:
        >>> print(jc.information.js_from_logits([0.0, -np.inf], [-np.inf, 0.0], base=2))
        1.0
    """
    pair, _, _, valid = _pairs.from_logits(*_both(p_logits, q_logits, axis, where), temperature)
    return _measures.in_base(_measures.js(pair), base, valid, p_logits, q_logits, axis=axis)


def _both(
    p_logits: ArrayLike, q_logits: ArrayLike, axis: int, where: ArrayLike | None
) -> tuple[Array, Array]:
    p_logits, q_logits = same_shape(p_logits=p_logits, q_logits=q_logits)
    return masked_logits("p_logits", p_logits, axis, where), masked_logits("q_logits", q_logits, axis, where)

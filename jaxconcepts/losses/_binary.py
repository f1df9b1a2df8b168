"""Losses for two classes, elementwise."""

import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, compiled, nan_unless, not_negative, only_valid, same_shape
from jaxconcepts._core.numerics import log, softplus_both_ways, times


@compiled()
def hinge(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`max(0, 1 − y·f)`, elementwise on arrays of one shape. The slope at `y·f = 1` is 0.

    A target other than −1 or 1 gives NaN.

    Examples:
        >>> print(jc.losses.hinge([2.0, 0.5, 0.5], [1, -1, 0]))
        [0.  1.5 nan]
    """

    def loss(f: Array, y: Array) -> Array:
        margin = times(y, f)
        return jnp.where(margin < 1, 1 - margin, 0)

    f, y = same_shape(predictions=predictions, targets=targets, scalars=True)
    return only_valid(loss, (jnp.abs(y) == 1) & ~jnp.isnan(f), f, y)


@compiled()
def binary_log_loss(probabilities: ArrayLike, targets: ArrayLike) -> Array:
    """`−y log p − (1 − y) log(1 − p)`, unclipped, elementwise on arrays of one shape.

    A probability or a target outside [0, 1] gives NaN.

    Examples:
        >>> print(jc.losses.binary_log_loss([1.0, 0.0], [1, 1]))
        [ 0. inf]
    """

    def loss(p: Array, y: Array) -> Array:
        log_complement = jnp.where(p == 1, -jnp.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))
        return times(y, -log(p)) + times(1 - y, -log_complement)

    p, y = same_shape(probabilities=probabilities, targets=targets, scalars=True)
    return only_valid(loss, _is_probability(p) & _is_probability(y), p, y)


@compiled("positive_weight")
def sigmoid_binary_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, positive_weight: ArrayLike = 1.0
) -> Array:
    """`−w·y log σ(z) − (1 − y) log σ(−z)`, elementwise.

    Args:
        logits: `z`, of any shape. They may be infinite.
        targets: `y`, of the same shape: 0, 1 or a probability. Anything else gives NaN.
        positive_weight: `w`, a scalar or an array that broadcasts to `logits`, such as one weight a label.

    Examples:
        >>> print(f"{jc.losses.sigmoid_binary_cross_entropy(30.0, 1):.4e}")
        9.3576e-14
    """
    z, y = same_shape(logits=logits, targets=targets, scalars=True)
    weight, allowed = not_negative("positive_weight", positive_weight, shape=z.shape)

    def loss(z: Array, y: Array) -> Array:
        above, below = softplus_both_ways(z)
        return times(weight * y, below) + times(1 - y, above)

    return nan_unless(allowed, only_valid(loss, _is_probability(y) & ~jnp.isnan(z), z, y))


def _is_probability(x: Array) -> Array:
    return (x >= 0) & (x <= 1)

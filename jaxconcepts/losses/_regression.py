"""Losses of a residual."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, compiled, nan_unless, option, same_shape
from jaxconcepts._core.numerics import finite_part, magnitude


@compiled()
def squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`(y − f)²`, with no factor ½, elementwise on arrays of one shape.

    Examples:
        >>> print(jc.losses.squared_error([1.0, 2.0], [1.0, 5.0]))
        [0. 9.]
    """
    return _of_residual(jnp.square, predictions, targets)


@compiled()
def absolute_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`|y − f|`, elementwise on arrays of one shape. The slope at `y = f` is 0.

    Examples:
        >>> print(jc.losses.absolute_error([1.0, 2.0], [1.0, 5.0]))
        [0. 3.]
    """
    return _of_residual(magnitude, predictions, targets)


@compiled("delta")
def huber(predictions: ArrayLike, targets: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """`r²/2` for `|r| ≤ δ` and `δ(|r| − δ/2)` beyond, where `r = y − f`, elementwise on arrays of one shape.

    `delta` is a positive scalar, and may be `inf`.

    Examples:
        >>> print(jc.losses.huber([0.0, 0.0], [0.5, 3.0]))
        [0.125 2.5  ]
    """
    threshold, allowed = option("delta", delta, "positive", lambda x: x > 0)

    def loss(residual: Array) -> Array:
        slope = jnp.where(jnp.abs(residual) <= threshold, residual, jnp.copysign(threshold, residual))
        return slope * (residual - slope / 2)

    return nan_unless(allowed, _of_residual(loss, predictions, targets))


def _of_residual(loss: Callable[[Array], Array], predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`loss(y − f)`. A residual that is NaN or infinite gives the same, with zero derivatives."""
    predictions, targets = same_shape(predictions=predictions, targets=targets, scalars=True)
    residual = targets - predictions
    losses = jnp.where(jnp.isinf(residual), jnp.inf, loss(finite_part(residual)))
    return nan_unless(~jnp.isnan(residual), losses, residual)

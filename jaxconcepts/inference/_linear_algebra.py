"""Factoring tall matrices, and telling which parameters a singular one leaves free."""

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array

ROUNDINGS = 8
"""How many units in the last place a computed quantity is taken to be off by."""


def norm(x: Array, axis: int = -1) -> Array:
    """Euclidean norms whose squares need not fit the type."""
    largest = jnp.max(jnp.abs(x), axis, keepdims=True, initial=0)
    scale = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
    return jnp.squeeze(scale, axis) * jnp.linalg.norm(x / scale, axis=axis)


def triangular_factor(rows: Array) -> Array:
    """The square R of `rows = QR`, from a tree of small blocks so that rounding does not grow with height."""
    width = rows.shape[1]
    block = max(128, 8 * width)
    while len(rows) > block:
        blocks = jnp.pad(rows, ((0, -len(rows) % block), (0, 0))).reshape(-1, block, width)
        rows = jax.vmap(lambda part: jnp.linalg.qr(part, mode="r"))(blocks).reshape(-1, width)
    return jnp.linalg.qr(jnp.pad(rows, ((0, max(width - len(rows), 0)), (0, 0))), mode="r")


def unidentified(values: Array, vectors: Array, cutoff: Array) -> Array:
    """Which parameters take part in a direction whose singular value (or eigenvalue) is below `cutoff`.

    Rounding of the size of `cutoff` tilts those directions, the columns of `vectors`, by up to
    `cutoff / value` towards each of the others. A smaller part than that is not evidence.
    """
    null = values <= cutoff
    part = norm(jnp.where(null[None, :], vectors, 0))
    tilt = norm(vectors * jnp.where(null, 0, cutoff / values)[None, :])
    return part > jnp.minimum(tilt, 0.5 / len(values) ** 0.5)  # Some entry of a unit vector exceeds this.


def mark_unidentified(covariance: Array, free: Array) -> Array:
    """Give the `free` parameters an infinite variance, and NaN for their covariances, which do not exist."""
    marks = jnp.where(jnp.eye(len(free), dtype=bool), jnp.inf, jnp.nan)
    return jnp.where(free[:, None] | free[None, :], marks, covariance)

"""Factoring tall matrices, and telling which parameters a singular one leaves free. In NumPy or JAX alike."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import PyTree

ROUNDINGS = 8
"""How many units in the last place a computed quantity is taken to be off by."""


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any array is JAX's, else NumPy, which keeps 64 bits and compiles nothing."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def norm(x: Any, axis: int = -1) -> Any:
    """Euclidean norms whose squares need not fit the type."""
    xp = namespace(x)
    largest = abs(x).max(axis, keepdims=True, initial=0)
    scale = xp.where((largest > 0) & (largest < np.inf), largest, 1)
    return scale.squeeze(axis) * xp.sqrt(((x / scale) ** 2).sum(axis))


def triangular_factor(rows: Any) -> Any:
    """The square R of `rows = QR`."""
    xp, (height, width) = namespace(rows), rows.shape
    return xp.linalg.qr(rows if height >= width else xp.pad(rows, ((0, width - height), (0, 0))), mode="r")


def eigh(matrix: Any) -> tuple[Any, Any]:
    """Eigenvalues and vectors of the symmetric part. They are NaN, and nothing raises, if an entry is."""
    xp = namespace(matrix)
    finite = xp.isfinite(matrix).all()
    values, vectors = xp.linalg.eigh(xp.where(finite, matrix / 2 + matrix.T / 2, 0))
    return xp.where(finite, values, np.nan), vectors


def svd(matrix: Any) -> tuple[Any, Any]:
    """Singular values, NaN if an entry is, and right singular vectors as columns."""
    xp = namespace(matrix)
    finite = xp.isfinite(matrix).all()
    _, values, transposed = xp.linalg.svd(xp.where(finite, matrix, 0))
    return xp.where(finite, values, np.nan), transposed.T


def unidentified(values: Any, vectors: Any, cutoff: Any) -> Any:
    """Which parameters take part in a direction whose singular value (or eigenvalue) is below `cutoff`.

    Rounding of the size of `cutoff` tilts those directions, the columns of `vectors`, by up to
    `cutoff / value` towards each of the others. A smaller part than that is not evidence.
    """
    xp, null = namespace(values), values <= cutoff
    part = norm(xp.where(null[None, :], vectors, 0))
    tilt = norm(vectors * xp.where(null, 0, cutoff / values)[None, :])
    return part > xp.minimum(tilt, 0.5 / len(values) ** 0.5)  # Some entry of a unit vector exceeds this.


def mark_unidentified(covariance: Any, free: Any) -> Any:
    """Give the `free` parameters an infinite variance, and NaN for their covariances, which do not exist."""
    xp = namespace(covariance, free)
    marked = xp.where(free[:, None] | free[None, :], np.nan, covariance)
    return xp.where(xp.diag(free), np.inf, marked)

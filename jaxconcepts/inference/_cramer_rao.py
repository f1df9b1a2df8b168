"""The Cramér-Rao bound: the inverse of the information in a whole sample."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts import fisher
from jaxconcepts._core import Array, ArrayLike, PyTree, compiled, in_range
from jaxconcepts.inference._linear_algebra import ROUNDINGS, mark_unidentified, unidentified


@compiled("num_observations")
def covariance(matrix: fisher.Dense, *, num_observations: ArrayLike | None = None) -> Array:
    """The Cramér-Rao bound `(nF)⁻¹`: the least covariance of an unbiased estimate from n observations.

    Args:
        matrix: A dense Fisher per observation. Other structures drop the correlations that errors depend on.
        num_observations: n. By default, that of the data behind `matrix`.

    Returns:
        A square array in `ravel_pytree` order. A parameter that the matrix does not identify, to its own
        precision, has `inf` on the diagonal and NaN in the rest of its row and column. A matrix with a
        negative eigenvalue, as the observed information has away from a maximum, gives NaN throughout.

    Examples:
        >>> batch = jnp.full((3, 1), 0.5), None
        >>> matrix = jc.fisher.dense(lambda w, x: x @ w, jc.likelihoods.gaussian(), jnp.zeros(1), batch)
        >>> print(jc.inference.covariance(matrix, num_observations=16).round(4))
        [[0.25]]
    """
    if not isinstance(matrix, fisher.Dense):
        raise ValueError(
            f"matrix must be a dense Fisher, got {type(matrix).__name__}; use `fisher.dense`, "
            "or `laplace` for the other stored structures"
        )
    count = (
        matrix.num_observations
        if num_observations is None
        else in_range("num_observations", num_observations)
    )
    information = matrix.to_dense()
    diagonal = jax.lax.stop_gradient(jnp.abs(jnp.diag(information)))
    scale = jnp.sqrt(jnp.where(diagonal == 0, 1, diagonal))
    scales = jnp.outer(scale, scale)  # With a unit diagonal, the rank does not depend on the units.
    correlation = information / scales

    # Eigenvectors have no derivative at a repeated eigenvalue, so they only serve to fill the null space.
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(correlation))
    cutoff = ROUNDINGS * jnp.finfo(values.dtype).eps * jnp.max(values, initial=1)
    null = jnp.where(values[None, :] <= cutoff, vectors, 0)
    projector = jnp.matmul(null, null.T, precision="highest")
    inverse = jnp.linalg.inv(correlation + projector) - projector

    bound = (inverse + inverse.T) / 2 / scales / jnp.where(count == 0, 1, count)
    bound = mark_unidentified(bound, unidentified(values, vectors, cutoff) | (count == 0))
    return jnp.where(jnp.all(values >= -ROUNDINGS * cutoff), bound, jnp.nan)


@compiled("num_observations")
def standard_errors(matrix: fisher.Dense, *, num_observations: ArrayLike | None = None) -> PyTree:
    """The roots of the diagonal of `covariance`, as a pytree like the parameters.

    Examples:
        >>> batch = jnp.array([[1.0, 0.0]] * 4), None
        >>> matrix = jc.fisher.dense(lambda w, x: x @ w, jc.likelihoods.gaussian(), jnp.zeros(2), batch)
        >>> print(jc.inference.standard_errors(matrix))
        [0.5 inf]
    """
    variances = jnp.diag(covariance(matrix, num_observations=num_observations))
    return ravel_pytree(matrix.diagonal())[1](jnp.sqrt(variances))

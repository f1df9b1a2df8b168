"""The Cramér-Rao bound: the inverse of the information in a whole sample."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import Array, ArrayLike, PyTree, compiled, in_range, refuse_if
from jaxconcepts._core.numerics import nonzero
from jaxconcepts.inference._linear_algebra import ROUNDINGS, mark_unidentified, unidentified
from jaxconcepts.matrices import Dense, total_count


def covariance(matrix: Dense, *, num_observations: ArrayLike | None = None) -> Array:
    """The Cramér-Rao bound `(nF)⁻¹`: the least covariance of an unbiased estimate from n observations.

    Args:
        matrix: A dense Fisher per observation. Other structures drop the correlations that errors depend on.
        num_observations: n. By default, that of the data behind `matrix`.

    Returns:
        A square array in `ravel_pytree` order. A parameter that the matrix does not identify
        has `inf` on the diagonal and NaN in the rest of its row and column. Float32 can tell that only of an
        unused parameter, so any other singular matrix is refused in it. A matrix with a negative eigenvalue,
        as the observed information has away from a maximum, gives NaN throughout.

    Examples:
        >>> batch = jnp.full((3, 1), 0.5), None
        >>> matrix = jc.fisher.dense(lambda w, x: x @ w, jc.likelihoods.gaussian(1), jnp.zeros(1), batch)
        >>> print(jc.inference.covariance(matrix, num_observations=16).round(4))
        [[0.25]]
    """
    if not isinstance(matrix, Dense):
        raise ValueError(
            f"matrix must be a dense Fisher, got {type(matrix).__name__}; use `fisher.dense`, "
            "or `laplace` for the other stored structures"
        )
    count = total_count(
        matrix, None if num_observations is None else in_range("num_observations", num_observations)
    )
    bound, lost = _bound(matrix, count)
    refuse_if(
        lost,
        "matrix must be regular to float32's precision, got one that is singular to it: either the data do "
        "not identify some parameters, or rounding has lost the difference; centre the inputs, turn on "
        "`jax_enable_x64`, or use `inference.maximum_likelihood`, which can tell",
    )
    return bound


@compiled()
def _bound(matrix: Dense, count: Array) -> tuple[Array, Array]:
    information = matrix.to_dense()
    diagonal = jax.lax.stop_gradient(jnp.abs(jnp.diag(information)))
    scale = jnp.sqrt(nonzero(diagonal))
    scales = jnp.outer(scale, scale)  # With a unit diagonal, the rank does not depend on the units.
    correlation = information / scales

    projector, free, is_semidefinite = _null_space(jax.lax.stop_gradient(correlation))
    inverse = jnp.linalg.inv(correlation + projector) - projector

    bound = (inverse + inverse.T) / 2 / scales / nonzero(count)
    bound = mark_unidentified(bound, free | (count == 0))
    # In float32 a column of years is as good as collinear with the intercept.
    lost = jnp.any(free & (diagonal != 0)) & (count != 0) & (bound.dtype.itemsize < 8)
    return jnp.where(is_semidefinite & ~lost, bound, jnp.nan), is_semidefinite & lost


def _null_space(correlation: Array) -> tuple[Array, Array, Array]:
    """The projector onto it, the parameters in it, and whether no eigenvalue is negative."""
    rounding = ROUNDINGS * jnp.finfo(correlation.dtype).eps

    def by_eigenvectors() -> tuple[Array, Array, Array]:
        # Under `vmap` it must wait its turn: on a CPU, two batched LAPACK calls at once block each other.
        values, vectors = jnp.linalg.eigh(jnp.where(is_regular, 0, correlation))
        cutoff = rounding * jnp.max(values, initial=1)
        null = jnp.where(values[None, :] <= cutoff, vectors, 0)
        projector = jnp.matmul(null, null.T, precision="highest")
        return projector, unidentified(values, vectors, cutoff), jnp.all(values >= -ROUNDINGS * cutoff)

    # Most matrices are clearly regular, which Cholesky's method shows in a tenth of the time.
    margin = 2 * rounding * jnp.max(jnp.sum(jnp.abs(correlation), 0), initial=1)
    lowered = correlation - margin * jnp.eye(len(correlation), dtype=correlation.dtype)
    is_regular = jnp.isfinite(jnp.trace(jnp.linalg.cholesky(lowered)))
    none = jnp.zeros_like(correlation), jnp.zeros_like(correlation[0], bool), is_regular
    return jax.lax.cond(is_regular, lambda: none, by_eigenvectors)


def standard_errors(matrix: Dense, *, num_observations: ArrayLike | None = None) -> PyTree:
    """The roots of the diagonal of `covariance`, as a pytree like the parameters.

    Examples:
        >>> batch = jnp.array([[1.0, 0.0]] * 4), None
        >>> matrix = jc.fisher.dense(lambda w, x: x @ w, jc.likelihoods.gaussian(1), jnp.zeros(2), batch)
        >>> print(jc.inference.standard_errors(matrix))
        [0.5 inf]
    """
    return _root_of_diagonal(covariance(matrix, num_observations=num_observations), matrix.template)


@compiled()
def _root_of_diagonal(bound: Array, template: PyTree) -> PyTree:
    return ravel_pytree(template)[1](jnp.sqrt(jnp.diag(bound)))

"""The standard error of a function of the parameters, to first order."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, completed, precise, restricted
from jaxconcepts.inference._linear_algebra import norm
from jaxconcepts.inference._singularities import guarded
from jaxconcepts.inference._vector import ravel, unravel


@precise("function")
def delta_method(
    function: Callable[[PyTree], PyTree], params: PyTree, errors: PyTree, root: Array, null_space: Array
) -> tuple[PyTree, PyTree]:
    """The function's value and its error, from the fields of an `Estimate`."""
    fitted = restricted(params, errors)

    def of_vector(vector: Array) -> PyTree:
        moved = completed(unravel(vector, fitted), params)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, vector.dtype), function(moved))

    def error_of(slopes: Array) -> Array:
        rows, undefined = slopes.reshape(-1, len(root)), jnp.isnan(root).any(1)[:, None]
        error = norm(rows @ jnp.where(undefined, 0, root))
        rounding = jnp.finfo(root.dtype).eps ** 0.5 * norm(jnp.abs(rows) @ jnp.abs(null_space))
        error = jnp.where(norm(rows @ null_space) > rounding, jnp.inf, error)
        return jnp.where((undefined.T & (rows != 0)).any(1), jnp.nan, error).reshape(slopes.shape[:-1])

    vector = ravel(fitted)
    smooth = guarded(of_vector, vector)
    return smooth(vector), jax.tree.map(error_of, jax.jacfwd(smooth)(vector))

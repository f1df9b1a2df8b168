"""The largest eigenvalues of a matrix, and their eigenvectors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from matfree import decomp

from jaxconcepts._core import Array, PyTree, check_count, in_range, nan_where, precise
from jaxconcepts._core.numerics import nonzero
from jaxconcepts.matrices._protocol import Matrix
from jaxconcepts.matrices._vectors import template_of

_LANCZOS_STEPS = 24
_MAX_RESTARTS = 200
_MAX_DIRECT = 2048  # Up to here, decomposing a dense matrix takes about a second.


@precise("k", "tolerance")
def eigenpairs(key: Array, matrix: Matrix, k: int, *, tolerance: float | None = None) -> tuple[Array, PyTree]:
    """The `k` largest eigenvalues in descending order, and their unit eigenvectors.

    An operator or a large dense matrix goes through restarted Lanczos iterations, one eigenpair after the
    other so that a repeated eigenvalue is found each time. A pair that does not converge is NaN.

    Args:
        key: For the iterations' starts.
        matrix: Any structure.
        k: How many pairs.
        tolerance: The iterations stop at a residual `‖F v − λ v‖` of this times the largest eigenvalue.
            The default is the rounding error to the power ⅔: 2e-5 in float32, 4e-11 in float64.

    Returns:
        `(k,)` values, and a pytree like the parameters with a leading axis of `k` vectors.

    Examples:
        >>> batch = np.diag([1.0, 2.0, 3.0]), None
        >>> matrix = jc.fisher.operator(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(3), batch)
        >>> values, vectors = jc.matrices.eigenpairs(jax.random.key(0), matrix, 2)
        >>> print(f"{values[0]:.3f} {values[1]:.3f}", vectors.shape)
        3.000 1.333 (2, 3)
    """
    check_count("k", k)
    flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, template_of(matrix)))
    accepted = jnp.finfo(flat.dtype).eps ** (2 / 3) if tolerance is None else in_range("tolerance", tolerance)
    if k > flat.size:
        raise ValueError(f"k must be at most the number of parameters, {flat.size}, got {k}")

    if hasattr(matrix, "decomposed"):
        spectral = matrix.decomposed()
        values, positions = jax.lax.top_k(spectral.eigenvalues(), k)
        units = jax.vmap(unravel)(jax.nn.one_hot(positions, flat.size, dtype=flat.dtype))
        return values, jax.vmap(spectral.from_eigenbasis)(units)
    if hasattr(matrix, "eigenvalues") and flat.size <= _MAX_DIRECT:
        values, vectors = jnp.linalg.eigh(matrix.to_dense())
        return values[::-1][:k], jax.vmap(unravel)(vectors.T[::-1][:k])
    starts = jax.random.normal(key, (k, flat.size), flat.dtype)
    values, vectors = _deflate(lambda x: ravel_pytree(matrix.matvec(unravel(x)))[0], starts, accepted)
    return values, jax.vmap(unravel)(vectors)


def _deflate(matvec: Callable[[Array], Array], starts: Array, tolerance: Any) -> tuple[Array, Array]:
    def next_pair(found: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], None]:
        values, vectors = found

        def project(x: Array) -> Array:
            x -= (vectors @ x) @ vectors
            return x - (vectors @ x) @ vectors  # Again, since the first may cancel nearly all of it.

        def unconverged(state: tuple[Array, Array, Array, Array]) -> Array:
            value, _, residual, _ = state
            return residual > tolerance * jnp.maximum(jnp.abs(values[0]), jnp.abs(value))

        def restart(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            return *_top_ritz_pair(deflated, project(state[1])), state[3] + 1

        def deflated(x: Array) -> Array:
            # A pair that is found sinks below the rest, which may be negative.
            return project(matvec(project(x))) + floor * (x - project(x))

        first = project(starts[index])
        floor = jnp.minimum(2 * first @ matvec(first) / (first @ first), 0)

        start = jnp.zeros_like(values[0]), starts[index], jnp.full_like(values[0], jnp.inf), jnp.array(0)
        last = jax.lax.while_loop(
            lambda state: unconverged(state) & (state[3] < _MAX_RESTARTS), restart, start
        )
        vector = project(last[1])
        value, vector = nan_where(unconverged(last), (last[0], vector / jnp.linalg.norm(vector)))
        return (values.at[index].set(value), vectors.at[index].set(vector)), None

    empty = jnp.zeros_like(starts[:, 0]), jnp.zeros_like(starts)
    (values, vectors), _ = jax.lax.scan(next_pair, empty, jnp.arange(len(starts)))
    order = jnp.argsort(-values)
    return values[order], vectors[order]


def _top_ritz_pair(matvec: Callable[[Array], Array], start: Array) -> tuple[Array, Array, Array]:
    """The best eigenvalue and eigenvector in a Krylov space, and the norm of their residual."""
    steps = min(_LANCZOS_STEPS, start.size)
    start = start / jnp.linalg.norm(start)
    # Lanczos squares its vectors, which a very confident model's tiny curvature would not survive.
    scale = nonzero(jnp.max(jnp.abs(matvec(start))))
    lanczos = decomp.tridiag_sym(steps, materialize=False, custom_vjp=False)
    basis, (diagonal, couplings), remainder, _ = lanczos(lambda x: matvec(x) / scale, start)

    # Once a coupling vanishes the space is exhausted, and what follows is noise or NaN.
    couplings = jnp.append(couplings, jnp.linalg.norm(remainder))
    coupled = jnp.cumprod(couplings > 8 * jnp.finfo(start.dtype).eps * jax.lax.cummax(jnp.abs(diagonal))) > 0
    valid = jnp.append(True, coupled[:-1])
    couplings = jnp.where(coupled, couplings, 0)
    lower = jnp.diag(jnp.where(valid, diagonal, diagonal[0] - 1)) + jnp.diag(couplings[:-1], -1)
    values, vectors = jnp.linalg.eigh(lower, symmetrize_input=False)
    vector = vectors[:, -1] @ jnp.where(valid[:, None], basis, 0)
    return scale * values[-1], vector, scale * jnp.abs(couplings[-1] * vectors[-1, -1])

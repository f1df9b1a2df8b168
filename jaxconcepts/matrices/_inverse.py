"""Square roots of positive definite matrices, and their inverses, for use within a training step.

On a CPU they are made of matrix products: LAPACK's threads spin after each call, which slows the next steps
by half.
"""

import jax
import jax.numpy as jnp
from jax.lax import dynamic_slice_in_dim, dynamic_update_slice_in_dim
from jax.scipy.linalg import solve_triangular

from jaxconcepts._core import Array, on_cpu, over_devices, varying_like

_SIZE_STEP = 96
_LEAST_PANEL, _MOST_PANELS = 32, 16
_MAX_ELIMINATED = 1024
"""For one larger root, LAPACK saves more time than its idle threads waste."""


def root_of(matrix: Array) -> Array:
    """The lower triangular `L` of `L Lᵀ`. It holds a NaN if there is none."""
    if on_cpu() and len(matrix) <= _MAX_ELIMINATED:
        return _eliminate(matrix[None])[0][0].T
    return jnp.linalg.cholesky(matrix)


def inverse_roots(factors: list[Array]) -> list[Array]:
    """`L⁻¹` for each `L Lᵀ`, a stack `(blocks, n, n)` or a diagonal. Similar sizes share a compiled loop."""
    inverses = {index: jax.lax.rsqrt(factor) for index, factor in enumerate(factors) if factor.ndim == 2}
    groups: dict[int, list[int]] = {}
    for index, factor in enumerate(factors):
        if factor.ndim == 3:
            groups.setdefault(factor.shape[-1] // _SIZE_STEP, []).append(index)
    for group in groups.values():
        widest = max(factors[index].shape[-1] for index in group)
        stacked = jnp.concatenate([_padded(factors[index], widest) for index in group])
        stacked = over_devices(_invert, stacked)
        for index in group:
            count, size, _ = factors[index].shape
            inverses[index], stacked = stacked[:count, :size, :size], stacked[count:]
    return [inverses[index] for index in range(len(factors))]


def _invert(matrices: Array) -> Array:
    def by_cholesky(matrices: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)
        return solve_triangular(jnp.linalg.cholesky(matrices), varying_like(identity, matrices), lower=True)

    return _eliminate(matrices)[1] if on_cpu() else by_cholesky(matrices)


@jax.jit
def _eliminate(matrices: Array) -> tuple[Array, Array]:
    """`Lᵀ` and `L⁻¹`: the row operations that turn `L Lᵀ` into the first turn the identity into the second.

    A panel's rows are reduced one by one, and then clear all later rows in one product. Those hold the
    identity's columns left of the panel, and their own from there on.
    """
    count, size, _ = matrices.shape
    panels = 1 if size <= 2 * _LEAST_PANEL else min(size // _LEAST_PANEL, _MOST_PANELS)
    width = -(-size // panels)
    column, line = jnp.arange(panels * width)[None, None], jnp.arange(width)[None, :, None]
    identity = jnp.broadcast_to(jnp.eye(width, dtype=matrices.dtype), (count, width, width))

    def reduce_panel(work: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        def reduce_row(index: Array, panel: Array) -> Array:
            multiples = jnp.where(line < index, dynamic_slice_in_dim(panel, start + index, 1, 2), 0)
            row = dynamic_slice_in_dim(panel, index, 1, 1) - multiples.mT @ panel
            row *= jax.lax.rsqrt(dynamic_slice_in_dim(row, start + index, 1, 2))
            return dynamic_update_slice_in_dim(panel, row, index, 1)

        panel = jnp.concatenate([dynamic_slice_in_dim(work, start, width, 1), identity], 2)
        panel, corner = jnp.split(jax.lax.fori_loop(0, width, reduce_row, panel), [column.size], 2)
        rows, is_later = dynamic_update_slice_in_dim(panel, corner, start, 2), column >= start + width
        work = jnp.where((column < start) | is_later, work, 0) - jnp.where(is_later, panel, 0).mT @ rows
        return work, (panel, rows)

    stacks = jax.lax.scan(reduce_panel, _padded(matrices, column.size), width * jnp.arange(panels))[1]
    upper, inverse = (jax.lax.collapse(stack.swapaxes(0, 1), 1, 3)[:, :size, :size] for stack in stacks)
    return jnp.triu(upper), jnp.tril(inverse)


def _padded(matrices: Array, size: int) -> Array:
    """With an identity below and to the right, which leaves the inverse as it is."""
    filler = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), (len(matrices), size, size))
    return filler.at[:, : matrices.shape[1], : matrices.shape[2]].set(matrices)

"""Inverses of positive definite factors, made of matrix products.

LAPACK would do, but on a CPU its threads spin after each call, which slows the next steps by half.
"""

import jax
import jax.numpy as jnp

from jaxconcepts._types import Array

_SIZE_STEP = 96
_MAX_UNBLOCKED = 32
_BLOCKS = 8


def invert_all(factors: list[Array]) -> list[Array]:
    """Of stacks `(blocks, n, n)` or diagonals `(blocks, n)`. Similar sizes share a loop, to compile less."""
    inverses = {index: 1 / factor for index, factor in enumerate(factors) if factor.ndim == 2}
    groups: dict[int, list[int]] = {}
    for index, factor in enumerate(factors):
        if factor.ndim == 3:
            groups.setdefault(factor.shape[-1] // _SIZE_STEP, []).append(index)
    for group in groups.values():
        widest = max(factors[index].shape[-1] for index in group)
        roots = _inverse_cholesky(jnp.concatenate([_padded(factors[index], widest) for index in group]))
        stacked = roots.mT @ roots
        for index in group:
            count, size, _ = factors[index].shape
            inverses[index], stacked = stacked[:count, :size, :size], stacked[count:]
    return [inverses[index] for index in range(len(factors))]


def _inverse_cholesky(matrices: Array) -> Array:
    """`L⁻¹` for each `L Lᵀ`: the row operations that turn it into `Lᵀ` turn the identity into `L⁻¹`.

    Both share one array. Left of the current block it holds the identity's columns, and right of it its own.
    """
    size = matrices.shape[-1]
    if size == 1:
        return jax.lax.rsqrt(matrices)
    width = 1 if size <= _MAX_UNBLOCKED else -(-size // _BLOCKS)
    steps = -(-size // width)
    position, times = jnp.arange(steps * width), jnp.multiply if width == 1 else jnp.matmul

    def eliminate(step: Array, work: Array) -> Array:
        start, block = step * width, position // width - step
        rows = jax.lax.dynamic_slice_in_dim(work, start, width, axis=1)
        root = _inverse_cholesky(jax.lax.dynamic_slice_in_dim(rows, start, width, axis=2))
        unit = (position[None, None] == start + jnp.arange(width)[None, :, None]).astype(work.dtype)
        along, down = block[None, None], block[None, :, None]
        rows = times(root, jnp.where(along == 0, unit, rows))
        # The block's own rows are replaced, those below it are reduced, and those above it are done.
        multiples = jnp.where(along > 0, rows, -unit).mT
        replaced = (down == 0) | ((along == 0) & (down > 0))
        return jnp.where(replaced, 0, work) - times(multiples, rows)

    work = jax.lax.fori_loop(0, steps, eliminate, _padded(matrices, steps * width))
    return jnp.tril(work[:, :size, :size])


def _padded(matrices: Array, size: int) -> Array:
    """With an identity below and to the right, which leaves the inverse as it is."""
    filler = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), (len(matrices), size, size))
    return filler.at[:, : matrices.shape[1], : matrices.shape[2]].set(matrices)

"""Inverse square roots of many positive definite factors at once.

On a CPU they are made of matrix products: LAPACK's threads spin after each call, which slows the next steps
of a training loop by half.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxconcepts._core import Array, on_cpu, over_devices, varying_like

_SIZE_STEP = 96
_MAX_UNBLOCKED = 32
_BLOCKS = 8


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

    return _eliminate(matrices) if on_cpu() else by_cholesky(matrices)


@jax.jit
def _eliminate(matrices: Array) -> Array:
    """The row operations that turn `L Lᵀ` into `Lᵀ` turn the identity into `L⁻¹`.

    Both share one array: left of the current block it holds the identity's columns, and right of it its own.
    """
    size = matrices.shape[-1]
    if size == 1:
        return jax.lax.rsqrt(matrices)
    width = 1 if size <= _MAX_UNBLOCKED else -(-size // _BLOCKS)
    steps = -(-size // width)
    position, times = jnp.arange(steps * width), jnp.multiply if width == 1 else jnp.matmul

    def reduce(step: Array, work: Array) -> Array:
        start, block = step * width, position // width - step
        rows = jax.lax.dynamic_slice_in_dim(work, start, width, axis=1)
        root = _eliminate(jax.lax.dynamic_slice_in_dim(rows, start, width, axis=2))
        unit = (position[None, None] == start + jnp.arange(width)[None, :, None]).astype(work.dtype)
        along, down = block[None, None], block[None, :, None]
        rows = times(root, jnp.where(along == 0, unit, rows))
        multiples = jnp.where(along > 0, rows, -unit).mT
        return jnp.where((down == 0) | (along == 0), 0, work) - times(multiples, rows)

    work = jax.lax.fori_loop(0, steps, reduce, _padded(matrices, steps * width))[:, :size, :size]
    return jnp.tril(work)


def _padded(matrices: Array, size: int) -> Array:
    """With an identity below and to the right, which leaves the inverse as it is."""
    filler = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), (len(matrices), size, size))
    return filler.at[:, : matrices.shape[1], : matrices.shape[2]].set(matrices)

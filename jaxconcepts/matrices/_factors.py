"""One layer's Kronecker factors and their eigenvectors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, added, align, over_devices
from jaxconcepts._core.numerics import nonzero
from jaxconcepts._network import StoredLayout


class Factors(NamedTuple):
    """One layer's `left ⊗ right`. A factor is `(blocks, n, n)`, or `(blocks, n)` if it is diagonal."""

    layout: StoredLayout
    terms: tuple[tuple[Array, ...], ...]
    """One `(left, right)`, or two for a weight that is also used transposed. Kept apart, they can merge.

    Where only some rows reach a block, as for an expert, a third array of shape `(blocks,)` holds their share
    of the weight. Both factors have counted the other rows as zeros, so the product is divided by it.
    """

    def pooled(self) -> tuple[Array, Array]:
        """The one product that has the same partial traces as the sum of the terms."""
        lefts = [
            left / align(nonzero(share[0]), left.ndim) if share else left for left, _, *share in self.terms
        ]
        rights = [term[1] for term in self.terms]
        if len(self.terms) == 1:
            return lefts[0], rights[0]
        left_traces, right_traces = ([diagonal_of(f).sum(-1) for f in side] for side in (lefts, rights))
        total = added(map(jnp.multiply, left_traces, right_traces))
        shares = [trace / nonzero(total) for trace in right_traces]
        return _combination(shares, lefts), _combination(left_traces, rights)


class Basis(NamedTuple):
    """One layer's eigenvectors, as the columns of `(blocks, n, n)` arrays. `None` is the identity."""

    layout: StoredLayout
    left: Array | None
    right: Array | None


def is_factors(node: Any) -> bool:
    return isinstance(node, Factors)


def diagonal_of(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diagonal(factor, axis1=1, axis2=2)


def each_block(decompose: Callable[[Array], Any], factor: Array) -> Any:
    """On a CPU one block after the other, since two batched LAPACK calls at once wait for each other."""
    in_turn = functools.partial(jax.lax.map, decompose)
    return jax.lax.platform_dependent(factor, cpu=in_turn, default=jax.vmap(decompose))


def add_factors(factors: list[Array]) -> Array:
    """Their sum, which is diagonal only if all of them are."""
    if any(factor.ndim == 3 for factor in factors):
        factors = [jax.vmap(jnp.diag)(factor) if factor.ndim == 2 else factor for factor in factors]
    return added(factors)


def eigh(factor: Array) -> tuple[Array, Array | None]:
    """A factor's eigenvalues, and its eigenvectors or `None` if it is diagonal."""
    if factor.ndim == 2:
        return factor, None
    values, vectors = each_block(jnp.linalg.eigh, factor)
    return jnp.maximum(values, 0), vectors  # A factor is a sum of squares: anything below is rounding.


def eigh_all(factors: list[Array]) -> list[tuple[Array, Array | None]]:
    """`eigh` of each. Those of one size go together, as an accelerator's batch or shared among devices."""
    found = {index: eigh(factor) for index, factor in enumerate(factors) if factor.ndim == 2}
    for size in sorted({factor.shape[-1] for factor in factors if factor.ndim == 3}):
        group = [i for i, factor in enumerate(factors) if factor.shape[1:] == (size, size)]
        values, vectors = over_devices(eigh, jnp.concatenate([factors[index] for index in group]))
        for index in group:
            count = len(factors[index])
            found[index], values, vectors = (values[:count], vectors[:count]), values[count:], vectors[count:]
    return [found[index] for index in range(len(factors))]


def _combination(weights: list[Array], factors: list[Array]) -> Array:
    return add_factors(
        [align(weight, factor.ndim) * factor for weight, factor in zip(weights, factors, strict=True)]
    )

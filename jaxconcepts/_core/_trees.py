"""Small operations on pytrees: masks, types, means and NaN."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core._inputs import as_arrays, is_concrete
from jaxconcepts._core._types import Array, PyTree
from jaxconcepts._core.numerics import nonzero


def cast_like(result: Array, original: Any) -> Array:
    """Round `result` back to the type of `original`, if that is a floating one."""
    dtype = jnp.result_type(original)
    return result.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else result


def added(trees: Iterable[PyTree]) -> PyTree:
    """The sum of one or more arrays or pytrees. NumPy's arrays stay NumPy's."""
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)


def divide(total: PyTree, weight: Array) -> PyTree:
    """A pytree of sums as means, which are 0 if there is no weight."""
    return jax.tree.map(lambda leaf: leaf / nonzero(weight).astype(leaf.dtype), total)


def nan_where(spoilt: Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(spoilt, jnp.nan, leaf), tree)


def has_finite_sum(tree: PyTree) -> Array:
    """A NaN or an infinity shows in the sum, which XLA forms several times as fast as `all_finite`."""
    sums = [jnp.sum(leaf, dtype=jnp.result_type(leaf, jnp.float32)) for leaf in jax.tree.leaves(tree)]
    # Were they added up, XLA would repeat all the additions in every kernel that reads the result.
    return jnp.all(jnp.isfinite(jnp.array(sums)))


def all_finite(tree: PyTree) -> Array:
    finite = jax.tree.map(lambda leaf: jnp.all(jnp.isfinite(leaf)), tree)
    return jax.tree.reduce(jnp.logical_and, finite, jnp.array(True))


def is_function(node: Any) -> bool:
    """Whether `node` is there to be called. A module of booleans or shardings only describes another."""
    if not callable(node) or isinstance(node, type):
        return False
    leaves = [] if isinstance(node, jax.tree_util.Partial) else jax.tree.leaves(node)
    if any(isinstance(leaf, jax.sharding.Sharding) for leaf in leaves):
        return False
    return not leaves or not all(getattr(leaf, "dtype", type(leaf)) == bool for leaf in leaves)  # noqa: E721


def broadcast_mask(mask: Any, params: PyTree) -> PyTree:
    """A flag for each leaf. As in optax, `mask` is a prefix of `params`, or a function that makes one."""
    mask = True if mask is None else mask(params) if is_function(mask) else mask
    try:
        return jax.tree.broadcast(mask, params)
    except ValueError as error:
        expected, got = jax.tree.structure(params), jax.tree.structure(mask)
        raise ValueError(f"mask must be a prefix of the parameters, {expected}, got {got}") from error


def static_mask(mask: Any, params: PyTree) -> PyTree:
    """`broadcast_mask` in Python booleans, for a mask that decides which leaves there are."""
    if mask is None:
        return None

    def fixed(flag: Any) -> bool:
        if jnp.shape(flag) or not is_concrete(flag):
            raise ValueError(f"mask must hold a static True or False for each leaf, got {flag!r}")
        return bool(flag)

    return jax.tree.map(fixed, broadcast_mask(mask, as_arrays(params)))


def is_none(node: Any) -> bool:
    return node is None


def restricted(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` with `None` wherever `like` has it."""
    return jax.tree.map(lambda own, leaf: None if own is None else leaf, like, tree, is_leaf=is_none)


def completed(part: PyTree, whole: PyTree) -> PyTree:
    """`part` with what `whole` has in place of each `None`."""
    return jax.tree.map(lambda own, leaf: leaf if own is None else own, part, whole, is_leaf=is_none)


def only_flagged(flags: PyTree, tree: PyTree) -> PyTree:
    """`tree` with `None` wherever the static `flags` are false."""
    return jax.tree.map(lambda flag, leaf: leaf if flag else None, flags, tree)


def children_of(node: Any) -> tuple[dict[str, Any], Any] | None:
    """A node's children by the names that checkpoints give them, and its own structure. A leaf has none."""
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
    if pairs and not pairs[0][0]:
        return None
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, treedef


def where_masked(mask: Any, chosen: PyTree, otherwise: PyTree = None) -> PyTree:
    """`chosen` where `mask` is true, and `otherwise` (zeros by default) elsewhere."""
    if mask is None:
        return chosen

    def select(flag: Any, leaf: Array, other: Array) -> Array:
        if jnp.shape(flag) not in ((), leaf.shape):
            raise ValueError(f"mask must hold scalars or arrays of shape {leaf.shape}, got {jnp.shape(flag)}")
        return jnp.where(flag, leaf, other)

    otherwise = jax.tree.map(jnp.zeros_like, chosen) if otherwise is None else otherwise
    return jax.tree.map(select, broadcast_mask(mask, chosen), chosen, otherwise)

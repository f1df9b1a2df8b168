"""A pytree of parameters as one vector, in NumPy or JAX, and bounds for it."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxconcepts._core import PyTree, as_arrays, children_of, is_none, refuse_if
from jaxconcepts.inference._linear_algebra import namespace


def ravel(tree: PyTree) -> Any:
    """As `ravel_pytree`, which would round NumPy's 64 bits."""
    xp = namespace(tree)
    return xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def unravel(vector: Any, like: PyTree) -> PyTree:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(like)]
    ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    parts = (vector[start:end].reshape(shape) for (start, end), shape in zip(ends, shapes, strict=True))
    return jax.tree.unflatten(jax.tree.structure(like), parts)


def ravel_bounds(
    bounds: Any, params: PyTree, select: Callable[[PyTree], PyTree], dtype: Any
) -> tuple[Any, Any]:
    """The lower and the upper bound of each number in `select(params)`."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (lower, upper), got {bounds!r}")
    sides = [
        _spread(side, params, default, "bounds")
        for side, default in zip(bounds, (-np.inf, np.inf), strict=True)
    ]
    lower, upper = (ravel(select(side)).astype(dtype) for side in sides)
    refuse_if(~(lower <= upper), f"bounds must be (lower, upper) with lower ≤ upper, got {bounds!r}")
    return lower, namespace(lower, upper).where(lower <= upper, upper, np.nan)


def _spread(bound: Any, params: PyTree, default: float, path: str) -> list[Any]:
    """A bound for each leaf. A scalar serves a whole subtree, and `None` or a missing key is no bound."""
    bound = default if bound is None else bound
    if params is None:
        return []
    if (found := children_of(params)) is None:
        if isinstance(bound, tuple | list):
            bound = jax.tree.map(lambda item: default if item is None else item, list(bound), is_leaf=is_none)
            bound = namespace(bound).asarray(bound)
        array = np.asarray(bound) if isinstance(bound, float | int) else as_arrays(bound)
        if not hasattr(array, "shape") or array.shape not in ((), np.shape(params)):
            got = getattr(array, "shape", array)
            raise ValueError(
                f"{path} must be a scalar or have its parameter's shape {np.shape(params)}, got {got}"
            )
        return [namespace(array).broadcast_to(array, np.shape(params))]

    children, treedef = found
    parts: dict[str, Any] | None
    if isinstance(bound, float | int | np.generic) or getattr(bound, "shape", None) == ():
        parts = dict.fromkeys(children, bound)
    elif (
        isinstance(bound, tuple | list | np.ndarray)
        and len(bound) == len(children)
        and isinstance(params, tuple | list)
    ):
        parts = dict(zip(children, bound, strict=True))
    else:
        parts = None if (given := children_of(bound)) is None else given[0]
    if parts is None or not parts.keys() <= children.keys():
        raise ValueError(f"{path} must be a scalar or be like the parameters, {treedef}, got {bound!r}")
    return [
        leaf
        for name, child in children.items()
        for leaf in _spread(parts.get(name), child, default, f"{path}[{name!r}]")
    ]

"""Maximising a costly function of one number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, is_tracing

_GOLDEN = (3 - 5**0.5) / 2


def maximise(function: Callable[[Array], Array], grid: Array, refinements: int) -> Array:
    """The best point of an even `grid`, improved by golden sections. NaN counts as the worst value."""

    def value(x: Array) -> Array:
        return jnp.nan_to_num(function(x), nan=-jnp.inf).astype(grid.dtype)

    def refine(state: Any, _: Any) -> tuple[Any, None]:
        # The best point lies between `near` and `far`, and the trial goes into the longer part.
        near, best, far, highest = state
        trial = best + _GOLDEN * (far - best)
        found = value(trial)
        is_better = found > highest
        return (
            jnp.where(is_better, best, trial),
            jnp.where(is_better, trial, best),
            jnp.where(is_better, far, near),
            jnp.maximum(found, highest),
        ), None

    _, values = _scan(lambda _, x: (None, value(x)), None, grid)
    best, spacing = grid[jnp.argmax(values)], grid[1] - grid[0]
    start = best - spacing, best, best + spacing, jnp.max(values)
    return _scan(refine, start, jnp.zeros(refinements))[0][1]


def _scan(step: Callable[[Any, Array], tuple[Any, Any]], state: Any, items: Array) -> tuple[Any, Any]:
    """Outside `jit` a Python loop, so that a step may go through a data loader one batch at a time."""
    if is_tracing():
        return jax.lax.scan(step, state, items)
    results = []
    for item in items:
        state, result = step(state, item)
        results.append(result)
    return state, jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)

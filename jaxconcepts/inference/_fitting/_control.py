"""Control flow that runs in Python on NumPy arrays, and is traced on JAX's.

A fit is written once with it. A bare call on a CPU then compiles only its passes over the data, and only
those that it comes to need, while under `jit` the whole fit is one program.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import jaxprs, on_cpu
from jaxconcepts.inference._linear_algebra import namespace

T = TypeVar("T")

_CPU_WIDTHS, _ACCELERATOR_WIDTHS = (128, 8), (2**16, 2**10)
"""How many mapped loops advance together: while there are many, and for the stragglers."""


def choose(condition: Any, chosen: T, otherwise: T) -> T:
    if namespace(condition) is np:
        return chosen if condition else otherwise
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def when(condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    if namespace(condition) is np:
        return compute() if condition else otherwise
    return jax.lax.cond(condition, compute, lambda: otherwise)


def each(function: Callable[[Any], T], items: Any) -> T:
    """The stacked results for the items along axis 0, one at a time."""
    if namespace(items) is np:
        return jax.tree.map(lambda *parts: np.stack(parts), *map(function, items))
    return jax.lax.map(function, items)


def loop(going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    if namespace(state) is jnp:
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def uneven_loop(going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """A `loop` in which, under `vmap`, those that have finished do not wait for the slowest."""
    if namespace(state) is np:
        return loop(going, step, state)
    state = jax.tree.map(jnp.asarray, state)

    @jax.custom_batching.custom_vmap
    def run(step: jaxprs.Traced, state: T) -> T:
        return jax.lax.while_loop(going, lambda state: step(state), state)

    @run.def_vmap
    def run_many(size: int, batched: Any, step: jaxprs.Traced, state: T) -> tuple[T, Any]:
        def spread(leaf: Any, has_axis: bool) -> Any:
            return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

        state = jax.tree.map(spread, state, batched[1])
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, batched[0])

        def advance(width: int, steps: int, state: T) -> T:
            """Some `steps` of the first `width` that are still going."""
            index = jnp.flatnonzero(jax.vmap(going)(state), size=width, fill_value=size)

            def pick(leaf: Any, has_axis: bool = True) -> Any:
                return leaf[jnp.where(index < size, index, index[0])] if has_axis else leaf

            def several(step: jaxprs.Traced, state: T) -> T:
                return jax.lax.while_loop(
                    lambda carry: (carry[0] < steps) & going(carry[1]),
                    lambda carry: (carry[0] + 1, step(carry[1])),
                    (0, state),
                )[1]

            picked = jax.tree.map(pick, step, batched[0]), jax.tree.map(pick, state)
            moved = jax.vmap(several, (axes, 0))(*picked)
            return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), state, moved)

        def until(left: int, width: int, steps: int, state: T) -> T:
            return jax.lax.while_loop(
                lambda state: jax.vmap(going)(state).sum() > left,
                lambda state: advance(min(width, size), steps, state),
                state,
            )

        # Many at once while there are many, and then the stragglers, so that few lanes run empty.
        wide, narrow = _CPU_WIDTHS if on_cpu() else _ACCELERATOR_WIDTHS
        if size > 4 * narrow:
            state = until(4 * narrow, wide, 2, state)
        return until(0, narrow, 32, state), jax.tree.map(lambda _: True, state)

    return run(jaxprs.trace(step, state), state)

"""The objective's own value and gradient, by which the steps of an exact structure are made and judged.

The caller's will not do. `optax.MultiSteps` gives a mean over several batches. And a GPU or TPU rounds the
operands of float32 products by default, whose noise would stop these steps thousands of times too early.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from jaxconcepts._core import Array, PyTree, on_cpu
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._setup import Setup


def unrounded() -> AbstractContextManager[Any]:
    """A CPU never rounds, and with the caller's setting the compiler merges our passes with theirs."""
    return nullcontext() if on_cpu() else jax.default_matmul_precision("highest")


def evaluated(
    setup: Setup, objective: Callable[[PyTree], Array], params: PyTree, given: Leaves
) -> tuple[Array, tuple[Leaves, Leaves]]:
    """The value, then the given gradients without this batch's rounding errors, and this batch's own."""

    def value_and_gradients() -> tuple[Array, Leaves]:
        value, grads = jax.value_and_grad(objective, allow_int=True)(params)
        own = setup.select(grads)
        return value, own if setup.axis_name is None else jax.lax.pmean(own, setup.axis_name)

    with unrounded():
        value, own = value_and_gradients()
    if not on_cpu():
        given = jax.tree.map(
            lambda old, rounded, new: old - rounded + new, given, value_and_gradients()[1], own
        )
    return value, (given, own)

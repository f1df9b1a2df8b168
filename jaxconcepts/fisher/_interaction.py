"""Finding out whether a model's examples interact, and acting on it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, nan_where, psum
from jaxconcepts.fisher._problem import Problem

M = TypeVar("M")

REFUSAL = (
    "the model's examples interact (as under batch norm in training mode, or one dropout mask for the "
    "batch) or it cannot run on a single example, so there are no per-example gradients; run it in "
    "evaluation mode, or use `fisher.dense` or `fisher.operator`, or `fisher.kfac` or `fisher.ekfac` "
    "with kind='sampled'"
)


def by_interaction(
    problem: Problem, split: Callable[[], M], whole: Callable[[], M] | None
) -> tuple[M, Array | None]:
    """The result of `split` if the examples are independent, else that of `whole`.

    Without `whole` it refuses. If that takes values to know, the result is NaN and a flag says so.
    """
    if problem.independent:
        return split(), None
    if problem.single is None:
        if whole is None:
            raise ValueError(REFUSAL)
        return whole(), None
    interact = _examples_interact(problem, problem.single.epsilon)
    if whole is None:
        return nan_where(interact, split()), interact
    return jax.lax.cond(interact, whole, split), None


def _examples_interact(problem: Problem, epsilon: float) -> Array:
    """Compare the batched model with the model on each example: their values, and one random VJP."""
    inputs = problem.usable(problem.examples).inputs

    def one_by_one(leaves: list[Array]) -> Array:
        examples = jax.tree.map(lambda leaf: leaf[:, None], inputs)
        return jax.vmap(problem.on_examples, (None, 0))(leaves, examples)[:, 0]

    leaves = jax.lax.stop_gradient(problem.leaves)
    outputs, pullback = jax.vjp(lambda leaves: problem.model(leaves, inputs), leaves)
    apart, pullback_apart = jax.vjp(one_by_one, leaves)
    finite = jnp.isfinite(outputs)
    cotangent = jnp.where(finite, jax.random.normal(jax.random.key(0), outputs.shape, outputs.dtype), 0)
    (gradients,), (gradients_apart,) = pullback(cotangent), pullback_apart(cotangent)

    def exceeds(difference: Array, bound: Array) -> Array:
        return ~(optax.tree.norm(difference) <= bound) & jnp.isfinite(bound)

    # Rounding can move a unit across a ReLU's kink, which changes a leaf's gradient far more than a value.
    tolerance, kink_tolerance = epsilon**0.6, 0.02
    outputs, apart = jnp.where(finite, outputs, 0), jnp.where(finite, apart, 0)
    differ = exceeds(apart - outputs, tolerance * optax.tree.norm(outputs))
    noise = tolerance * optax.tree.norm(gradients)
    for gradient, other in zip(gradients, gradients_apart, strict=True):
        differ |= exceeds(other - gradient, noise + kink_tolerance * optax.tree.norm(gradient))
    return psum(differ.astype(int), problem.options.axis_name) > 0

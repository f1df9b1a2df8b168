"""Finding out from values whether a model's examples interact, and acting on it."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, align, nan_where, psum
from jaxconcepts._network._model import Outputs, TracedModel

R = TypeVar("R")

INTERACTION = (
    "the model's examples interact (as under batch norm in training mode, one dropout mask for the batch, or "
    "an array with a row for each example that is not among the inputs) or it cannot run on a single "
    "example, so there are no per-example gradients; run it in evaluation mode, and pass such arrays as "
    "inputs"
)


def by_interaction(
    model: TracedModel, split: Callable[[], R], whole: Callable[[], R] | None, refusal: str = INTERACTION
) -> R:
    """The result of `split` if the examples are known to be independent, else that of `whole`.

    Without `whole` it refuses or, if that rests on `model.interacts`, gives NaN.
    """
    if model.independent:
        return split()
    if model.interacts is None:
        if whole is None:
            raise ValueError(refusal)
        return whole()
    if whole is None:
        return nan_where(model.interacts, split())
    return jax.lax.cond(model.interacts, whole, split)


def compared(model: TracedModel) -> TracedModel:
    """The model with `interacts` set if no proof holds. That costs two gradients on the whole batch."""
    if model.independent or model.single is None:
        return model
    leaves, inputs = jax.lax.stop_gradient((model.leaves, model.safe_inputs()))
    differ = _differs_one_by_one(model, leaves, inputs)
    if model.epsilon > jnp.finfo(jnp.float32).eps:
        differ |= _differs_beside_a_copy(model, leaves, inputs)
    return dataclasses.replace(model, interacts=psum(differ.astype(int), model.axis_name) > 0)


def _differs_one_by_one(model: TracedModel, leaves: list[Array], inputs: PyTree) -> Array:
    """Compare the batched model with the model on each example: their values, and one random VJP."""

    def one_by_one(leaves: list[Array]) -> Outputs:
        examples = jax.tree.map(lambda leaf: leaf[:, None], inputs)
        outputs = jax.vmap(lambda example: model.apply(leaves, example, constant=True))(examples)
        return tuple(each[:, 0] for each in outputs)

    def where_finite(values: Outputs, reference: Outputs) -> Outputs:
        return jax.tree.map(lambda value, other: jnp.where(jnp.isfinite(other), value, 0), values, reference)

    def exceeds(difference: PyTree, bound: Array) -> Array:
        return ~(optax.tree.norm(difference) <= bound) & jnp.isfinite(bound)

    outputs, pullback = jax.vjp(lambda leaves: model.apply(leaves, inputs, constant=True), leaves)
    apart, pullback_apart = jax.vjp(one_by_one, leaves)
    cotangents = where_finite(optax.tree.random_like(jax.random.key(0), outputs), outputs)
    (gradients,), (gradients_apart,) = pullback(cotangents), pullback_apart(cotangents)

    # Rounding can move a unit across a ReLU's kink, which changes a leaf's gradient far more than a value.
    tolerance, kink_tolerance = model.epsilon**0.6, 0.02
    differ = jnp.array(False)
    for together, alone in zip(where_finite(outputs, outputs), where_finite(apart, apart), strict=True):
        differ |= exceeds(alone - together, tolerance * optax.tree.norm(together))
    noise = tolerance * optax.tree.norm(gradients)
    for gradient, other in zip(gradients, gradients_apart, strict=True):
        differ |= exceeds(other - gradient, noise + kink_tolerance * optax.tree.norm(gradient))
    return differ


def _differs_beside_a_copy(model: TracedModel, leaves: list[Array], inputs: PyTree) -> Array:
    """Give each even example a copy of itself for a neighbour. Both must get the outputs that it had.

    In half precision two programs round too differently to show a weak interaction. Here one program runs
    twice, so that only a few examples can round otherwise.
    """

    def doubled(leaf: Array) -> Array:
        return jnp.where(align(jnp.arange(len(leaf)) % 2 == 0, leaf.ndim), leaf, jnp.roll(leaf, 1, 0))

    def outputs_of(is_doubled: Array) -> Outputs:
        batch = jax.tree.map(lambda leaf: jnp.where(is_doubled, doubled(leaf), leaf), inputs)
        return model.apply(leaves, batch, constant=True)

    def norms(array: Array) -> Array:
        return jnp.sqrt(jnp.sum(array**2, tuple(range(1, array.ndim))))

    moved = jnp.zeros(model.size, bool)
    for before, after in jax.lax.map(outputs_of, jnp.array([False, True])):
        moved |= norms(after - doubled(before)) > jnp.finfo(jnp.float32).eps ** 0.6 * norms(after)
    return 4 * jnp.sum(moved) > model.size

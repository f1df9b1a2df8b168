"""Products with the Fisher matrix, by differentiating the model."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, replace_padding, sum_over_chunks, varying_like, weighted
from jaxconcepts._network import examples_at_once, linearised
from jaxconcepts.fisher._directions import Observations
from jaxconcepts.fisher._problem import Problem, TracedTerm


def product(problem: Problem) -> Callable[[PyTree], PyTree]:
    """`v ↦ F v`, within one trace."""
    parts = [total_product(problem, term) for term in problem.terms]

    def matvec(vector: PyTree) -> PyTree:
        given = jax.tree.leaves(vector)
        mean = problem.mean([part(given) for part in parts])
        return problem.treedef.unflatten(optax.tree.cast_like(mean, given))

    return matvec


def slopes_and_gram(problem: Problem, vectors: Sequence[PyTree]) -> tuple[Array, Array]:
    """The risk's slope along each of a few vectors, and `vᵢᵀ F vⱼ`, at one pass forwards for each.

    A head without targets adds nothing to the slopes.
    """

    def of_term(term: TracedTerm) -> tuple[Array, Array]:
        outputs, pushforward, _ = linearised(term.model, term.model.safe_inputs())
        heads = term.heads(term.observations, outputs)
        changes = [pushforward(_tangents(term, jax.tree.leaves(vector))) for vector in vectors]
        changes = [
            tuple(weighted(h.observations.weights != 0, u) for h, u in zip(heads, own, strict=True))
            for own in changes
        ]
        pushed = [problem.directions.product(heads, change) for change in changes]
        gradients = tuple(
            jnp.zeros_like(head.outputs)
            if head.observations.targets is None
            else head.weighted(head.loss_gradient())
            for head in heads
        )
        products = jnp.array([[optax.tree.vdot(a, b) for b in (gradients, *pushed)] for a in changes])
        return products[:, 0], products[:, 1:]

    slopes, matrix = problem.mean(list(map(of_term, problem.terms)))
    return slopes, (matrix + matrix.T) / 2


def total_product(problem: Problem, term: TracedTerm) -> Callable[[list[Array]], list[Array]]:
    """The product with a term's sum over this device. Examples that may interact stay together."""
    model = term.model

    def on(inputs: PyTree, observations: Sequence[Observations]) -> Callable[[list[Array]], list[Array]]:
        outputs, pushforward, pullback = linearised(model, inputs)
        heads = term.heads(observations, outputs)

        def multiply(vector: list[Array]) -> list[Array]:
            pushed = problem.directions.product(heads, pushforward(_tangents(term, vector)))
            return pullback(optax.tree.cast_like(pushed, outputs))

        return multiply

    def of_chunk(vector: list[Array], chunk: PyTree, fresh: Array) -> list[Array]:
        inputs, live, observations = chunk
        inputs = inputs if live is None else replace_padding(inputs, live, substitute)
        return on(inputs, [own._replace(weights=weighted(fresh, own.weights)) for own in observations])(
            vector
        )

    if (chunk_size := examples_at_once(model, problem.chunk_size)) >= model.size:
        return on(model.safe_inputs(), term.observations)
    substitute, examples = model.stand_in(), (model.inputs, model.live, term.observations)
    return lambda vector: sum_over_chunks(functools.partial(of_chunk, vector), examples, chunk_size)


def _tangents(term: TracedTerm, vector: list[Array]) -> list[Array]:
    return varying_like(optax.tree.cast_like(vector, term.model.leaves), term.model.leaves)

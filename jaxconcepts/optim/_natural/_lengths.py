"""Steps on a stream of batches, where each layer's length is measured in nats.

The batch's own best step would be far too short: most of what a step gains shows only on later batches
(Wu and others, 2018). So a layer's step has a set divergence, in units of the data's own noise.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, divide, observation_shape, over_stacks, psum, weighted
from jaxconcepts._core.numerics import nonzero
from jaxconcepts.fisher.estimators import HeadPart, Problem, TracedTerm
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._natural._preconditioner import Block

_QUINTIC = 3.4445, -4.775, 2.0315
"""Muon's odd polynomial, which takes (0, 1] to about 1, and has the slope 3.4 at 0."""


def annealing(count: Array, steps: Any) -> Array:
    """The share of the full length that noise still allows: `1/√t`, and a last descent to 0."""
    share = jax.lax.rsqrt(1 + count / CONSTANTS.annealing)
    if steps is None:
        return share
    # A run that goes on past its end keeps the length of its last step.
    left = jnp.maximum(steps - count, 1) / (CONSTANTS.cool_down * steps)
    return share * jnp.minimum(left, 1) ** CONSTANTS.cool_down_exponent


def schedule(count: Array, steps: Any, observations: Array) -> Array:
    warm_up: Any = CONSTANTS.warm_up
    if steps is not None:
        warm_up = jnp.clip(warm_up / 2, CONSTANTS.warm_up_share * steps, steps / 4)
    share = jnp.minimum((count + 1) / warm_up, 1) * annealing(count, steps)
    return share * _haste(steps) * _fullness(observations) ** (1 / 3)


def allowed_share(updates: Leaves, weights: Leaves, annealing: Array) -> Array:
    """Of an exact structure's step on a stream, by its norm.

    Its own batch hardly holds it back along flat directions, where noise would soon saturate a network.
    """
    typical = optax.tree.norm(weights) / math.sqrt(max(optax.tree.size(weights), 1))
    longest = CONSTANTS.longest_step * annealing * jnp.maximum(typical, CONSTANTS.vector_scale)
    return longest / jnp.maximum(optax.tree.norm(updates), longest)


def momentum(steps: Any, observations: Array) -> Array:
    return 1 - (1 - CONSTANTS.momentum) * _haste(steps) * jnp.sqrt(_fullness(observations))


def _haste(steps: Any) -> Any:
    return 1 if steps is None else jnp.clip((CONSTANTS.long_run / steps) ** 0.3, 0.5, 1)


def _fullness(observations: Array) -> Array:
    return jnp.minimum(observations / CONSTANTS.full_batch, 1)


def limited(block: Block, weights: Array, noise: Array, share: Array) -> tuple[Array, Array]:
    """A block's direction, with its largest components clipped, at a share of its full length.

    Two limits combine. One is the divergence. The other is the change of the weights, since the Fisher matrix
    does not see a unit saturate, nor the curvature of a layer that a zero has cut off. The second result is
    finite if the first is.
    """
    if not block.direction.size:
        return block.direction, jnp.zeros_like(share)
    size = float(math.prod(block.direction.shape[block.is_matrix :]))  # It may not fit in 32-bit integers.
    size_factor = (jnp.maximum(size, CONSTANTS.least_size) / 4096) ** CONSTANTS.size_exponent
    nats = CONSTANTS.nats * size_factor * noise
    nats *= CONSTANTS.normalised_nats if block.role.is_normalised else 1
    nats *= 1 if block.role.is_layer else CONSTANTS.diagonal_nats
    usual = CONSTANTS.vector_scale if block.role.fan_in is None else block.role.fan_in**-0.5
    change = jnp.maximum(usual**2, CONSTANTS.weights_share**2 * jnp.mean(weights**2))
    change *= CONSTANTS.largest_change**2
    share *= CONSTANTS.readout_length if block.role.is_readout else 1

    def of_block(vector: Array, direction: Array) -> tuple[Array, Array]:
        if not block.is_matrix:
            direction, square = _clipped(vector, direction)
        elif block.role.is_shared or min(vector.shape) <= CONSTANTS.widest_clipped:
            direction, square = _spectrally_clipped(vector, direction)
        else:
            square = jnp.sum(vector * direction)
        excess = square / (2 * nats) + jnp.mean(direction**2) / change
        return direction * jnp.where(excess == 0, 0, share * jax.lax.rsqrt(excess)).astype(
            vector.dtype
        ), excess

    return over_stacks(of_block, *block[:2]) if block.is_matrix else of_block(*block[:2])


def _clipped(vector: Array, direction: Array) -> tuple[Array, Array]:
    """The direction, with no whitened entry far above the others, and its square in the metric."""
    squares = vector * direction
    softened = nonzero(squares + jnp.mean(squares))
    return direction * jax.lax.rsqrt(softened), jnp.sum(squares / softened)


def _spectrally_clipped(vector: Array, direction: Array) -> tuple[Array, Array]:
    """The same for the singular values of the whitened matrix `X = L^½ G R^½`.

    K-FAC underrates the curvature along a few directions, which then take up the whole step. No roots are
    needed: for `D = L G R`, the small matrix `GᵀD` is similar to `XᵀX`, and `L^½ X p(XᵀX) R^½ = D p(GᵀD)`.
    """
    is_wide = vector.shape[0] < vector.shape[1]
    squares = direction @ vector.T if is_wide else vector.T @ direction
    identity, (a, b, c) = jnp.eye(len(squares), dtype=squares.dtype), _QUINTIC
    total = nonzero(jnp.sum(squares * identity))
    squares /= total
    product = None
    for _ in range(1 + sum(len(squares) > width for width in CONSTANTS.clipping_widths)):
        factor = a * identity + b * squares + c * (squares @ squares)
        product = factor if product is None else product @ factor
        half = factor @ squares
        squares = factor @ half  # The compiler drops the last.
    product = jax.lax.rsqrt(total) * jnp.asarray(product)
    return product @ direction if is_wide else direction @ product, jnp.sum(factor * half.T)


def noise_of(problem: Problem) -> Array:
    """For each head the mean squares of its loss gradient and of what the likelihood expects of that."""

    def of_term(term: TracedTerm) -> Array:
        heads = term.heads(term.observations, term.model.apply(term.model.leaves, term.model.safe_inputs()))
        sums = []
        for head, probe in zip(heads, problem.directions(heads, jnp.zeros((), jnp.uint32)), strict=True):
            # The Fisher matrix is the gradient's variance if the model is right, as must be assumed here.
            seen = probe if head.observations.targets is None else head.root_weighted(head.loss_gradient())
            sums.append([jnp.sum(weighted(head.observations.weights != 0, x) ** 2) for x in (seen, probe)])
        return jnp.array(sums)

    return divide(psum(jnp.concatenate(list(map(of_term, problem.terms))), problem.axis_name), problem.weight)


def dispersion(problem: Problem, noise: Any) -> Array:
    """Twice the loss of an observation that a better model could remove, were the likelihood Gaussian."""
    weights = [term.weight / nonzero(problem.weight) * _numbers(head) for term, head in _heads(problem)]
    seen, expected = jnp.maximum(noise, 1e-30).T
    return jnp.sum(jnp.stack(weights) * seen / expected)


def count_observed(problem: Problem) -> tuple[Array, Array]:
    """How many observations the batch holds, and how many numbers."""
    pairs = [(jnp.sum(head.observations.weights != 0), _numbers(head)) for _, head in _heads(problem)]
    counts = [count.astype(problem.leaves[0].dtype) * jnp.array([1, numbers]) for count, numbers in pairs]
    observations, numbers = jnp.maximum(psum(sum(counts), problem.axis_name), 1)
    return observations, numbers


def _heads(problem: Problem) -> list[tuple[TracedTerm, HeadPart]]:
    """With only the shapes of their outputs."""

    def shapes(term: TracedTerm) -> Any:
        return [
            jax.ShapeDtypeStruct((term.model.size, *shape), term.weight.dtype) for shape in term.model.shapes
        ]

    return [(term, head) for term in problem.terms for head in term.heads(term.observations, shapes(term))]


def _numbers(head: HeadPart) -> float:
    """In the target of one observation: 1 for a class, and K for K Gaussians."""
    drawn = head.outputs
    if hasattr(head.likelihood, "sample"):
        drawn = jax.eval_shape(lambda x: head.likelihood.sample(jax.random.key(0), x), head.outputs)
    observations = math.prod(observation_shape(head.outputs.shape))
    return sum(leaf.size for leaf in jax.tree.leaves(drawn)) / max(observations, 1)

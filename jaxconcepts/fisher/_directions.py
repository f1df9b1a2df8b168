"""The kinds of Fisher matrix: `Σ (Jᵀc)(Jᵀc)ᵀ / Σ w` over some directions `c` in each example's outputs."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, Shape, align, check_choice, check_count, sum_over_steps, weighted
from jaxconcepts._network import Outputs
from jaxconcepts.likelihoods import (
    fisher_matvec_of,
    fisher_sqrt_matvec_of,
    loss_gradient,
    sample_of,
    with_fields,
)

MAX_EXACT_OUTPUTS = 4096


class Observations(NamedTuple):
    """One head's arrays, each with a row for every example, so that they can be cut into chunks."""

    targets: PyTree
    weights: Array
    fields: dict[str, Array]
    """The likelihood's own, such as a std for each observation."""
    positions: Array
    """In the whole batch, so that an example's draws depend neither on chunks nor on devices."""


class HeadPart(NamedTuple):
    """One head on a part of the batch."""

    whole_likelihood: Any
    key: Array | None
    observations: Observations
    outputs: Array

    @property
    def likelihood(self) -> Any:
        return with_fields(self.whole_likelihood, self.observations.fields)

    def loss_gradient(self) -> Array:
        if self.observations.targets is None:
            raise ValueError("batch must hold targets for kind='empirical' and for gradients, got None")
        return loss_gradient(self.likelihood, self.outputs, self.observations.targets)

    def weighted(self, values: Array) -> Array:
        return weighted(self.observations.weights, values)

    def root_weighted(self, direction: Array) -> Array:
        return weighted(jnp.sqrt(self.observations.weights), direction)


class Directions:
    """A kind of matrix."""

    are_random: ClassVar[bool] = False
    """Independent draws of mean zero leave no cross terms on average, so a batch may serve as one example."""

    def count(self, likelihoods: Sequence[Any], shapes: Sequence[Shape]) -> int:
        """For each example, given its heads' likelihoods and the shapes of their outputs."""
        raise NotImplementedError

    def __call__(self, heads: Sequence[HeadPart], index: Array) -> Outputs:
        """Each example's weighted direction of that index."""
        raise NotImplementedError

    def product(self, heads: Sequence[HeadPart], tangents: Outputs) -> Outputs:
        """`Σ c cᵀ` times changes of the outputs."""

        def project(index: Array) -> Outputs:
            directions = self(heads, index)
            terms = (jnp.where(c == 0, 0, c * u) for c, u in zip(directions, tangents, strict=True))
            along = jnp.asarray(sum(jnp.sum(each, axis=tuple(range(1, each.ndim))) for each in terms))
            return tuple(direction * align(along, direction.ndim) for direction in directions)

        shapes = [head.outputs.shape[1:] for head in heads]
        return sum_over_steps(project, self.count([head.likelihood for head in heads], shapes))


class Exact(Directions):
    """The columns of a square root of the likelihood's Fisher, one head after the other."""

    def count(self, likelihoods: Sequence[Any], shapes: Sequence[Shape]) -> int:
        if (count := sum(map(math.prod, shapes))) > MAX_EXACT_OUTPUTS:
            raise ValueError(
                "kind='exact' takes a backward pass for each output of an example, at most "
                f"{MAX_EXACT_OUTPUTS:,}, and the model has {count:,}; use kind='sampled' with a key, or "
                "`fisher.operator`"
            )
        return sum(map(math.prod, map(_columns, likelihoods, shapes)))

    def __call__(self, heads: Sequence[HeadPart], index: Array) -> Outputs:
        def column(head: HeadPart, unit: Array) -> Array:
            if unit.shape != head.outputs.shape:
                unit = head.likelihood.past_null_direction(head.outputs, unit)
            return head.root_weighted(fisher_sqrt_matvec_of(head.likelihood, head.outputs, unit))

        likes = [
            jnp.zeros_like(outputs, shape=(len(outputs), *_columns(likelihood, outputs.shape[1:])))
            for likelihood, _, _, outputs in heads
        ]
        return tuple(map(column, heads, unit_vectors(likes, index)))

    def product(self, heads: Sequence[HeadPart], tangents: Outputs) -> Outputs:
        return tuple(
            head.weighted(fisher_matvec_of(head.likelihood, head.outputs, tangent))
            for head, tangent in zip(heads, tangents, strict=True)
        )


class Empirical(Directions):
    """Each head's gradient at its targets."""

    def count(self, likelihoods: Sequence[Any], shapes: Sequence[Shape]) -> int:
        return len(shapes)

    def __call__(self, heads: Sequence[HeadPart], index: Array) -> Outputs:
        gradients = (head.root_weighted(head.loss_gradient()) for head in heads)
        return tuple(jnp.where(index == own, gradient, 0) for own, gradient in enumerate(gradients))


@dataclasses.dataclass(frozen=True)
class Sampled(Directions):
    """The gradient at targets drawn from the model."""

    num_samples: int = 1
    are_random = True

    def count(self, likelihoods: Sequence[Any], shapes: Sequence[Shape]) -> int:
        return self.num_samples

    def __call__(self, heads: Sequence[HeadPart], index: Array) -> Outputs:
        return tuple(head.root_weighted(self._draw(head, index) / self.num_samples**0.5) for head in heads)

    def _draw(self, head: HeadPart, index: Array) -> Array:
        targets = self._each_example(
            head, index, lambda key, own: sample_of(own.likelihood, key, own.outputs)
        )
        return loss_gradient(head.likelihood, head.outputs, targets)

    def _each_example(
        self, head: HeadPart, index: Array, draw: Callable[[Array, HeadPart], PyTree]
    ) -> PyTree:
        def of_example(observations: Observations, outputs: Array) -> PyTree:
            assert head.key is not None
            key = jax.random.fold_in(
                head.key, observations.positions.astype(jnp.uint32) * self.num_samples + index
            )
            own = jax.tree.map(lambda leaf: leaf[None], (observations, outputs))
            return jax.tree.map(lambda leaf: leaf[0], draw(key, HeadPart(*head[:2], *own)))

        return jax.vmap(of_example)(head.observations, head.outputs)


@dataclasses.dataclass(frozen=True)
class Probed(Sampled):
    """The exact directions, mixed with random signs.

    It costs what `Sampled` does, but does not wait for a rare label to see a confident model's curvature.
    """

    def _draw(self, head: HeadPart, index: Array) -> Array:
        def signs(key: Array, own: HeadPart) -> Array:
            return jax.random.rademacher(key, own.outputs.shape, own.outputs.dtype)

        return fisher_sqrt_matvec_of(head.likelihood, head.outputs, self._each_example(head, index, signs))


def _columns(likelihood: Any, shape: Shape) -> Shape:
    """The shape of an example's outputs, less one in each observation whose Fisher is always singular."""
    # Not inherited, since a subclass may have a square root of its own.
    is_singular = "past_null_direction" in vars(type(likelihood)) and shape and shape[-1] > 1
    return (*shape[:-1], shape[-1] - 1) if is_singular else shape


def directions_of(kind: str, num_samples: int = 1) -> Directions:
    check_count("num_samples", num_samples)
    kinds = {
        "exact": Exact(),
        "sampled": Sampled(num_samples),
        "empirical": Empirical(),
        "probed": Probed(num_samples),
    }
    check_choice("kind", kind, kinds)
    return kinds[kind]


def unit_vectors(outputs: Sequence[Array], index: Array) -> Outputs:
    """For every example a 1 at this place among all its outputs, and zeros elsewhere."""
    sizes = [math.prod(each.shape[1:]) for each in outputs]
    return tuple(
        jnp.broadcast_to((start + jnp.arange(size) == index).reshape(each.shape[1:]), each.shape).astype(
            each.dtype
        )
        for each, size, start in zip(outputs, sizes, itertools.accumulate(sizes, initial=0), strict=False)
    )

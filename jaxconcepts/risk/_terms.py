"""The forms of an objective: one output or several heads, and one set of examples or several terms."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    AxisName,
    PyTree,
    Shape,
    count_examples,
    divide,
    expand_weights,
    is_none,
    live_examples,
    observation_shape,
    psum,
    unpack,
)
from jaxconcepts.likelihoods import is_likelihood


class Head(NamedTuple):
    """An output that has a loss."""

    likelihood: Any
    targets: PyTree
    weights: Array | None


class Term(NamedTuple):
    """A model with examples of its own."""

    name: Any
    """Its key in the user's dictionaries, or `None` if there are none."""
    model: Callable[[PyTree, PyTree], tuple[Array, ...]]
    """Gives the heads' outputs."""
    inputs: PyTree
    heads: tuple[Head, ...]

    def live(self) -> Array | None:
        """Which examples have any weight, or `None` if no example has a weight of its own."""
        weights = [
            head.weights for head in self.heads if jnp.ndim(0 if head.weights is None else head.weights)
        ]
        if len(weights) < len(self.heads):
            return None
        return functools.reduce(jnp.logical_or, map(live_examples, weights))  # type: ignore[arg-type]

    def weights(self, shapes: Sequence[Shape]) -> list[Array]:
        """For each head, given its outputs' shape, the weight of each observation."""
        pairs = zip(self.heads, shapes, strict=True)
        return [expand_weights(head.weights, observation_shape(shape)) for head, shape in pairs]


class Totals(NamedTuple):
    """The total weights of a term's heads."""

    each: Array
    weight: Array
    """What the term counts for among others: the largest."""

    @classmethod
    def of(cls, weights: Sequence[Array], axis_name: AxisName) -> "Totals":
        each = psum(jnp.stack([jnp.sum(own) for own in weights]), axis_name)
        return cls(each, each[0] if len(weights) == 1 else jnp.max(each))

    def scales(self) -> Array:
        """The factors that give each head the term's weight, so that their means add."""
        return divide(self.weight, self.each) if len(self.each) > 1 else jnp.ones_like(self.each)

    def num_observations(self) -> Array:
        """The number of observations, or NaN if the heads have no one number."""
        return jnp.where(jnp.allclose(self.each, self.weight, atol=0), self.weight, jnp.nan)


def terms_of(model: Any, likelihood: Any, batch: Any) -> list[Term]:
    """The terms of an objective in any of its forms, checked."""
    return [_term(name, *parts) for name, parts in split_terms(model, likelihood, batch).items()]


def split_terms(model: Any, likelihood: Any, batch: Any) -> dict[Any, tuple[Any, Any, Any]]:
    """Each term's model, likelihood and batch, by its name. The only one has the name `None`."""
    if not isinstance(model, Mapping):
        return {None: (model, likelihood, batch)}
    if not model or not isinstance(batch, Mapping) or set(batch) != set(model):
        got = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(f"batch must be a dictionary with the model's keys {list(model)}, got {got}")
    own = isinstance(likelihood, Mapping) and set(likelihood) == set(model)
    return {name: (model[name], likelihood[name] if own else likelihood, batch[name]) for name in model}


def by_term(terms: Sequence[Any], results: Sequence[PyTree]) -> PyTree:
    """Each term's result under its name, or the only one as it is."""
    return results[0] if terms[0].name is None else {t.name: r for t, r in zip(terms, results, strict=True)}


def _term(name: Any, model: Any, likelihood: Any, batch: Any) -> Term:
    if not callable(model):
        raise ValueError(f"model must be a function of params and inputs, got {type(model).__name__}")
    structure: Any
    likelihoods, structure = jax.tree.flatten(likelihood, is_leaf=lambda x: is_none(x) or is_likelihood(x))
    if not any(map(is_likelihood, likelihoods)) or not all(
        is_none(x) or is_likelihood(x) for x in likelihoods
    ):
        raise ValueError(
            "likelihood must be one such as `likelihoods.categorical()`, with a method nll, or a pytree of "
            f"them like the model's outputs, got {likelihood!r}"
        )

    def of_heads(what: str, tree: PyTree) -> list[Any]:
        try:
            parts = structure.flatten_up_to(tree)
        except ValueError as error:
            got = jax.tree.structure(tree)
            raise ValueError(
                f"{what} must have the likelihood's structure, {structure}, got {got}"
            ) from error
        return [part for part, own in zip(parts, likelihoods, strict=True) if own is not None]

    def for_each_head(what: str, tree: PyTree, serves_all: bool) -> list[Any]:
        parts = of_heads(what, structure.unflatten([tree] * len(likelihoods)) if serves_all else tree)
        return [jnp.asarray(part) if isinstance(part, list) else part for part in parts]

    def outputs(params: PyTree, inputs: PyTree) -> tuple[Array, ...]:
        found = of_heads("the model's outputs", model(params, inputs))
        for each in found:
            if not hasattr(each, "shape"):
                raise ValueError(
                    f"model must return one array for each likelihood, got {type(each).__name__}; for "
                    "several outputs give the likelihood their structure, with None for an output without "
                    "a loss"
                )
        return tuple(found)

    inputs, targets, weights = unpack(batch)
    heads = tuple(
        map(
            Head,
            of_heads("likelihood", likelihood),
            for_each_head("targets", targets, targets is None),
            for_each_head("weights", weights, weights is None or hasattr(weights, "shape")),
        )
    )
    own_weights = [head.weights for head in heads if getattr(head.weights, "ndim", 0)]
    count_examples("batch", (inputs, [head.targets for head in heads], own_weights))
    return Term(name, outputs, inputs, heads)

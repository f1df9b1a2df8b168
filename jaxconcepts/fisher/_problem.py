"""A model, a likelihood and a batch in any of their forms, made ready for backward passes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import (
    Array,
    AxisName,
    PyTree,
    added,
    as_float,
    as_threefry,
    divide,
    positions,
    psum,
    varying_like,
)
from jaxconcepts._network import (
    NoForwardModeError,
    Outputs,
    Parameters,
    Seeds,
    TracedModel,
    compared,
    linearised,
    with_parameters,
)
from jaxconcepts.fisher._directions import Directions, HeadPart, Observations
from jaxconcepts.likelihoods import (
    Bernoulli,
    Binomial,
    Categorical,
    fields_per_example,
    has_unknown_dispersion,
)
from jaxconcepts.matrices import CLASSES, INDEPENDENT_LABELS, UNIT_DISPERSION, Assumptions
from jaxconcepts.risk import Term, Totals, terms_of


@dataclasses.dataclass(frozen=True)
class TracedTerm:
    """One term of the objective."""

    name: Any
    model: TracedModel
    """Of the leaves that count. It gives each head's outputs in at least float32."""
    likelihoods: Sequence[Any]
    keys: Sequence[Array | None]
    observations: tuple[Observations, ...]
    """For each head, as are the two above."""
    weight: Array
    """Over all devices."""
    num_observations: Array

    @functools.cached_property
    def has_products(self) -> bool:
        """False for a model with only a backward pass."""
        try:
            jax.eval_shape(lambda: linearised(self.model, self.model.inputs)[0])
        except NoForwardModeError:
            return False
        return True

    def heads(self, observations: Sequence[Observations], outputs: Outputs) -> list[HeadPart]:
        """The heads on the part of the batch that these belong to."""
        return list(map(HeadPart, self.likelihoods, self.keys, observations, outputs))

    def seeds(self, directions: Directions) -> Seeds:
        def cotangents(observations: Sequence[Observations], outputs: Outputs, index: Array) -> Outputs:
            found = directions(self.heads(observations, outputs), index)
            return tuple(direction.astype(own.dtype) for direction, own in zip(found, outputs, strict=True))

        return Seeds(directions.count(self.likelihoods, self.model.shapes), cotangents, self.observations)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What every structure of matrix, and every per-example gradient, is computed from."""

    terms: Sequence[TracedTerm]
    parameters: Parameters
    treedef: Any
    """Of the results: that of the parameters, with `None` for frozen leaves."""
    directions: Directions
    chunk_size: int | None
    axis_name: AxisName

    @classmethod
    def of(
        cls,
        model: Any,
        likelihood: Any,
        params: PyTree,
        batch: Any,
        directions: Directions,
        *,
        key: Array | None = None,
        mask: Any = None,
        pool_heads: bool = False,
        chunk_size: int | None = None,
        axis_name: AxisName = None,
    ) -> "Problem":
        """With `pool_heads` the weights stay as they are. Otherwise each head's are scaled to one total."""
        terms = terms_of(model, likelihood, batch)
        key = None if key is None else as_threefry(key)  # Under `vmap` only these draw independently.

        def traced(parameters: Parameters) -> "Problem":
            own = [
                _traced(term, parameters, _folded(key, number), pool_heads, axis_name)
                for number, term in enumerate(terms)
            ]
            return cls(own, parameters, parameters.treedef, directions, chunk_size, axis_name)

        return with_parameters(traced, params, mask, [term.inputs for term in terms])

    @property
    def leaves(self) -> list[Array]:
        return self.parameters.leaves

    @property
    def weight(self) -> Array:
        return added([term.weight for term in self.terms])

    @property
    def num_observations(self) -> Array:
        """`weight`, or NaN if a term's heads have different totals."""
        return added([term.num_observations for term in self.terms])

    @property
    def assumed(self) -> Assumptions:
        likelihoods = [likelihood for term in self.terms for likelihood in term.likelihoods]
        tests = {
            UNIT_DISPERSION: has_unknown_dispersion,
            CLASSES: lambda likelihood: isinstance(likelihood, Categorical),
            INDEPENDENT_LABELS: lambda likelihood: isinstance(likelihood, Bernoulli | Binomial),
        }
        return dict.fromkeys(name for name, test in tests.items() if any(map(test, likelihoods))) or None

    @property
    def has_products(self) -> bool:
        return all(term.has_products for term in self.terms)

    @property
    def interacts(self) -> Array | None:
        """Whether `compared` has found that any term's examples interact."""
        flags = [term.model.interacts for term in self.terms if term.model.interacts is not None]
        return functools.reduce(jnp.logical_or, flags) if flags else None

    def along(self, directions: Directions) -> "Problem":
        """With another kind of matrix."""
        return dataclasses.replace(self, directions=directions)

    def compared(self) -> "Problem":
        """The problem with values to settle what no proof can. Without them such examples may interact."""
        terms = [dataclasses.replace(term, model=compared(term.model)) for term in self.terms]
        return dataclasses.replace(self, terms=terms)

    def redrawn(self) -> "Problem":
        """With other draws: those that chose a basis find too little curvature along its last vectors."""
        terms = [
            dataclasses.replace(term, keys=[_folded(key, 2**16) for key in term.keys]) for term in self.terms
        ]
        return dataclasses.replace(self, terms=terms)

    def template(self) -> PyTree:
        """Zeros shaped like a result."""
        return self.treedef.unflatten(jax.tree.leaves(self.parameters.template()))

    def mean(self, totals: Sequence[PyTree]) -> PyTree:
        """Each term's sums over this device's examples, as one mean over all observations."""
        return divide(psum(added(totals), self.axis_name), self.weight)


def _traced(
    term: Term, parameters: Parameters, key: Array | None, pool: bool, axis_name: AxisName
) -> TracedTerm:
    def function(leaves: list[Array], inputs: PyTree) -> Outputs:
        outputs = term.model(parameters.whole(leaves), parameters.widened(inputs))
        return tuple(as_float("the model's outputs", each) for each in outputs)

    # Under `shard_map` each device is to have gradients of its own, and not their sum.
    places = positions(len(jax.tree.leaves(term.inputs)[0]), axis_name)
    leaves, inputs = varying_like((parameters.leaves, term.inputs), (term.inputs, places))
    model = TracedModel(function, leaves, inputs, term.live(), axis_name)

    shapes = [aval.shape for aval in model.types]
    weights = varying_like([each.astype(leaves[0].dtype) for each in term.weights(shapes)], inputs)
    totals = Totals.of(weights, axis_name)
    observations = tuple(
        Observations(
            head.targets,
            own if pool else scale * own,
            fields_per_example(head.likelihood, shape),
            places,
        )
        for head, shape, own, scale in zip(term.heads, shapes, weights, totals.scales(), strict=True)
    )
    return TracedTerm(
        term.name,
        model,
        [head.likelihood for head in term.heads],
        [_folded(key, number) for number in range(len(term.heads))],
        varying_like(observations, inputs),
        totals.weight,
        totals.weight if pool else totals.num_observations(),
    )


def _folded(key: Array | None, number: int) -> Array | None:
    """Counting down, so as not to meet the examples' own numbers."""
    return key if key is None or number == 0 else jax.random.fold_in(key, np.uint32(2**32 - number))

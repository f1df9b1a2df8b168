"""The distribution of a linearised model's outputs when its parameters are Gaussian."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, as_float, chunk_entries, nan_where
from jaxconcepts._network import (
    Chunk,
    Outputs,
    Parameters,
    Seeds,
    TracedModel,
    by_interaction,
    linearised,
    map_chunks,
    map_gradients,
    with_parameters,
)
from jaxconcepts.fisher.estimators import formed_entries, unit_vectors
from jaxconcepts.gradients import inverse_of
from jaxconcepts.matrices import decomposed, mask_of

# Each draw also serves with the other sign, which removes the error that is odd in it.
_PAIRS = 256
_PAIRS_FOR_FEW_OUTPUTS = 1024
_MAX_PASSES = 2048


def traced_outputs(model: Any, matrix: Any, params: PyTree, inputs: PyTree) -> tuple[TracedModel, Any]:
    """The model in the leaves that `matrix` has, with every output as a head, and its outputs' structure."""
    structures = []

    def trace(parameters: Parameters) -> TracedModel:
        def function(leaves: list[Array], inputs: PyTree) -> Outputs:
            outputs, structure = jax.tree.flatten(model(parameters.whole(leaves), parameters.widened(inputs)))
            structures.append(structure)
            return tuple(as_float("the model's outputs", each) for each in outputs)

        return TracedModel(function, parameters.leaves, inputs)

    return with_parameters(trace, params, mask_of(matrix, params), inputs), structures[-1]


class OutputDistribution:
    """`N(f(x), J Σ Jᵀ)` for `Σ = (count·F + precision·I)⁻¹`."""

    def __init__(self, model: TracedModel, matrix: Any, count: Array, precision: Array) -> None:
        self._model, self._count, self._damping = model, count, precision / count
        self._matrix = decomposed(matrix)
        self._width = model.num_outputs
        self._seeds = Seeds(self._width, lambda _, outputs, index: unit_vectors(outputs, index))

    def moments(self) -> tuple[Outputs, Outputs, Array]:
        """The means, the variances, and whether rounding has destroyed any of those, which are then NaN."""
        inverse = inverse_of(self._matrix, self._damping)

        def split() -> tuple[Array, Array]:
            return self._map(inverse, self._seeds, lambda chunk: inverse.quadratic(chunk.gradients))

        variances, lost = by_interaction(self._model, split, None)
        means = map_chunks(self._model, lambda inputs: self._model.apply(self._model.leaves, inputs))
        return means, self._shaped(nan_where(lost, variances / self._count)), jnp.any(lost)

    def draw(self, key: Array) -> Outputs:
        """One function, at all the inputs."""
        return optax.tree.add(*self._change(key))

    def log_mean_exp(
        self, key: Array, function: Callable[[Outputs, PyTree], PyTree], data: PyTree = None
    ) -> PyTree:
        """`log E exp(function(outputs, data))`, for a function that has a row for each example."""
        inverse = inverse_of(self._matrix, self._damping)
        network = self._model.single if self._model.independent else None
        if network is None or self._width > _MAX_PASSES:
            return self._by_parameters(key, function, data)
        formed = network.entries_outside_layers + inverse.more_entries
        formed += sum(map(formed_entries, network.layers.values()))
        if self._width * (formed + network.search.backward_entries) > 4 * chunk_entries():
            return self._by_parameters(key, function, data)
        pairs = _PAIRS_FOR_FEW_OUTPUTS if self._width <= 32 else _PAIRS

        def statistic(chunk: Chunk) -> PyTree:
            (root,) = inverse.root(chunk.gradients) / jnp.sqrt(self._count)
            changes = jax.random.normal(key, (pairs, root.shape[1]), root.dtype) @ root.T
            means, own = jax.tree.map(lambda leaf: leaf[0], (chunk.outputs, chunk.data))
            both = self._shaped(jnp.concatenate([changes, -changes]))
            values = jax.vmap(lambda change: function(optax.tree.add(means, change), own))(
                tuple(each[:, None] for each in both)
            )
            return jax.tree.map(lambda leaf: jax.nn.logsumexp(leaf, 0) - math.log(2 * pairs), values)

        seeds = Seeds(self._width, self._seeds.cotangents, data)
        return self._map(inverse, seeds, statistic, 8 * pairs, all_directions=True)

    def _by_parameters(
        self, key: Array, function: Callable[[Outputs, PyTree], PyTree], data: PyTree
    ) -> PyTree:
        """For many outputs or a large model, where draws of the parameters cost less than the Jacobian."""

        def of_pair(key: Array) -> PyTree:
            means, change = self._change(key)
            both = (function(optax.tree.add_scale(means, sign, change), data) for sign in (1, -1))
            return jax.tree.map(jnp.logaddexp, *both)

        def add(total: PyTree, key: Array) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.logaddexp, total, of_pair(key)), None

        start = jax.tree.map(
            lambda leaf: jnp.full(leaf.shape, -jnp.inf, leaf.dtype), jax.eval_shape(of_pair, key)
        )
        total, _ = jax.lax.scan(add, start, jax.random.split(key, _PAIRS))
        return jax.tree.map(lambda leaf: leaf - math.log(2 * _PAIRS), total)

    def _change(self, key: Array) -> tuple[Outputs, Outputs]:
        """The means, and what one draw of the parameters adds to them."""
        noise = jax.tree.leaves(self._matrix.sample(key, damping=self._damping))
        step = optax.tree.cast_like(optax.tree.scale(jax.lax.rsqrt(self._count), noise), self._model.leaves)

        def of_inputs(inputs: PyTree) -> tuple[Outputs, Outputs]:
            means, pushforward, _ = linearised(self._model, inputs)
            return means, pushforward(step)

        return map_chunks(self._model, of_inputs)

    def _map(
        self, inverse: Any, seeds: Seeds, statistic: Callable[[Chunk], PyTree], more: int = 0, **options: Any
    ) -> Any:
        network = self._model.single
        assert network is not None
        entries = more + inverse.more_entries + sum(map(inverse.entries, network.layers.values()))
        return map_gradients(self._model, network, seeds, statistic, entries=entries, **options)

    def _shaped(self, flat: Array) -> Outputs:
        """From `(rows, all of an example's outputs)` to each head's shape."""
        parts = jax.lax.split(flat, list(map(math.prod, self._model.shapes)), axis=1)
        return tuple(
            part.reshape(len(flat), *shape) for part, shape in zip(parts, self._model.shapes, strict=True)
        )

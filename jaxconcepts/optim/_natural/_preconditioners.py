"""The natural gradient's direction in each structure: a cheap, roughly damped `F⁻¹ g`.

The length is set elsewhere, so these need only point the right way. Each approximation gets a floor relative
to its own size, since its smallest eigenvalues are mostly sampling noise.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxconcepts._core import Array, PyTree, align
from jaxconcepts._core.numerics import nonzero
from jaxconcepts._network import INPUT, matrix_product
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.matrices import conjugate_gradients, diagonal_of, invert_all, is_factors
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._estimates import (
    MAX_FACTOR,
    DenseEstimate,
    DiagonalEstimate,
    EigenKroneckerEstimate,
    Estimate,
    LowRankEstimate,
    OperatorEstimate,
    blend,
)
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._setup import Leaves

_TINY = 1e-15
"""So that a leaf without curvature or gradient stays where it is."""


class Damping(NamedTuple):
    """What holds an inverse back."""

    absolute: Any = 1.0
    """Levenberg and Marquardt's `λ`. It is 0 before the first step has chosen it."""
    scarcity: Any = 0.0
    """On a stream, the reciprocal of how many numbers have been observed. It is 0 on a repeated batch."""

    def floor(self, size: int) -> Array:
        """A prior on the weights, which is strong while a layer has more of them than there are data."""
        return jnp.minimum(CONSTANTS.floor_for_scarcity * size * self.scarcity, CONSTANTS.largest_floor)


class Block(NamedTuple):
    """A part of a vector and of the inverse times it, in coordinates of the structure's choice."""

    vector: Array
    direction: Array
    leaf: int
    fan_in: int | None = None
    """How many inputs add up in each output, if it is a layer and they are not one-hot."""
    is_matrix: bool = False
    """Both arrays are `(blocks, inputs, outputs)`, and the inverse is a Kronecker product."""
    inflation: Any = 1.0
    """How many times the floors have raised the curvature."""


class Preconditioner(Estimate):
    """A running estimate that also has a cheap inverse."""

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping) -> PyTree:
        return ()

    def blocks(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> list[Block]:
        """By default a block is a leaf."""
        direction, layers = self.direction(problem, curvature, vector, damping), {}
        if not self.is_exact:
            layers = estimators.layers_of(problem)
        return [
            Block(*pair, index, _fan_in(layers.get(index)))
            for index, pair in enumerate(zip(vector, direction, strict=True))
        ]

    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        return jax.tree.map(jnp.multiply, curvature.inverse, vector)

    def assembled(self, problem: Problem, curvature: Curvature, parts: Sequence[Array]) -> Leaves:
        """A direction in the parameters' own coordinates, from one array for each block."""
        return tuple(parts)


class DensePreconditioner(Preconditioner, DenseEstimate):
    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping) -> PyTree:
        diagonal = jnp.diag(matrix.entries)
        rounding = jnp.finfo(diagonal.dtype).eps
        # Undamped, a singular matrix would point along the gradient's rounding errors.
        floor = jnp.where(damping.absolute == 0, CONSTANTS.first_floor, 4 * float(rounding))
        raised = matrix._replace(entries=matrix.entries + jnp.diag(floor * diagonal))
        return raised.cholesky(jnp.maximum(damping.absolute + rounding**2 * jnp.min(diagonal), _TINY**2))

    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        flat, unravel = ravel_pytree(vector)
        return unravel(cho_solve((curvature.inverse, True), flat))


class OperatorPreconditioner(Preconditioner, OperatorEstimate):
    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        # A few steps are enough for a direction, and stopping early damps it too.
        tolerance, steps = float(jnp.finfo(vector[0].dtype).eps) ** 0.75, CONSTANTS.conjugate_gradient_steps
        return conjugate_gradients(estimators.product(problem), vector, damping.absolute, tolerance, steps)[0]


class LowRankPreconditioner(Preconditioner, LowRankEstimate):
    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        matrix = estimators.low_rank(problem.compared())
        trace = matrix.trace()
        floor = jnp.where(damping.absolute == 0, CONSTANTS.first_floor, float(jnp.finfo(trace.dtype).eps))
        return matrix.solve(vector, damping=jnp.maximum(jnp.maximum(damping.absolute, floor * trace), _TINY))


class DiagonalPreconditioner(Preconditioner, DiagonalEstimate):
    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        return blend(old, estimators.diagonal(problem).entries, decay)

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping) -> PyTree:
        return tuple(_reciprocals(entries, damping) for entries in matrix)


class EigenKroneckerPreconditioner(Preconditioner, EigenKroneckerEstimate):
    """A diagonal in the factors' eigenbasis."""

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping) -> PyTree:
        return tuple(
            _reciprocals(entries, damping, is_layer=basis is not None)
            for entries, basis in zip(matrix[1].spectrum, matrix[1].bases, strict=True)
        )

    def blocks(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> list[Block]:
        return super().blocks(problem, curvature, curvature.matrix[1].to_eigenbasis(vector), damping)

    def assembled(self, problem: Problem, curvature: Curvature, parts: Sequence[Array]) -> Leaves:
        return curvature.matrix[1].from_eigenbasis(tuple(parts))


class LayerFactors(NamedTuple):
    """A layer's two factors, or their inverses. Each is `(blocks, n, n)`, or `(blocks, n)` if diagonal."""

    inputs: Array
    outputs: Array
    mean: Array | None
    """Of the inputs, if the layer has a bias. The inverse is then that of their covariance."""

    @classmethod
    def of(cls, factors: tuple[Array, Array], has_bias: bool) -> "LayerFactors":
        """From factors in which a bias is the weight of a last input that is always 1."""
        inputs, outputs = factors
        if not has_bias:
            return cls(inputs, outputs, None)
        return cls(inputs[:, :-1, :-1], outputs, inputs[:, -1, :-1] / nonzero(inputs[:, -1, -1:]))


class KroneckerPreconditioner(Preconditioner):
    """K-FAC. A layer's bias undoes the mean of its inputs, so its weights see them centred."""

    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        biases = _biases(problem)
        new = tuple(
            LayerFactors.of(block.pooled(), index in biases)
            if is_factors(block)
            else (None if index in biases.values() else block)
            for index, block in enumerate(estimators.kronecker(problem, MAX_FACTOR, biases).blocks)
        )
        return blend(old, new, decay)

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping) -> PyTree:
        layers = [block for block in matrix if isinstance(block, LayerFactors)]
        inverses = iter(invert_all([factor for layer in layers for factor in _damped(layer, damping)]))
        return tuple(
            LayerFactors(next(inverses), next(inverses), block.mean)
            if isinstance(block, LayerFactors)
            else (None if block is None else _reciprocals(block, damping))
            for block in matrix
        )

    def blocks(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> list[Block]:
        layers, biases = estimators.layers_of(problem), _biases(problem)

        def block(index: int, inverse: LayerFactors | Array) -> Block:
            if not isinstance(inverse, LayerFactors):
                return Block(vector[index], inverse * vector[index], index)
            matrices = layers[index].layout.to_matrices(vector[index])
            if inverse.mean is None:
                whitened = matrix_product(inverse.inputs, None, matrices)
            else:
                bias = vector[biases[index]].reshape(len(matrices), 1, -1)
                matrices = matrices - inverse.mean[:, :, None] * bias
                whitened = jnp.concatenate([matrix_product(inverse.inputs, None, matrices), bias], axis=1)
                matrices = jnp.concatenate([matrices, bias], axis=1)
            direction = matrix_product(None, inverse.outputs, whitened)
            inflation = math.prod(1 + floor for floor in _floors(inverse, damping))
            return Block(matrices, direction, index, _fan_in(layers[index]), True, inflation)

        return [block(*pair) for pair in enumerate(curvature.inverse) if pair[1] is not None]

    def assembled(self, problem: Problem, curvature: Curvature, parts: Sequence[Array]) -> Leaves:
        layers, biases, leaves = estimators.layers_of(problem), _biases(problem), {}
        indices = [index for index, inverse in enumerate(curvature.inverse) if inverse is not None]
        for index, part in zip(indices, parts, strict=True):
            if index in biases:
                part, bias = part[:, :-1], part[:, -1]
                bias -= jnp.einsum("bi,bio->bo", curvature.inverse[index].mean, part)
                leaves[biases[index]] = bias.reshape(problem.leaves[biases[index]].shape)
            leaves[index] = layers[index].layout.from_matrices(part) if index in layers else part
        return tuple(leaves[index] for index in range(len(leaves)))


PRECONDITIONERS = {
    "dense": DensePreconditioner(),
    "operator": OperatorPreconditioner(),
    "low_rank": LowRankPreconditioner(),
    "diagonal": DiagonalPreconditioner(),
    "kfac": KroneckerPreconditioner(),
    "ekfac": EigenKroneckerPreconditioner(),
}


def _biases(problem: Problem) -> dict[int, int]:
    """For each layer with a bias and a full input factor, the bias's leaf."""
    layers = estimators.layers_of(problem)
    owners: dict[int, int] = {}
    for candidates in estimators.networks_of(problem):
        for index, bias in candidates.any.biases().items():
            if layers[index].layout.size(INPUT) < MAX_FACTOR and index not in owners.values():
                owners.setdefault(bias, index)
    return {index: bias for bias, index in owners.items() if bias not in layers}


def _fan_in(layer: Any) -> int | None:
    return None if layer is None or layer.kind == "embedding" else layer.layout.size(INPUT)


def _reciprocals(entries: Array, damping: Damping, is_layer: bool = False) -> Array:
    """On a stream a diagonal is too noisy to trust far: with batch norm it rests on one draw a batch."""
    on_a_stream = CONSTANTS.floor + damping.floor(entries.size) if is_layer else CONSTANTS.diagonal_floor
    floor = jnp.where(damping.scarcity > 0, on_a_stream, CONSTANTS.floor)
    mean = jnp.sum(entries) / max(entries.size, 1)
    return 1 / jnp.maximum(entries + floor * mean + CONSTANTS.damping_share * damping.absolute, _TINY**1.5)


def _floors(layer: LayerFactors, damping: Damping) -> tuple[Array, Array]:
    floor = damping.floor(layer.inputs.shape[-1] * layer.outputs.shape[-1])
    return floor, CONSTANTS.outputs_share * floor


def _damped(layer: LayerFactors, damping: Damping) -> list[Array]:
    """Factored damping (Martens and Grosse, 2015), and the floors, all relative to the mean eigenvalues."""
    factors = [layer.inputs, layer.outputs]
    means = [jnp.maximum(diagonal_of(factor).mean(-1), _TINY) for factor in factors]
    if layer.mean is not None:
        factors[0] -= layer.mean[:, :, None] * layer.mean[:, None, :]
    shared = CONSTANTS.floor + jnp.sqrt(CONSTANTS.damping_share * damping.absolute / means[0]) / jnp.sqrt(
        means[1]
    )

    def raised(factor: Array, shift: Array) -> Array:
        identity = 1 if factor.ndim == 2 else jnp.eye(factor.shape[-1], dtype=factor.dtype)[None]
        return factor + align(shift, factor.ndim) * identity

    shifts = [(shared + floor) * mean for floor, mean in zip(_floors(layer, damping), means, strict=True)]
    return list(map(raised, factors, shifts))

"""K-FAC as the natural gradient's preconditioner. A layer's bias is the weight of a last input that is 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, align, over_stacks
from jaxconcepts._network import INPUT
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.matrices import diagonal_of, inverse_roots, is_factors
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._estimates import MAX_FACTOR, blend
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._natural._constants import CONSTANTS, TINY
from jaxconcepts.optim._natural._preconditioner import (
    Block,
    Damping,
    Preconditioner,
    Role,
    reciprocals,
    roles_of,
)

_MAX_WHOLE = 513
"""In a layer with one row for each example, a wider inverse would cost more than the gradient."""
_RANK_RATIO = 8


class LayerFactors(NamedTuple):
    """A layer's two factors, or their inverses. Each is `(blocks, n, n)`, `(blocks, n)` if it is diagonal,
    or `Deflation`."""

    inputs: Any
    outputs: Any


class Deflation(NamedTuple):
    """The inverse `scale·(I − U Uᵀ)` of a factor's leading eigenspace plus a multiple of the identity."""

    vectors: Array
    transposed: Array
    """`Uᵀ` again. On a CPU a product takes three times as long if it has to transpose its left side."""
    scale: Array


class KroneckerPreconditioner(Preconditioner):
    def updated(self, problem: Problem, old: PyTree, decay: Any) -> PyTree:
        biases = _biases(problem)
        new = tuple(
            LayerFactors(*block.pooled())
            if is_factors(block)
            else (None if index in biases.values() else block)
            for index, block in enumerate(estimators.kronecker(problem, MAX_FACTOR, biases).blocks)
        )
        return blend(old, new, decay)

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping, old: PyTree) -> PyTree:
        roles, biases = roles_of(problem), _biases(problem)
        sides = [
            side
            for index, block in enumerate(matrix)
            if isinstance(block, LayerFactors)
            for side in _sides(block, damping, roles[index], index in biases, old and old[index])
        ]
        inverses = map(_Side.inverse, sides, inverse_roots([side.system for side in sides]))
        return tuple(
            LayerFactors(next(inverses), next(inverses))
            if isinstance(block, LayerFactors)
            else (None if block is None else reciprocals(block, damping))
            for block in matrix
        )

    def blocks(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> list[Block]:
        layers, biases, roles = estimators.layers_of(problem), _biases(problem), roles_of(problem)

        def block(index: int, inverse: LayerFactors | Array) -> Block:
            if not isinstance(inverse, LayerFactors):
                return Block(vector[index], inverse * vector[index], index)
            matrices = layers[index].layout.to_matrices(vector[index])
            if index in biases:
                matrices = jnp.concatenate([matrices, vector[biases[index]].reshape(len(matrices), 1, -1)], 1)
            return Block(
                matrices, over_stacks(_product, inverse, matrices), index, roles[index], is_matrix=True
            )

        return [block(*pair) for pair in enumerate(curvature.inverse) if pair[1] is not None]

    def assembled(self, problem: Problem, curvature: Curvature, parts: Sequence[Array]) -> Leaves:
        layers, biases, leaves = estimators.layers_of(problem), _biases(problem), {}
        indices = [index for index, inverse in enumerate(curvature.inverse) if inverse is not None]
        for index, part in zip(indices, parts, strict=True):
            if index in biases:
                part, leaves[biases[index]] = (
                    part[:, :-1],
                    part[:, -1].reshape(problem.leaves[biases[index]].shape),
                )
            leaves[index] = layers[index].layout.from_matrices(part) if index in layers else part
        return tuple(leaves[index] for index in range(len(leaves)))


class _Side(NamedTuple):
    """A damped factor on its way to an inverse."""

    system: Array
    """The positive definite matrices that have to be factorised."""
    sketch: Array | None = None
    shift: Any = None

    @classmethod
    def whole(cls, factor: Array, shift: Array, has_bias: bool) -> "_Side":
        """With its own entry left undamped, a bias undoes the mean of the other inputs exactly."""
        size = factor.shape[-1]
        shifts = shift[:, None] * (jnp.arange(size) < size - has_bias)[None] + TINY
        return cls(factor + (shifts if factor.ndim == 2 else shifts[:, None] * _identity(factor)))

    @classmethod
    def sketched(cls, factor: Array, shift: Array, old: Deflation | None) -> "_Side":
        """Nyström's approximation `Y (ΩᵀY)⁻¹ Yᵀ` for `Y = A Ω`, and Woodbury's identity.

        `Ω` holds the last refresh's vectors, so the refreshes are a subspace iteration.
        """
        size = factor.shape[-1]
        rank = size // _RANK_RATIO
        probes = (jnp.arange(size)[None, :, None] % rank == jnp.arange(rank)[None, None]).astype(factor.dtype)
        probes = jnp.broadcast_to(0.03 * probes, (len(factor), size, rank)) + (
            0 if old is None else old.vectors
        )
        sketch = (factor @ probes) / align(shift, 3)
        system = over_stacks(lambda a, b: a.T @ b, probes + sketch, sketch)
        # The factor's rank may be lower, and rounding must not make the system indefinite.
        jitter = 8 * jnp.finfo(factor.dtype).eps * diagonal_of(system).sum(-1) + TINY
        return cls(system + align(jitter, 3) * _identity(system), sketch, shift)

    def inverse(self, root: Array) -> Array | Deflation:
        if self.sketch is not None:
            vectors = over_stacks(lambda a, b: a @ b.T, self.sketch, root)
            return Deflation(vectors, vectors.mT, 1 / self.shift)
        return root**2 if root.ndim == 2 else over_stacks(lambda a: a.T @ a, root)


def _sides(
    factors: LayerFactors, damping: Damping, role: Role, has_bias: bool, old: LayerFactors | None
) -> list[_Side]:
    """Factored damping (Martens and Grosse, 2015), and the floors, all relative to the mean eigenvalues."""
    diagonals = diagonal_of(factors.inputs)[:, : -1 if has_bias else None], diagonal_of(factors.outputs)
    means = [jnp.maximum(diagonal.mean(-1), TINY) for diagonal in diagonals]
    shared = jnp.sqrt(CONSTANTS.damping_share * damping.absolute / means[0]) / jnp.sqrt(means[1])
    scarce = damping.floor(factors.inputs.shape[-1] * factors.outputs.shape[-1])
    on_inputs = jnp.where(scarce > 0, CONSTANTS.floor + scarce, CONSTANTS.repeated_floor)
    on_outputs = CONSTANTS.floor + CONSTANTS.outputs_share * scarce
    floors = on_inputs, jnp.where(scarce > 0, on_outputs, CONSTANTS.repeated_outputs_floor)

    def side(axis: int, factor: Array) -> _Side:
        floor = shared + floors[axis]
        if factor.ndim == 3 and factor.shape[-1] > _MAX_WHOLE and not role.is_shared:
            return _Side.sketched(factor, (floor + CONSTANTS.tail_floor) * means[axis], old and old[axis])
        return _Side.whole(factor, floor * means[axis], has_bias and axis == 0)

    return [side(*pair) for pair in enumerate(factors)]


def _product(inverses: LayerFactors, matrix: Array) -> Array:
    left, right = inverses
    if isinstance(left, Deflation):
        matrix = left.scale * (matrix - left.vectors @ (left.transposed @ matrix))
    else:
        matrix = left[:, None] * matrix if left.ndim == 1 else left @ matrix
    if isinstance(right, Deflation):
        return right.scale * (matrix - (matrix @ right.vectors) @ right.transposed)
    return matrix * right[None] if right.ndim == 1 else matrix @ right


def _identity(matrices: Array) -> Array:
    return jnp.eye(matrices.shape[-1], dtype=matrices.dtype)[None]


def _biases(problem: Problem) -> dict[int, int]:
    """For each layer with a bias and a full input factor, the bias's leaf."""
    layers = estimators.layers_of(problem)
    owners: dict[int, int] = {}
    for candidates in estimators.networks_of(problem):
        for index, bias in candidates.any.biases().items():
            if layers[index].layout.size(INPUT) < MAX_FACTOR and index not in owners.values():
                owners.setdefault(bias, index)
    return {index: bias for bias, index in owners.items() if bias not in layers}

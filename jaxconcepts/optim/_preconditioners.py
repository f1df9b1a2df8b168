"""The natural gradient's direction in each structure: a cheap, roughly damped `F⁻¹ g`.

The quadratic model sets the step's length, so these need only point the right way. Each approximation
gets a floor relative to its own size, since its smallest eigenvalues are mostly sampling noise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxconcepts._core import Array, PyTree, align, divide, live_examples, psum
from jaxconcepts._network import INPUT, Layer, matrix_product
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.matrices import Factors, conjugate_gradients, diagonal_of
from jaxconcepts.optim import _curvature
from jaxconcepts.optim._curvature import Leaves, blend, network_of
from jaxconcepts.optim._inversion import invert_all

# Floors, relative to the mean eigenvalue. Inputs are seen exactly, while cotangents come from one random
# probe an example, so their factor also has its correlations halved.
_INPUT_FLOOR = 0.02
_OUTPUT_FLOOR = 0.1
_OUTPUT_SHRINKAGE = 1.0
_DIAGONAL_FLOOR = 0.05
_FIRST_DENSE_FLOOR = 1e-3
_BALANCE = 0.12  # The inputs take less of the damping.
_CONJUGATE_GRADIENT_STEPS = 20


class Restraint(NamedTuple):
    """What holds an inverse back."""

    damping: Any = 1.0
    undecided: Any = False
    """The damping is yet to be chosen, from the curvature along the direction that this inverse gives."""
    noisy: Any = False
    """The batches differ."""


def prepared(structure: str, problem: Problem) -> Problem:
    """The problem with the kind of matrix that this structure can afford at every refresh."""
    exact = structure == "operator" or (structure == "dense" and _curvature.has_few_outputs(problem))
    return _curvature.with_kind(problem, "exact" if exact else "probed")


def estimate(
    structure: str, problem: Problem, old: PyTree, decay: Any, restraint: Restraint
) -> tuple[PyTree, PyTree]:
    """The running matrix with this batch in it, and its inverse in the form that `apply` takes."""
    damping, undecided, noisy = restraint
    if structure == "operator":
        return (), ()
    if structure == "dense":
        matrix = blend(old, _curvature.dense_of_batch(problem), decay)
        diagonal = jnp.diag(matrix.entries)
        rounding = jnp.finfo(diagonal.dtype).eps
        # Undamped, a singular matrix would point along the gradient's rounding errors.
        floor = jnp.where(undecided, _FIRST_DENSE_FLOOR, 4 * float(rounding))
        raised = matrix._replace(entries=matrix.entries + jnp.diag(floor * diagonal))
        return matrix, raised.cholesky(_positive(damping + rounding**2 * jnp.min(diagonal)))
    if structure == "diagonal":
        entries = blend(old, estimators.diagonal(problem).entries, decay)
        return entries, _reciprocals(entries, damping)
    if structure == "ekfac":
        factors, matrix = _curvature.running_ekfac(problem, old, decay)
        return (factors, matrix), _reciprocals(matrix.spectrum, damping)
    blocks = blend(old, estimators.kronecker(problem, _curvature.MAX_FACTOR, _biases(problem)).blocks, decay)
    return blocks, _kronecker_inverse(problem, blocks, damping, noisy)


def apply(
    structure: str, problem: Problem, curvature: _curvature.Curvature, vector: Leaves, damping: Array
) -> Leaves:
    if structure == "operator":
        # A few steps are enough for a direction, and stopping early damps it too.
        tolerance = float(jnp.finfo(damping.dtype).eps) ** 0.75
        return conjugate_gradients(
            estimators.product(problem), vector, damping, tolerance, _CONJUGATE_GRADIENT_STEPS
        )[0]
    if structure == "dense":
        flat, unravel = ravel_pytree(vector)
        return unravel(cho_solve((curvature.inverse, True), flat))
    if structure == "diagonal":
        return jax.tree.map(jnp.multiply, curvature.inverse, vector)
    if structure == "ekfac":
        return curvature.matrix[1]._replace(spectrum=curvature.inverse).matvec(vector)

    biases, layers = _biases(problem), network_of(problem).layers
    result = {}
    for index, layer in layers.items():
        matrices = layer.layout.to_matrices(vector[index])
        if index in biases:
            bias = vector[biases[index]]
            matrices = jnp.concatenate([matrices, bias.reshape(len(matrices), 1, -1)], axis=1)
        left, right = curvature.inverse[index]
        matrices = matrix_product(left, right, matrices)
        if index in biases:
            matrices, result[biases[index]] = matrices[:, :-1], matrices[:, -1].reshape(bias.shape)
        result[index] = layer.layout.from_matrices(matrices)
    return tuple(
        result[index] if index in result else curvature.inverse[index] * leaf
        for index, leaf in enumerate(vector)
    )


def _biases(problem: Problem) -> dict[int, int]:
    """A bias is a weight on an input of 1. Joined to its layer, it undoes the mean of the other inputs."""
    network = network_of(problem)
    return {
        index: bias
        for index, bias in network.biases().items()
        if network.layers[index].layout.size(INPUT) < _curvature.MAX_FACTOR
    }


def _reciprocals(entries: PyTree, damping: Array) -> PyTree:
    def invert(leaf: Array) -> Array:
        return 1 / _positive(leaf + _DIAGONAL_FLOOR * jnp.sum(leaf) / max(leaf.size, 1) + damping)

    return jax.tree.map(invert, entries)


def _noise_floor(problem: Problem, layer: Layer) -> Array:
    """A factor that is wide for the rows of a batch has small eigenvalues that are only sampling noise."""
    weights, network = problem.terms[0].observations[0].weights, network_of(problem)
    live = psum(jnp.sum(live_examples(weights), dtype=weights.dtype), problem.axis_name)
    rows = live * sum(layer.rows) / (max(len(weights), 1) if network.whole_batch else 1)
    return jnp.clip((layer.layout.size(INPUT) / rows) ** 3, _INPUT_FLOOR, 1)


def _kronecker_inverse(
    problem: Problem, blocks: tuple[Any, ...], damping: Array, noisy: Array
) -> tuple[Any, ...]:
    """Factored damping (Martens and Grosse, 2015), after scaling each factor to a mean eigenvalue of 1."""
    biases = _biases(problem).values()
    inverse: list[Any] = [
        None if index in biases or isinstance(block, Factors) else _reciprocals(block, damping)
        for index, block in enumerate(blocks)
    ]
    layers = network_of(problem).layers
    root = jnp.sqrt(_positive(damping))
    damped = []
    for index, layer in layers.items():
        left, right = blocks[index].pooled()
        left_mean, right_mean = diagonal_of(left).mean(-1), diagonal_of(right).mean(-1)
        size = jnp.sqrt(left_mean) * jnp.sqrt(right_mean)
        floor = jnp.where(noisy, _noise_floor(problem, layer), _INPUT_FLOOR)
        damped.append(_affine(left, divide(size, left_mean), 0, floor * size + root * _BALANCE))
        damped.append(
            _affine(
                right, divide(size, right_mean), _OUTPUT_SHRINKAGE, _OUTPUT_FLOOR * size + root / _BALANCE
            )
        )
    inverted = invert_all(damped)
    for index, left, right in zip(layers, inverted[::2], inverted[1::2], strict=True):
        inverse[index] = left, right
    return tuple(inverse)


def _affine(factor: Array, scale: Array, shrinkage: float, shift: Array) -> Array:
    identity = 1 if factor.ndim == 2 else jnp.eye(factor.shape[-1], dtype=factor.dtype)[None]
    return (
        align(scale, factor.ndim) * (1 + shrinkage * identity) * factor + align(shift, factor.ndim) * identity
    )


def _positive(value: Array) -> Array:
    """So that a leaf without curvature or gradient stays where it is."""
    return jnp.maximum(value, 1e-25)

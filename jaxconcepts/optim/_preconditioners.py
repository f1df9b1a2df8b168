"""The natural gradient's direction in each structure: a cheap, roughly damped `F⁻¹ g`.

The quadratic model sets the step's length, so these need only point the right way. Each approximation
gets a floor relative to its own size, since its smallest eigenvalues are mostly sampling noise.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxconcepts._batch import align
from jaxconcepts._types import Array, PyTree
from jaxconcepts.fisher import _statistics
from jaxconcepts.fisher._kronecker import Factors, diagonal_of, matrix_product
from jaxconcepts.fisher._layout import INPUT
from jaxconcepts.fisher._matrix import divide
from jaxconcepts.fisher._operator import conjugate_gradients, total_product
from jaxconcepts.fisher._problem import Problem
from jaxconcepts.optim import _curvature
from jaxconcepts.optim._curvature import Leaves, blend, network_of

# Inputs are seen exactly, while cotangents come from one random probe an example.
_INPUT_FLOOR = 0.015
_OUTPUT_FLOOR = 1.0
_DIAGONAL_FLOOR = 0.05
_DAMPING_SHARE = 0.01
_CONJUGATE_GRADIENT_STEPS = 20


def prepared(structure: str, problem: Problem) -> Problem:
    """The problem with the kind of matrix that this structure can afford at every refresh."""
    exact = structure == "operator" or (structure == "dense" and _curvature.has_few_outputs(problem))
    return _curvature.with_kind(problem, "exact" if exact else "probed")


def estimate(
    structure: str, problem: Problem, old: PyTree, decay: Any, damping: Any
) -> tuple[PyTree, PyTree]:
    """The running matrix with this batch in it, and its inverse in the form that `apply` takes."""
    if structure == "operator":
        return (), ()
    if structure == "dense":
        matrix = blend(old, _curvature.dense_of_batch(problem), decay)
        diagonal = jnp.diag(matrix.entries)
        rounding = jnp.finfo(diagonal.dtype).eps
        raised = matrix._replace(entries=matrix.entries + jnp.diag(4 * rounding * diagonal))
        return matrix, raised.cholesky(_positive(damping + rounding**2 * jnp.min(diagonal)))
    network, damping = network_of(problem), _DAMPING_SHARE * damping
    if structure == "diagonal":
        entries = blend(old, _statistics.squares(problem, network)[0], decay)
        return entries, _reciprocals(entries, damping)
    if structure == "ekfac":
        factors, matrix = _curvature.running_ekfac(problem, network, old, decay)
        return (factors, matrix), _reciprocals(matrix.spectrum, damping)
    blocks = blend(old, _statistics.kronecker(problem, network, _biases(problem)).blocks, decay)
    return blocks, tuple(
        _inverse_factors(block, damping) if isinstance(block, Factors) else _reciprocals(block, damping)
        for block in blocks
    )


def apply(
    structure: str, problem: Problem, curvature: _curvature.Curvature, vector: Leaves, damping: Array
) -> Leaves:
    if structure == "operator":
        # A few steps are enough for a direction, and stopping early damps it too.
        product, tolerance = total_product(problem), float(jnp.finfo(damping.dtype).eps) ** 0.75
        return conjugate_gradients(
            lambda v: problem.mean(product(v))[0], vector, damping, tolerance, _CONJUGATE_GRADIENT_STEPS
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
        matrices = matrix_product(*curvature.inverse[index], matrices)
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
        if network.layers[index].layout.size(INPUT) < problem.options.max_factor
    }


def _reciprocals(entries: PyTree, damping: Array) -> PyTree:
    def invert(leaf: Array) -> Array:
        return 1 / _positive(leaf + _DIAGONAL_FLOOR * jnp.sum(leaf) / max(leaf.size, 1) + damping)

    return jax.tree.map(invert, entries)


def _inverse_factors(block: Factors, damping: Array) -> tuple[Array, Array]:
    """Factored damping (Martens and Grosse, 2015): each factor is scaled to a mean eigenvalue of 1."""
    left, right = block.pooled()
    means = [diagonal_of(factor).mean(-1) for factor in (left, right)]
    size, root = jnp.sqrt(means[0]) * jnp.sqrt(means[1]), jnp.sqrt(_positive(damping))
    balance = (_INPUT_FLOOR / _OUTPUT_FLOOR) ** 0.5

    def invert(factor: Array, mean: Array, shift: Array) -> Array:
        factor = align(divide(size, mean), factor.ndim) * factor
        if factor.ndim == 2:
            return 1 / (factor + shift[:, None])
        identity = jnp.broadcast_to(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor.shape)
        return cho_solve((jnp.linalg.cholesky(factor + shift[:, None, None] * identity), True), identity)

    return (
        invert(left, means[0], _INPUT_FLOOR * size + root * balance),
        invert(right, means[1], _OUTPUT_FLOOR * size + root / balance),
    )


def _positive(value: Array) -> Array:
    """So that a leaf without curvature or gradient stays where it is."""
    return jnp.maximum(value, 1e-25)

"""Scores and Fisher information of a density `log_prob(params, sample)`."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    PyTree,
    as_float,
    as_float_tree,
    chunk_entries,
    count_examples,
    divide,
    expand_weights,
    precise,
    psum,
    replace_padding,
    stand_in,
    sum_over_chunks,
    varying_like,
    with_auto_axes,
)
from jaxconcepts._core.numerics import spread_nan
from jaxconcepts.matrices import Dense, check_dense_size

LogProb: TypeAlias = Callable[[PyTree, PyTree], Array]


@precise("log_prob")
def per_sample_scores(log_prob: LogProb, params: PyTree, samples: PyTree) -> PyTree:
    """Each sample's score `∇ log p(sample)`.

    Args:
        log_prob: `log_prob(params, sample)`, a scalar for one sample.
        params: A pytree.
        samples: An array or a pytree, with the samples along axis 0.

    Returns:
        A pytree like `params` with a leading axis of samples, NaN for a sample whose `log p` is NaN.

    Examples:
        >>> print(jc.fisher.per_sample_scores(lambda mean, x: -((x - mean) ** 2) / 2, 1.0, [1.0, 3.0]))
        [0. 2.]
    """
    count_examples("samples", samples)
    params = varying_like(as_float_tree("params", params), samples)
    return jax.vmap(jax.grad(_checked(log_prob)), (None, 0))(params, samples)


@precise("log_prob", "axis_name")
def score(log_prob: LogProb, params: PyTree, samples: PyTree, *, axis_name: AxisName = None) -> PyTree:
    """The score of all the samples, `Σ ∇ log p(sample)`, shaped like `params`.

    Examples:
        >>> print(jc.fisher.score(lambda mean, x: -((x - mean) ** 2) / 2, 1.0, [1.0, 3.0]))
        2.0
    """
    count_examples("samples", samples)
    params = varying_like(as_float_tree("params", params), samples)
    total = jax.grad(lambda params: jax.vmap(_checked(log_prob), (None, 0))(params, samples).sum())(params)
    return psum(total, axis_name)


@precise("log_prob", "axis_name")
def expected_information(
    log_prob: LogProb,
    params: PyTree,
    samples: PyTree,
    weights: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
) -> Dense:
    """The Fisher information `E[s sᵀ]` of one sample, where `s` is its score.

    `samples` are draws from the density itself, or its whole support with the probabilities as `weights`.

    Examples:
        >>> def log_prob(p, x):
        ...     return jnp.log(jnp.where(x, p, 1 - p))
        >>> print(jc.fisher.expected_information(log_prob, 0.5, [0, 1], [0.5, 0.5]).to_dense())
        [[4.]]
    """

    def outer_products(flat_log_prob: LogProb, flat: Array, samples: PyTree, weights: Array) -> Array:
        scores = jax.vmap(jax.grad(flat_log_prob), (None, 0))(flat, samples)
        return (weights[:, None] * scores).T @ scores

    return _mean_matrix(outer_products, log_prob, params, samples, weights, axis_name)


@precise("log_prob", "axis_name")
def observed_information(
    log_prob: LogProb,
    params: PyTree,
    samples: PyTree,
    weights: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
) -> Dense:
    """The mean curvature `−E[∇² log p(sample)]` over any samples. Away from an optimum it may be indefinite.

    Examples:
        >>> def log_prob(rate, count):
        ...     return count * jnp.log(rate) - rate
        >>> print(jc.fisher.observed_information(log_prob, 2.0, [1, 3]).to_dense())
        [[0.5]]
    """

    def curvature(flat_log_prob: LogProb, flat: Array, samples: PyTree, weights: Array) -> Array:
        gradient = jax.grad(lambda flat: weights @ jax.vmap(flat_log_prob, (None, 0))(flat, samples))
        # One column at a time: `jax.hessian` would hold samples × parameters of every intermediate value.
        units = varying_like(jnp.eye(flat.size, dtype=flat.dtype), flat)
        return -jax.lax.map(jax.linearize(gradient, flat)[1], units)

    return _mean_matrix(curvature, log_prob, params, samples, weights, axis_name)


def _checked(log_prob: LogProb) -> LogProb:
    def checked(params: PyTree, sample: PyTree) -> Array:
        value = as_float("log_prob", log_prob(params, sample))
        if value.ndim:
            raise ValueError(f"log_prob must return a scalar for one sample, got shape {value.shape}")
        return spread_nan(value)

    return checked


def _mean_matrix(
    total: Callable[[LogProb, Array, PyTree, Array], Array],
    log_prob: LogProb,
    params: PyTree,
    samples: PyTree,
    weights: ArrayLike | None,
    axis_name: AxisName,
) -> Dense:
    params = as_float_tree("params", params)
    check_dense_size(params)
    weights = expand_weights(weights, (count_examples("samples", samples),))

    def run(log_prob: LogProb, params: PyTree, samples: PyTree, weights: Array) -> Dense:
        flat, unravel = ravel_pytree(params)
        flat, weights = varying_like((flat, weights.astype(flat.dtype)), samples)
        substitute = stand_in(samples, weights != 0)

        def flat_log_prob(flat: Array, sample: PyTree) -> Array:
            return _checked(log_prob)(unravel(flat), sample)

        def of_chunk(chunk: tuple[PyTree, Array], fresh: Array) -> Array:
            samples, weights = chunk
            samples = replace_padding(samples, weights != 0, substitute)
            return total(flat_log_prob, flat, samples, jnp.where(fresh, weights, 0))

        sample_size = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(samples))
        chunk_size = chunk_entries() // (16 * max(flat.size * sample_size, 1))
        entries = sum_over_chunks(of_chunk, (samples, weights), chunk_size)
        entries, weight = psum((entries, jnp.sum(weights)), axis_name)
        entries = jnp.where(weight == 0, 0, divide(entries + entries.T, 2 * weight))
        return Dense(entries, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), params), weight)

    return with_auto_axes(run, log_prob, params, samples, weights)

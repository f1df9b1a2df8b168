"""The lengths of the examples' gradients, and what is made of them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    Batch,
    Model,
    PyTree,
    added,
    compiled,
    in_range,
    live_examples,
    nan_where,
)
from jaxconcepts._core.numerics import nonzero
from jaxconcepts._network import Chunk, Gradients, Layer, has_disjoint_rows, prefers_gram
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.gradients._data import batches_of, over_batches
from jaxconcepts.gradients._examples import PassOptions, map_examples, on_problem, sum_over_examples
from jaxconcepts.likelihoods import Likelihood


def norms(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    mask: Any = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`‖g‖` for each example. A model whose examples interact is refused.

    Args:
        model: `model(params, inputs) -> outputs`. With several terms, the result is a dictionary too.
        likelihood: The distribution of a target given its outputs.
        params: A pytree of arrays.
        batch: `(inputs, targets)` or `(inputs, targets, weights)`.
        mask: As in optax, the leaves that count. The others are frozen, and cost nothing.
        chunk_size: How many examples to take at once. The default bounds the working memory.
        axis_name: Under `shard_map`, the axis over which the batch is split.

    Examples:
        >>> batch = np.array([[3.0, 4.0], [1.0, 0.0]]), np.array([1.0, 2.0])
        >>> print(jc.gradients.norms(lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2), batch))
        [5. 2.]
    """
    return _norms(model, likelihood, params, batch, PassOptions(mask, chunk_size, axis_name).checked(params))


def clipped_sum(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    max_norm: ArrayLike,
    mask: Any = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
) -> PyTree:
    """`Σ g·min(1, max_norm/‖g‖)`, so that no example moves the sum by more than `max_norm`.

    That holds for any example: one whose gradient or its norm is not finite adds nothing. The other
    arguments are those of `norms`. The result is shaped like `params`, with `None` for a frozen leaf.

    Examples:
        >>> arguments = lambda w, x: x @ w, jc.likelihoods.gaussian(), np.zeros(2)
        >>> batch = np.array([[3.0, 4.0], [np.nan, 0.0]]), np.array([-1.0, 2.0])
        >>> print(jc.gradients.clipped_sum(*arguments, batch, max_norm=1.0))
        [0.6 0.8]
    """
    options = PassOptions(mask, chunk_size, axis_name).checked(params)
    return _clipped_sum(model, likelihood, params, batch, options, in_range("max_norm", max_norm))


def noise_scale(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Any,
    *,
    mask: Any = None,
    chunk_size: int | None = None,
    axis_name: AxisName = None,
    progress: bool = False,
) -> Array:
    """`tr Cov[g] / ‖E g‖²`: the batch size past which little is gained (McCandlish et al., 2018).

    Both parts are estimated without bias from the examples that have weight, which needs at least two, and
    several times the result. Where the mean gradient cannot be told from zero, the result is infinite.
    `batch` may be an iterable of batches, and `progress` then shows a bar. The rest is as for `norms`.

    Examples:
        >>> batch = np.ones(4), np.array([1.0, 3.0, 1.0, 3.0])
        >>> print(f"{jc.gradients.noise_scale(jnp.multiply, jc.likelihoods.gaussian(), 0.0, batch):.3f}")
        0.364
    """
    options = PassOptions(mask, chunk_size, axis_name).checked(params)
    total = None

    def add(batch: Batch) -> Array:
        nonlocal total
        own = _moments(model, likelihood, params, batch, options)
        total = own if total is None else _add(total, own)
        return own[-1]

    over_batches(add, batches_of("batch", batch, likelihood), progress)
    return _noise_ratio(total)


@on_problem
def _norms(problem: Problem) -> PyTree:
    return map_examples(
        problem, lambda chunk: _safe_sqrt(_squared_norms(chunk.gradients)), _entries_for_norms
    )


@on_problem
def _clipped_sum(problem: Problem, max_norm: Array) -> PyTree:
    def statistic(chunk: Chunk) -> list[Array]:
        gradients = [own.compact() for own in chunk.gradients]
        squares = _squared_norms(gradients)
        is_long = squares > max_norm**2
        scales = jnp.where(is_long, max_norm / jnp.sqrt(jnp.where(is_long, squares, 1)), 1)
        scales = jnp.where(jnp.isfinite(squares), scales, 0)
        return [own.combined(scales) for own in gradients]

    total = sum_over_examples(problem, statistic, _entries_for_norms)
    return problem.treedef.unflatten(nan_where(jnp.isnan(max_norm), total))


@on_problem
def _moments(problem: Problem) -> tuple[list[Array], Array, Array]:
    """`Σ g`, `Σ ‖g‖²` and the number of examples."""

    def statistic(chunk: Chunk) -> tuple[list[Array], Array, Array]:
        gradients = [own.compact() for own in chunk.gradients]
        squares = _squared_norms(gradients)
        live = functools.reduce(jnp.logical_or, [live_examples(head.weights) for head in chunk.data])
        count = jnp.sum(live * chunk.share, dtype=squares.dtype)
        return [own.combined(jnp.ones_like(squares)) for own in gradients], jnp.sum(squares), count

    return sum_over_examples(problem, statistic, _entries_for_norms)


_add = compiled()(optax.tree.add)


@compiled()
def _noise_ratio(moments: Any) -> Array:
    total, squares, count = moments
    of_total = optax.tree.norm(total, squared=True)
    noise, signal = jnp.maximum(count * squares - of_total, 0), of_total - squares  # Both times n(n − 1).
    return jnp.where(count < 2, jnp.nan, jnp.where(signal <= 0, jnp.inf, noise / nonzero(signal)))


def _squared_norms(gradients: Sequence[Gradients]) -> Array:
    return added([own.squared_norms() for own in gradients])


def _safe_sqrt(squares: Array) -> Array:
    """With a slope of 0 at 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(nonzero(squares)))


def _entries_for_norms(layer: Layer) -> int:
    return 0 if has_disjoint_rows(layer) else 3 * sum(layer.rows) ** 2 if prefers_gram(layer) else layer.size

"""How much each training example moves the loss of a query, to first order."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    Batch,
    Model,
    PyTree,
    align,
    as_batch,
    check_like,
    chunk_entries,
    count_examples,
    in_range,
    nan_where,
    refuse_if,
    unpack,
)
from jaxconcepts._network import INPUT, OUTPUT, Chunk, Layer, has_disjoint_rows
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.gradients._data import batches_of, over_batches
from jaxconcepts.gradients._examples import PassOptions, map_examples, on_problem, over_examples
from jaxconcepts.gradients._inverse import Solved, inverse_of
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.matrices import Basis, Matrix, decomposed, mask_of, template_of
from jaxconcepts.risk import split_terms

_QUERY_CHUNKS = 4
"""The queries that are held at once may take as much as this many chunks. More take more passes."""
_ROUNDING = (
    "the scores rest on eigenvalues of the matrix that rounding has destroyed; raise damping, centre and "
    "scale the inputs, or turn on `jax_enable_x64`"
)


def influence(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    matrix: Matrix,
    queries: Batch,
    data: Any,
    *,
    damping: ArrayLike,
    mask: Any = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Array:
    """`g_qᵀ(F + damping·I)⁻¹g` for each query and each example (Koh and Liang, 2017).

    Removing an example raises the query's loss by about its score divided by `matrix.num_observations`. So a
    positive score marks an example that helps the query.

    Args:
        model: `model(params, inputs) -> outputs`. With several terms the result is `{query's: {example's:
            …}}`.
        likelihood: The distribution of a target given its outputs.
        params: The trained parameters.
        matrix: `F`, the Fisher of the training data, in any structure.
        queries: A batch.
        data: A batch or an iterable of batches. Queries are held in blocks of 256 MiB on a CPU, and with
            more than one block the batches are kept in memory.
        damping: At least 0. Too little to outweigh the rounding of `matrix` is refused, and under `jit`
            gives NaN.
        mask: By default the one that `matrix` was made with.
        chunk_size: How many examples to take at once. The default bounds the working memory.
        progress: Show a progress bar.

    Returns:
        An array of shape `(queries, examples)`.

    Examples:
        >>> arguments = jnp.multiply, jc.likelihoods.gaussian(), 0.0
        >>> data = np.ones(2), np.array([1.0, -1.0])
        >>> matrix = jc.fisher.dense(*arguments, data)
        >>> print(jc.gradients.influence(*arguments, matrix, ([1.0], [2.0]), data, damping=0))
        [[ 2. -2.]]
    """
    matrix, options, damping = _prepared(matrix, params, mask, chunk_size, damping)
    num_params = sum(leaf.size for leaf in jax.tree.leaves(template_of(matrix)))
    block = max(_QUERY_CHUNKS * chunk_entries() // max(num_params, 1), 1)
    terms = split_terms(model, likelihood, as_batch(queries))
    sizes = {name: count_examples("queries", unpack(batch)[0]) for name, (_, _, batch) in terms.items()}
    batches = batches_of("data", data, likelihood)
    if len(sizes) > 1 or max(sizes.values()) > block:  # A loader may shuffle, or run only once.
        batches = list(batches)

    def of_block(name: Any, start: int) -> PyTree:
        own_model, own_likelihood, batch = terms[name]
        if sizes[name] > block:
            batch = jax.tree.map(lambda leaf: leaf[start : start + block] if leaf.ndim else leaf, batch)
        solved, lost = _solved(own_model, own_likelihood, params, batch, options, matrix, damping)
        refuse_if(lost, _ROUNDING)
        scores = over_batches(
            lambda own: _scores(model, likelihood, params, own, options, solved), batches, progress
        )
        return _joined(scores, 1)

    results = {
        name: _joined([of_block(name, start) for start in range(0, max(size, 1), block)], 0)
        for name, size in sizes.items()
    }
    return results if isinstance(model, Mapping) else results[None]  # type: ignore[return-value]


def self_influence(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    matrix: Matrix,
    data: Any,
    *,
    damping: ArrayLike,
    mask: Any = None,
    chunk_size: int | None = None,
    progress: bool = False,
) -> Array:
    """`gᵀ(F + damping·I)⁻¹g` for each example: how much it has been memorised. Wrong labels score high.

    The arguments are those of `influence`.

    Examples:
        >>> arguments = jnp.multiply, jc.likelihoods.gaussian(), 0.0
        >>> data = np.ones(3), np.array([1.0, 1.0, -2.0])
        >>> print(jc.gradients.self_influence(*arguments, jc.fisher.dense(*arguments, data), data, damping=0))
        [1. 1. 4.]
    """
    matrix, options, damping = _prepared(matrix, params, mask, chunk_size, damping)

    def of_batch(batch: Batch) -> PyTree:
        return _self_scores(model, likelihood, params, batch, options, matrix, damping)

    scores, lost = _joined(over_batches(of_batch, batches_of("data", data, likelihood), progress), 0)
    refuse_if(lost, _ROUNDING)
    return scores


def _prepared(
    matrix: Any, params: PyTree, mask: Any, chunk_size: int | None, damping: ArrayLike
) -> tuple[Any, ...]:
    options = PassOptions(mask_of(matrix, params) if mask is None else mask, chunk_size).checked(params)
    return decomposed(matrix), options, in_range("damping", damping)


def _joined(parts: list[PyTree], axis: int) -> PyTree:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *own: jnp.concatenate(own, axis), *parts)


def _inverse(problem: Problem, matrix: Any, damping: Array) -> Any:
    check_like("params", problem.template(), "the matrix, with its mask", template_of(matrix))
    return inverse_of(matrix, damping, trusts_spectra=True)


@on_problem
def _solved(problem: Problem, matrix: Any, damping: Array) -> tuple[Solved, Array]:
    inverse = _inverse(problem, matrix, damping)
    bases: list[Basis | None] = []  # The same for every chunk.

    def statistic(chunk: Chunk) -> tuple[None, PyTree]:
        (vectors, bases[:]), lost = inverse.solved(chunk.gradients)
        return None, ([nan_where(align(lost, leaf.ndim), leaf) for leaf in vectors], lost)

    _, (vectors, lost) = over_examples(
        problem, problem.terms[0], statistic, lambda layer: 2 * layer.size, inverse.more_entries
    )
    return Solved([leaf[:, 0] for leaf in vectors], bases), jnp.any(lost)


@on_problem
def _scores(problem: Problem, solved: Solved) -> PyTree:
    count = len(solved.vectors[0])

    def entries(layer: Layer) -> int:
        rows = sum(layer.rows) * min(layer.layout.size(INPUT), layer.layout.size(OUTPUT))
        return count * rows if has_disjoint_rows(layer) or count == 1 else layer.size

    return map_examples(problem, lambda chunk: solved.inner(chunk.gradients), entries)


@on_problem
def _self_scores(problem: Problem, matrix: Any, damping: Array) -> tuple[PyTree, Array]:
    """With a flag for each that rounding has destroyed, which is NaN."""
    inverse = _inverse(problem, matrix, damping)

    def statistic(chunk: Chunk) -> tuple[Array, Array]:
        scores, lost = inverse.quadratic(chunk.gradients)
        return nan_where(lost, scores), lost

    scores, lost = map_examples(problem, statistic, inverse.entries, inverse.more_entries)
    return scores, jnp.concatenate(jax.tree.leaves(lost))

"""The exact matrix from its rows `Jᵀc`: their outer products, or the rows themselves."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, PyTree, align, axis_size, divide, psum
from jaxconcepts._network import Chunk, Outputs, Seeds, by_interaction, reduce_gradients
from jaxconcepts.fisher._problem import Problem, TracedTerm
from jaxconcepts.fisher._products import total_product
from jaxconcepts.matrices import Dense, LowRank, check_dense_size, dense_of

MAX_ROWS = 32_768
MAX_ROW_ENTRIES = 2**31
"""8 GiB in float32."""


def dense(problem: Problem) -> Dense:
    check_dense_size(template := problem.template())

    def statistic(chunk: Chunk) -> tuple[Array, None]:
        flat = jnp.concatenate([gradients.flat() for gradients in chunk.gradients], -1)
        return jnp.einsum("ekp,ekq->pq", flat, flat), None

    def of_term(term: TracedTerm) -> Array:
        def whole() -> Array:
            # A product takes two passes for each parameter, and a row one for each direction of an example.
            if 2 * optax.tree.size(template) < _num_rows(problem, term) and term.has_products:
                return dense_of(total_product(problem, term), term.model.leaves, columns_at_once=None)
            return _over_rows(problem, term, statistic, whole_batch=True)[0]

        return by_interaction(
            term.model, lambda: _over_rows(problem, term, statistic, whole_batch=False)[0], whole
        )

    return Dense(
        problem.mean(list(map(of_term, problem.terms))), template, problem.num_observations, problem.assumed
    )


def low_rank(problem: Problem) -> LowRank:
    count, size = sum(_num_rows(problem, term) for term in problem.terms), optax.tree.size(problem.leaves)
    if count > MAX_ROWS or count * size > MAX_ROW_ENTRIES:
        raise ValueError(
            f"a low-rank matrix holds at most {MAX_ROWS:,} rows and {MAX_ROW_ENTRIES:,} entries, and the "
            f"batch gives {count:,} rows of {size:,}; use fewer examples, kind='sampled', `fisher.operator` "
            "or `fisher.ekfac`"
        )
    devices = axis_size(problem.axis_name)

    def statistic(chunk: Chunk) -> tuple[None, list[Array]]:
        return None, [gradients.formed().values for gradients in chunk.gradients]

    def of_term(term: TracedTerm) -> list[Array]:
        """This device's part of a sum that gives all the rows."""

        def rows(whole_batch: bool) -> list[Array]:
            found = _over_rows(problem, term, statistic, whole_batch=whole_batch)[1]
            return [jax.lax.collapse(leaf, 0, 2) for leaf in found]

        def placed(own: Array) -> Array:
            if problem.axis_name is None:
                return own
            return jax.lax.collapse(
                align(jnp.arange(devices) == jax.lax.axis_index(problem.axis_name), own.ndim + 1) * own[None],
                0,
                2,
            )

        return by_interaction(
            term.model,
            lambda: list(map(placed, rows(False))),
            lambda: [leaf / devices**0.5 for leaf in rows(True)],
        )

    def joined(*parts: Array) -> Array:
        """Scaled and flat beforehand, so that XLA writes them once."""
        flat = [divide(jax.vmap(jnp.ravel)(part), jnp.sqrt(problem.weight)) for part in parts]
        return jnp.concatenate(flat).reshape(sum(map(len, parts)), *parts[0].shape[1:])

    rows = psum(jax.tree.map(joined, *map(of_term, problem.terms)), problem.axis_name)
    return LowRank(problem.treedef.unflatten(rows), problem.num_observations, problem.assumed)


def _over_rows(
    problem: Problem,
    term: TracedTerm,
    statistic: Callable[[Chunk], tuple[PyTree, PyTree]],
    *,
    whole_batch: bool,
) -> tuple[PyTree, PyTree]:
    """In a whole batch, each direction of each example has a pass to itself."""
    seeds = term.seeds(problem.directions)

    def of_one_example(observations: PyTree, outputs: Outputs, index: Array) -> Outputs:
        chosen = observations[0].positions == index // seeds.count
        directions = seeds.cotangents(observations, outputs, index % seeds.count)
        return tuple(jnp.where(align(chosen, each.ndim), each, 0) for each in directions)

    network = term.model.batched if whole_batch else term.model.single
    assert network is not None
    own = Seeds(_num_rows(problem, term), of_one_example, seeds.data) if whole_batch else seeds
    entries = 2 * optax.tree.size(problem.leaves)
    return reduce_gradients(
        term.model, network, own, statistic, entries=entries, chunk_size=problem.chunk_size, prefers="memory"
    )


def _num_rows(problem: Problem, term: TracedTerm) -> int:
    return term.model.size * axis_size(problem.axis_name) * term.seeds(problem.directions).count

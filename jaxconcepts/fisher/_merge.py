"""Fisher matrices of more data than one batch."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    Batch,
    Model,
    PyTree,
    check_choice,
    check_like,
    compiled,
    divide,
    is_concrete,
    nan_where,
)
from jaxconcepts.fisher._dense import Dense
from jaxconcepts.fisher._diagonal import Diagonal
from jaxconcepts.fisher._kronecker import EigenKronecker, Kronecker
from jaxconcepts.fisher._models import dense, diagonal, ekfac, kfac, operator
from jaxconcepts.fisher._operator import Operator
from jaxconcepts.likelihoods import Likelihood

M = TypeVar("M", Dense, Diagonal, Kronecker, EigenKronecker, Operator)

STRUCTURES: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (dense, operator, diagonal, kfac, ekfac)
}


def merge(a: M, b: M) -> M:
    """The matrix that the batches behind `a` and `b` would give together.

    Both must have one structure, and results of `ekfac` one `basis=`.

    Examples:
        >>> def of(inputs):
        ...     return jc.fisher.diagonal(jnp.multiply, jc.likelihoods.gaussian(), 0.0, (inputs, None))
        >>> merged = jc.fisher.merge(of([1.0, 1.0, 1.0]), of([3.0]))
        >>> print(merged.diagonal(), merged.num_observations)
        3.0 4.0
    """
    if type(a) is not type(b) or not isinstance(a, Dense | Diagonal | Kronecker | EigenKronecker | Operator):
        raise ValueError(
            f"a and b must be matrices of one structure, got {type(a).__name__} and {type(b).__name__}"
        )
    if isinstance(a, Operator):
        check_like("b's params", b.template(), "a", a.template())
        return Operator(a.parts + b.parts, a.num_observations + b.num_observations)
    check_like("b", b, "a", a)
    if not isinstance(a, EigenKronecker):
        return _weighted_mean(a, b)
    differ = _differ(a.bases, b.bases)
    if is_concrete(differ) and differ:
        raise ValueError("a and b must share their eigenvectors; give `ekfac` the same `basis=` for both")
    merged = _weighted_mean(a._replace(bases=()), b._replace(bases=()))
    return merged._replace(bases=a.bases, spectrum=nan_where(differ, merged.spectrum))


def accumulate(
    structure: str | Callable[..., Any],
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batches: Iterable[Batch],
    *,
    key: Array | None = None,
    **options: Any,
) -> Any:
    """One matrix from all the batches of a data loader, which may differ in size.

    Args:
        structure: One of `dense`, `operator`, `diagonal`, `kfac` and `ekfac`, or its name.
        model: As for `dense`.
        likelihood: As for `dense`.
        params: As for `dense`.
        batches: An iterable. Without a `basis=`, `ekfac` goes through it twice, and so keeps the batches
            of an iterator in memory. `operator` always keeps them.
        key: For `kind="sampled"`. Each batch gets draws of its own.
        **options: The structure's other keywords, such as `kind`.

    Examples:
        >>> batches = [(np.ones(3), None), (np.full(1, 3.0), None)]
        >>> matrix = jc.fisher.accumulate("diagonal", jnp.multiply, jc.likelihoods.gaussian(), 0.0, batches)
        >>> print(matrix.diagonal())
        3.0
    """
    if not callable(structure):
        check_choice("structure", structure, STRUCTURES)
        structure = STRUCTURES[structure]
    if structure is ekfac:
        basis = options.pop("basis", None)
        if basis is None:
            batches = list(batches) if isinstance(batches, Iterator) else batches
            basis = accumulate(kfac, model, likelihood, params, batches, key=key, **options)
        options["basis"] = basis.decomposed() if isinstance(basis, Kronecker) else basis

    total = None
    for count, batch in enumerate(batches):
        own_key = None if key is None else jax.random.fold_in(key, count)
        matrix = structure(model, likelihood, params, batch, key=own_key, **options)
        total = matrix if total is None else merge(total, matrix)
    if total is None:
        raise ValueError("batches must hold at least one batch, got none")
    return total


@compiled()
def _weighted_mean(a: Any, b: Any) -> Any:
    weight = a.num_observations + b.num_observations
    shares = divide((a.num_observations, b.num_observations), weight)
    mean = jax.tree.map(lambda x, y: shares[0] * x + shares[1] * y, a, b)
    return mean._replace(num_observations=weight)


@compiled()
def _differ(a: PyTree, b: PyTree) -> Array:
    unequal = jax.tree.map(lambda x, y: ~jnp.array_equal(x, y, equal_nan=True), a, b)
    return functools.reduce(jnp.logical_or, jax.tree.leaves(unequal), jnp.array(False))

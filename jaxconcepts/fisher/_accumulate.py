"""A Fisher matrix from a data loader."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxconcepts._core import Array, Batch, Model, PyTree, batch_bar, check_choice
from jaxconcepts.fisher._models import dense, diagonal, ekfac, kfac, low_rank, operator
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.matrices import decomposed, merge

STRUCTURES: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (dense, operator, low_rank, diagonal, kfac, ekfac)
}


def accumulate(
    structure: str | Callable[..., Any],
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batches: Iterable[Batch],
    *,
    key: Array | None = None,
    progress: bool = False,
    **options: Any,
) -> Any:
    """One matrix from all the batches of a data loader, which may differ in size.

    Args:
        structure: One of `dense`, `operator`, `low_rank`, `diagonal`, `kfac` and `ekfac`, or its name.
        model: As for `dense`.
        likelihood: As for `dense`.
        params: As for `dense`.
        batches: An iterable. Without a `basis=`, `ekfac` goes through it twice, and so keeps the batches
            of an iterator in memory. `operator` always keeps them.
        key: For a random `kind`. Each batch gets draws of its own.
        progress: Show a progress bar.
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
            # The basis needs draws of its own, for the reason in `Problem.redrawn`. No batch has this number.
            other = None if key is None else jax.random.fold_in(key, 2**31 - 1)
            basis = accumulate(
                kfac, model, likelihood, params, batches, key=other, progress=progress, **options
            )
        options["basis"] = decomposed(basis)

    total = None
    with batch_bar(progress, batches) as advance:
        for count, batch in enumerate(batches):
            own_key = None if key is None else jax.random.fold_in(key, count)
            matrix = structure(model, likelihood, params, batch, key=own_key, **options)
            total = matrix if total is None else merge(total, matrix)
            advance()
    if total is None:
        raise ValueError("batches must hold at least one batch, got none")
    return total

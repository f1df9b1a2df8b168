"""The exact diagonal, as it is or in the layers' eigenbases."""

from collections.abc import Sequence

from jaxconcepts._core import Array, PyTree
from jaxconcepts._network import Chunk, Gradients, Layer, Layout, has_disjoint_rows
from jaxconcepts.fisher._problem import Problem, TracedTerm
from jaxconcepts.fisher._sums import layers_of, sums
from jaxconcepts.matrices import Basis, Diagonal, EigenKronecker


def diagonal(problem: Problem) -> Diagonal:
    return Diagonal(
        _squares(problem, [None] * len(problem.leaves)), problem.num_observations, problem.assumed
    )


def eigen_kronecker(problem: Problem, bases: tuple[Basis | None, ...]) -> EigenKronecker:
    layers = map(layers_of(problem).get, range(len(problem.leaves)))
    found, given = (
        [layer and layer.layout.stored() for layer in layers],
        [basis and basis.layout for basis in bases],
    )
    if found != given:
        raise ValueError(f"basis must come from the same model, with the layers {found}, got {given}")
    return EigenKronecker(bases, _squares(problem, bases), problem.num_observations, problem.assumed)


def in_bases(gradients: Sequence[Gradients], bases: Sequence[Basis | None]) -> list[Gradients]:
    return [
        own if basis is None else own.rotated(Layout.from_stored(basis.layout), basis.left, basis.right)
        for own, basis in zip(gradients, bases, strict=True)
    ]


def formed_entries(layer: Layer) -> int:
    """The size of the gradient that must be formed before it is squared."""
    return 0 if has_disjoint_rows(layer) else layer.size


def _squares(problem: Problem, bases: Sequence[Basis | None]) -> PyTree:
    def statistic(_: TracedTerm, chunk: Chunk) -> list[Array]:
        return [gradients.squares() for gradients in in_bases(chunk.gradients, bases)]

    totals = sums(problem, statistic, formed_entries, prefers=None if any(bases) else "cache")
    return problem.treedef.unflatten(problem.mean(totals))

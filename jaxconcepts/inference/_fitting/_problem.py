"""A negative log likelihood in flat parameters, summed over its terms."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxconcepts._core import PyTree, added, align
from jaxconcepts.inference._fitting._normal_equations import Frame, factor_by_gram
from jaxconcepts.inference._fitting._passes import (
    HeadLoss,
    Units,
    has_deviance,
    is_least_squares,
    is_relative,
)
from jaxconcepts.inference._fitting._quadratic import Box, Expansion, LocalModel, quadratic
from jaxconcepts.inference._fitting._term import ChunkedTerm
from jaxconcepts.inference._linear_algebra import namespace, triangular_factor

_MAX_QR_ENTRIES = 2**13
"""Up to here the rows are factored directly, and OpenBLAS does so without its threads."""


@dataclasses.dataclass(frozen=True)
class TotalLoss:
    """`Σ w·nll`, in `units`. NumPy does its sums and algebra in float64, whatever the model's `dtype`."""

    terms: list[ChunkedTerm]
    units: Units
    size: int
    """The number of the model's parameters. Joint dispersions follow them."""
    dtype: Any
    eps: float
    observed: bool
    """Whether its curvature is the Hessian, for want of a Fisher information."""
    observations: Any
    """Their total weight."""
    counts: list[Any]
    """For each of `losses`, the total weight of its targets' entries."""

    @functools.cached_property
    def losses(self) -> list[HeadLoss]:
        return [loss for term in self.terms for loss in term.losses]

    @functools.cached_property
    def is_large(self) -> bool:
        return any(term.size > term.chunk_size for term in self.terms)

    @functools.cached_property
    def has_one_scale(self) -> bool:
        """Whether one unknown dispersion divides the whole loss, and so has no effect on its minimum."""
        return {loss.group for loss in self.losses} == {0}

    def with_dispersions(self, dispersions: Any) -> "TotalLoss":
        return dataclasses.replace(self, units=self.units._replace(dispersions=dispersions))

    def over_terms(self, params: Any, least: int = 0, **passes: Any) -> list[tuple[PyTree, PyTree]]:
        """Each term's sums and rows, by the names of the `ChunkPasses`."""
        params, units, passes = jax.tree.map(self._narrowed, (params, self.units, passes))
        return [term.run(passes, params, units, least) for term in self.terms]

    def sum(self, params: Any, least: int = 0, **passes: Any) -> dict[str, Any]:
        return added([sums for sums, _ in self.over_terms(params, least, **passes)])

    def by_group(self, values: list[Any]) -> Any:
        """Numbers for each of `losses`, added up within the groups that share a dispersion."""
        pairs = list(zip(values, self.losses, strict=True))
        groups = range(len(self.units.targets))
        return namespace(self.units).asarray(
            [sum(value for value, loss in pairs if loss.group == group) for group in groups],
            self.units.weight.dtype,
        )

    def at(self, params: Any, box: Box, previous: LocalModel | None) -> LocalModel:
        xp = namespace(params)
        params = self._narrowed(params).astype(params.dtype)
        if self.observed:
            totals = self.sum(params, hessian=xp.eye(len(params), dtype=params.dtype))["hessian"]
            curvature, frame = totals["hessian"], None
            # A score's typical size is the root of its mean square, and that is the curvature.
            sizes = xp.sqrt(abs(xp.diagonal(curvature)) * self.observations / self.units.weight)
            totals |= {"gradient_size": sizes, "jitter": xp.zeros_like(totals["loss"])}
        else:
            totals, curvature, frame = self._scoring(params, previous)
        if "joint" in totals:
            joint = xp.concatenate([xp.zeros(self.size, params.dtype), xp.sqrt(abs(totals["joint"]))])
            curvature = xp.pad(curvature, (0, len(params) - self.size)) + xp.diag(joint)
        expansion = Expansion(
            loss=totals["loss"],
            gradient=totals["gradient"],
            curvature=curvature,
            gradient_size=totals["gradient_size"],
            loss_size=totals["loss_size"],
            jitter=xp.sqrt(totals["jitter"]) * (self.eps / float(np.finfo(self.dtype).eps)),
            frame=frame,
        )
        return quadratic(params, expansion, box, self.eps, observed=self.observed)

    def unit(self, point: LocalModel) -> Any:
        """The `decrement` of a step of one standard error, or less if the residuals are smaller than that."""
        if not all(map(has_deviance, self.losses)):
            return 1.0
        xp, count = namespace(point.loss), sum(self.counts) / self.units.weight
        return xp.minimum(xp.sqrt(2 * point.loss / xp.maximum(count, 1)), 1)

    def _scoring(self, params: Any, previous: LocalModel | None) -> tuple[dict[str, Any], Any, Frame | None]:
        xp = namespace(params)
        if not self.is_large and sum(term.entries for term in self.terms) <= _MAX_QR_ENTRIES:
            sums, rows = zip(*self.over_terms(params, rows=None), strict=True)
            stacked = xp.concatenate([own["rows"].reshape(-1, self.size) for own in rows])
            return added(list(sums))["rows"], triangular_factor(stacked.astype(params.dtype)), None
        identity = xp.eye(self.size, dtype=params.dtype)
        frame = Frame(identity, identity) if previous is None else previous.frame
        found = factor_by_gram(lambda basis: self.sum(params, gram=basis)["gram"], frame, self.dtype)
        return found.totals, found.factor, found.frame

    def _narrowed(self, array: Any) -> Any:
        array = namespace(array).asarray(array)
        return array.astype(self.dtype) if array.dtype.kind == "f" else array


def total_loss(terms: list[ChunkedTerm], start: Any, dtype: Any, eps: float, *, observed: bool) -> TotalLoss:
    """The problem in units in which the mean weight is 1, and no target of least squares is larger."""
    xp, losses = namespace(start), [loss for term in terms for loss in term.losses]
    totals, lives = zip(*(sums for term in terms for sums in term.weight_sums()), strict=True)
    shapes = [shape for term in terms for shape in term.shapes]
    counts = [total * math.prod(shape[1:][-1:]) for total, shape in zip(totals, shapes, strict=True)]
    weight = xp.where(sum(lives) > 0, sum(totals) / xp.maximum(sum(lives), 1), 1)

    largest = [xp.zeros(())] * len({loss.group for loss in losses} - {None})
    for term in terms:
        parts = term.examples.targets, term.examples.weights, term.examples.fields
        for loss, targets, weights, fields in zip(term.losses, *parts, strict=True):
            if loss.group is not None and is_least_squares(loss):
                live = True if weights is None else align(weights != 0, targets.ndim)
                size = _largest(xp.where(live, targets, 0))
                if is_relative(loss):
                    size = size / _largest(xp.asarray(fields.get("std", loss.likelihood.std)))
                largest[loss.group] = xp.maximum(largest[loss.group], size)
    exponents = xp.frexp(xp.asarray(largest, start.dtype))[1]
    ones = xp.ones(len(largest), start.dtype)
    units = Units(
        weight.astype(start.dtype), xp.ldexp(ones, xp.minimum(exponents, np.finfo(dtype).maxexp - 3)), ones
    )
    size = len(start) - len({loss.joint for loss in losses} - {None})
    return TotalLoss(terms, units, size, dtype, eps, observed, sum(totals), counts)


def _largest(array: Any) -> Any:
    """The size of the largest finite entry."""
    xp = namespace(array)
    return xp.where(xp.isfinite(array), abs(1.0 * array), 0).max(initial=0)

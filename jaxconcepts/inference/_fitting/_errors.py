"""From a start to the maximum, the dispersions and the covariance there."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from jaxconcepts.inference._fitting._control import loop, when
from jaxconcepts.inference._fitting._passes import is_least_squares, is_relative
from jaxconcepts.inference._fitting._problem import TotalLoss
from jaxconcepts.inference._fitting._quadratic import Box, LocalModel
from jaxconcepts.inference._fitting._trust_region import TrustRegion, is_usable, minimize
from jaxconcepts.inference._linear_algebra import eigh, namespace, unidentified
from jaxconcepts.inference._status import Status

_STRIDE = 17
"""A large fit starts from that of every 17th row. A prime, so that it falls in with no usual period."""


class FitOptions(NamedTuple):
    robust: bool
    max_steps: int
    tolerance: Any
    clusters: Any
    """For each cluster, whether it has any weight."""


class Solution(NamedTuple):
    """Its vectors hold the parameters, and then the joint dispersions."""

    problem: TotalLoss
    point: LocalModel
    steps: Any
    status: Any
    """A `Status`, then the term and the row, or the parameter, at fault."""
    root: Any
    """The covariance is `root·rootᵀ`. The errors are its rows' norms, whose squares may not fit the type."""
    unidentified: Any
    dispersions: Any
    """Those of the groups."""
    temperature: Any
    """What divides the loss to make it the negative log likelihood."""
    df: Any
    log_likelihood: Any


def solve(problem: TotalLoss, start: Any, box: Box, options: FitOptions, *, is_density: bool) -> Solution:
    xp = namespace(start)
    start, steps = _warm_start(problem, box.clip(start), box)
    if len(problem.units.targets) and not problem.has_one_scale:
        problem, start, steps = _balanced(problem, start, steps, box, options)
    search = minimize(problem, start, box, options.max_steps, options.tolerance)
    point, weight = search.point, problem.units.weight
    rank = point.known.sum().astype(start.dtype)

    dispersions, squares, freedom = _dispersions(problem, point)
    log_likelihood, bounded = _assess(problem, point, box, dispersions, squares, is_density)
    temperature = (dispersions[0] if problem.has_one_scale else 1) / weight
    df = freedom.min(initial=np.inf)

    root, curved = xp.where(point.known[None, :], point.axes(), 0), xp.ones((), bool)
    sandwich = options.robust or options.clusters is not None
    if sandwich or problem.observed or len(start) > problem.size:
        whitening, curved = _whitening(problem, point, root)
        root = root @ whitening
    if sandwich:
        root = root @ _spread(problem, point, root, options.clusters, rank)
        if options.clusters is not None:
            df = xp.where(df < np.inf, options.clusters.sum() - 1, df)
        root = xp.where(sum(problem.counts) > rank, root, np.nan)  # No residual is left to tell a variance.
    else:
        root = root * xp.sqrt(temperature)

    status = _status(problem, search, options.max_steps, bounded, curved)
    free = unidentified(point.values, point.vectors, point.cutoff) & ~point.held
    dispersions = dispersions * problem.units.targets**2
    return Solution(
        problem, point, steps + search.steps, status, root, free, dispersions, temperature, df, log_likelihood
    )


def _warm_start(problem: TotalLoss, start: Any, box: Box) -> tuple[Any, Any]:
    xp = namespace(start)
    if xp is not np or any(term.size < _STRIDE * term.chunk_size for term in problem.terms):
        return start, xp.zeros((), np.int32)
    terms, counts = [term.thinned(_STRIDE) for term in problem.terms], [n / _STRIDE for n in problem.counts]
    # A loose tolerance stops a rare group, which may be separable among these rows, from running far.
    search = minimize(dataclasses.replace(problem, terms=terms, counts=counts), start, box, 30, 1.0)
    return search.point.params if search.converged else start, np.zeros((), np.int32)


def _balanced(
    problem: TotalLoss, start: Any, steps: Any, box: Box, options: FitOptions
) -> tuple[TotalLoss, Any, Any]:
    """Dispersions that weigh losses against each other, by fitting and estimating them in turn."""
    xp = namespace(start)

    def refit(state: tuple[Any, ...]) -> tuple[Any, ...]:
        rounds, _, old, params, steps = state
        own = problem.with_dispersions(old)
        search = minimize(own, params, box, options.max_steps, options.tolerance)
        new = _dispersions(own, search.point)[0]
        new = xp.where(search.converged & (new >= 0), xp.maximum(new, problem.eps**2), old)
        return rounds + 1, abs(new / old - 1).max(), new, search.point.params, steps + search.steps

    state = xp.zeros((), np.int32), xp.ones((), start.dtype), problem.units.dispersions, start, steps
    *_, dispersions, start, steps = loop(
        lambda state: (state[0] < 200) & (state[1] > problem.eps**0.5), refit, state
    )
    return problem.with_dispersions(dispersions), start, steps


def _dispersions(problem: TotalLoss, point: LocalModel) -> tuple[Any, Any, Any]:
    """For each group its dispersion, its Pearson's statistic and its residual degrees of freedom.

    Several groups share the parameters' degrees of freedom by their leverages, as in restricted maximum
    likelihood. Groups with no parameter in common then get what separate fits would give.
    """
    xp, units = namespace(point.loss), problem.units
    if not len(units.targets):
        return units.dispersions, units.dispersions, units.dispersions

    def of_groups(name: str, argument: Any) -> Any:
        found = problem.over_terms(point.params, **{name: argument})
        return problem.by_group([value for sums, _ in found for value in sums[name]])

    if problem.has_one_scale:
        used = point.known.sum()
    elif problem.observed:
        used = point.known.sum() * problem.by_group(problem.counts) / sum(problem.counts)
    else:
        used = of_groups("leverages", xp.where(point.known[None, :], point.axes(), 0))
    plain = problem.has_one_scale and is_least_squares(problem.losses[0])
    squares = units.weight * (2 * point.loss[None] if plain else of_groups("pearson", None))
    freedom = (problem.by_group(problem.counts) - used).astype(squares.dtype)
    return xp.where(freedom > problem.eps**0.5, squares / freedom, np.nan), squares, freedom


def _assess(
    problem: TotalLoss, point: LocalModel, box: Box, dispersions: Any, squares: Any, is_density: bool
) -> tuple[Any, Any]:
    """The log likelihood, and whether a maximum is near rather than at infinity, as for separable data.

    The decrement vanishes in both cases. But towards infinity the curvature shrinks by a factor of e with
    each step, while near a maximum it barely changes over many such steps, in any direction.
    """
    xp, size = namespace(point.loss), len(point.params)
    reach = 30 * math.sqrt(size) * xp.maximum(point.decrement, math.sqrt(problem.eps))
    shares = np.sqrt(1 + np.arange(size) / size).astype(point.params.dtype)  # Unequal, so that none cancel.
    move = reach * (point.axes() @ xp.where(point.known | (not is_density), shares, 0))

    squared = [is_least_squares(loss) for loss in problem.losses]
    passes = {} if all(squared) and not any(map(is_relative, problem.losses)) else {"nll": dispersions}
    if not is_density and not all(
        getattr(loss.likelihood, "dispersion_estimator", "") == "least_squares" for loss in problem.losses
    ):
        passes["bend"] = move
    totals = problem.sum(point.params, **passes) if passes else {}
    if is_density:
        identity = xp.eye(size, dtype=move.dtype)
        ahead, behind = (problem.sum(box.clip(point.params + own), hessian=identity) for own in (move, -move))
        totals["bend"] = (ahead["hessian"]["gradient"] - behind["hessian"]["gradient"]) @ move

    counts = problem.by_group([count * flag for count, flag in zip(problem.counts, squared, strict=True)])
    log_variances = xp.log(squares / counts) + 2 * xp.log(problem.units.targets)
    at_best = xp.where(counts > 0, -counts / 2 * (math.log(2 * math.pi) + log_variances + 1), 0)
    bounded = totals.get("bend", 0) <= 2 * reach**2 * (200 + 6 * size)
    return at_best.sum() - totals.get("nll", 0), bounded


def _whitening(problem: TotalLoss, point: LocalModel, axes: Any) -> tuple[Any, Any]:
    """`W` with `W Wᵀ` the inverse Hessian in the basis `axes`, and whether that is positive definite."""
    xp = namespace(axes)
    if problem.observed:  # The search has compiled this pass already.
        hessian = problem.sum(point.params, hessian=axes)["hessian"]["hessian"]
    else:
        hessian = problem.sum(point.params, curvature=axes)["curvature"]
    values, vectors = eigh(hessian + xp.diag(xp.where(point.known, 0, xp.ones_like(point.values))))
    return vectors / xp.sqrt(values)[None, :], values[0] > problem.eps**0.5 * xp.minimum(values[-1], 1)


def _spread(problem: TotalLoss, point: LocalModel, axes: Any, clusters: Any, rank: Any) -> Any:
    """A root of the covariance of the total score, in the basis `axes`."""
    xp = namespace(axes)
    if clusters is None:
        products = problem.sum(point.params, scores=(axes, None))["scores"] / problem.units.weight
    else:
        sums = problem.sum(point.params, len(clusters), scores=(axes, clusters))["scores"]
        groups, count = clusters.sum(), problem.observations
        products = sums.T @ sums * (groups / (groups - 1) * (count - 1) / (count - rank))
    values, vectors = eigh(products.astype(axes.dtype))
    return vectors * xp.sqrt(xp.maximum(values, 0))[None, :]


def _status(problem: TotalLoss, search: TrustRegion, max_steps: int, bounded: Any, curved: Any) -> Any:
    xp = namespace(search.steps)

    def blame() -> Any:
        found = problem.over_terms(search.point.params, faults=None)
        scores: Any = sum(sums["faults"] for sums, _ in found)
        status = xp.asarray([Status.BAD_DERIVATIVE, 0, xp.where(scores.max() > 0, scores.argmax(), -1)])
        status = xp.where(xp.isfinite(search.point.loss), status, xp.asarray([Status.BAD_ROW, 0, -1]))
        for term, (_, rows) in reversed(list(enumerate(found))):
            if len(bad := rows["faults"]):
                status = xp.where(bad.any(), xp.asarray([Status.BAD_ROW, term, bad.argmax()]), status)
        return status.astype(np.int32)

    stopped = xp.where(search.steps >= max_steps, Status.MAX_STEPS, Status.STUCK)
    stopped = xp.where(search.pace.stalled, Status.STALLED, stopped)
    arrived = xp.where(bounded, xp.where(curved, Status.CONVERGED, Status.NOT_A_MAXIMUM), Status.UNBOUNDED)
    status = xp.asarray([xp.where(search.converged, arrived, stopped), 0, 0], np.int32)
    return when(~is_usable(search.point), blame, status)

"""A solution as the `Estimate` that users get."""

from typing import Any

import jax
import numpy as np

from jaxconcepts._core import Array, PyTree
from jaxconcepts.inference._estimate import Estimate
from jaxconcepts.inference._fitting._errors import Solution
from jaxconcepts.inference._fitting._passes import HeadLoss
from jaxconcepts.inference._fitting._quadratic import Box
from jaxconcepts.inference._linear_algebra import mark_unidentified, namespace, norm, triangular_factor
from jaxconcepts.inference._status import Status
from jaxconcepts.inference._vector import unravel
from jaxconcepts.likelihoods import is_likelihood


def estimate_of(
    solution: Solution, box: Box, fitted: PyTree, likelihood: PyTree, losses: dict[int, HeadLoss]
) -> Estimate:
    problem, point, size = solution.problem, solution.point, solution.problem.size
    xp, converged = namespace(point.params), solution.status[0] == Status.CONVERGED
    stopped = point.held if box.lower is None else point.held & (box.lower < box.upper)
    root = xp.where((stopped | ~converged)[:, None], np.nan, solution.root)
    errors = xp.where(solution.unidentified & converged, np.inf, norm(root))
    root = root[:size] if len(root) == size else _triangular_root(root[:size])
    free = solution.unidentified[:size] & converged
    null = xp.where(free[:, None] & ~point.known[None, :], (point.vectors / point.scale[:, None])[:size], 0)

    def dispersion(own: Any) -> tuple[Any, Any]:
        _, joint, group = losses[id(own)]
        if joint is not None:
            return point.params[joint], errors[joint]
        value = _given_dispersion(own) if group is None else solution.dispersions[group]
        return xp.asarray(value, root.dtype), np.nan

    def for_likelihoods(part: int) -> PyTree:
        return jax.tree.map(lambda own: dispersion(own)[part], likelihood, is_leaf=is_likelihood)

    known = point.known.sum()
    return Estimate(
        params=unravel(point.params[:size], fitted),
        standard_errors=unravel(errors[:size], fitted),
        covariance=mark_unidentified(root @ root.T, free),
        log_likelihood=solution.log_likelihood,
        converged=converged,
        steps=solution.steps,
        rank=known - (~point.held[size:] & ~solution.unidentified[size:]).sum(),
        dispersion=for_likelihoods(0),
        dispersion_error=for_likelihoods(1),
        degrees_of_freedom=solution.df,
        num_observations=problem.observations,
        num_estimated=known + stopped.sum(),
        at_bound=unravel(point.held[:size], fitted),
        status=solution.status,
        covariance_root=root,
        null_space=null if len(errors) == size else _triangular_root(null),
    )


def _given_dispersion(likelihood: Any) -> Any:
    """1 unless it is one of the library's, and has one number for it."""
    given = getattr(likelihood, "dispersion", None) if hasattr(likelihood, "per_example") else None
    return 1.0 if given is None or np.ndim(given) else given


def _triangular_root(root: Any) -> Any:
    """A square root of the same covariance. A row of NaN stays one."""
    xp = namespace(root)
    undefined = xp.isnan(root).any(1)[:, None]
    return xp.where(undefined, np.nan, triangular_factor(xp.where(undefined, 0, root).T).T)


def in_result_type(xp: Any, dtype: Any, leaf: Any) -> Array:
    leaf = xp.asarray(leaf)
    return leaf.astype({"f": dtype, "i": np.int32}.get(leaf.dtype.kind, leaf.dtype))

"""The maximum-likelihood estimate and its covariance."""

import math

import jax
import jax.numpy as jnp

from jaxconcepts import risk
from jaxconcepts._core import (
    Array,
    Batch,
    Model,
    PyTree,
    as_float_tree,
    check_count,
    check_flag,
    compiled,
    in_range,
    unpack,
    with_auto_axes,
)
from jaxconcepts.inference._estimate import Estimate
from jaxconcepts.inference._linear_algebra import mark_unidentified, norm, triangular_factor, unidentified
from jaxconcepts.inference._problem import Problem
from jaxconcepts.inference._trust_region import minimize
from jaxconcepts.likelihoods import Gaussian, Likelihood


@compiled("model", "likelihood", "max_steps", "tolerance")
def maximum_likelihood(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    batch: Batch,
    *,
    robust: bool = False,
    max_steps: int = 10_000,
    tolerance: float | None = None,
) -> Estimate:
    """Fit a model by maximum likelihood, with standard errors from the inverse Fisher information.

    The method is Fisher scoring within a trust region. It factors the column-scaled `F_out^½·J` by QR and
    never forms `JᵀJ`, which would square its condition number. It holds `J`, of outputs × parameters entries.

    With `gaussian()` the variance is estimated: `RSS/(n − rank)` for the errors and `RSS/n` for the log
    likelihood, where n is the total weight times the outputs of an observation.

    Args:
        model: `model(params, inputs) -> outputs`. It must support forward-mode differentiation.
        likelihood: The distribution of a target given its outputs.
        params: Where to start: a pytree of at most 4,096 numbers.
        batch: `(inputs, targets)` or `(inputs, targets, weights)`. Weights are frequencies.
        robust: Use the sandwich `F⁻¹(Σ w·s sᵀ)F⁻¹` (HC0) of the observations' scores `s`, which holds even
            if the likelihood has the variance wrong.
        max_steps: The most trial steps.
        tolerance: Stop when a full step would move the estimate by fewer standard errors than this. By
            default it is the root of the type's precision: 1.5e-8 in float64 and 3.5e-4 in float32.

    Returns:
        An `Estimate`. A parameter that the data cannot identify has an error of `inf`. If the fit did not
        converge, as on separable data, all errors are NaN.

    Examples:
        >>> def line(params, x):
        ...     return params["intercept"] + params["slope"] * x
        >>> start, batch = {"intercept": 0, "slope": 0}, ([0, 1, 2, 3], [1, 3, 4, 8])
        >>> fit = jc.inference.maximum_likelihood(line, jc.likelihoods.gaussian(), start, batch)
        >>> print(f"{fit.params['slope']:.3f} ± {fit.standard_errors['slope']:.3f}")
        2.200 ± 0.424
    """
    check_flag("robust", robust)
    check_count("max_steps", max_steps)
    threshold = None if tolerance is None else in_range("tolerance", tolerance)

    def fit(params: PyTree, batch: Batch) -> Estimate:
        # Checks the batch, and tells if float64 data call for float64 parameters.
        dtype = jax.eval_shape(lambda: risk.nll(model, likelihood, params, batch)).dtype
        dtype = jnp.result_type(dtype, *jax.tree.leaves(params))
        problem = Problem(model, likelihood, jax.tree.map(lambda leaf: leaf.astype(dtype), params), batch)
        return _estimate(problem, likelihood, robust, max_steps, threshold)

    parts = unpack(batch)
    with jax.default_matmul_precision("highest"):
        return with_auto_axes(fit, as_float_tree("params", params), parts)


def _estimate(
    problem: Problem, likelihood: Likelihood, robust: bool, max_steps: int, tolerance: float | Array | None
) -> Estimate:
    search = minimize(problem, max_steps, math.sqrt(problem.eps) if tolerance is None else tolerance)
    point = search.point
    converged = search.converged & problem.is_bounded(point)
    known = point.values > point.cutoff
    rank, count = jnp.sum(known), problem.count * problem.mean_weight
    unknown_std = type(likelihood) is Gaussian and likelihood.std is None

    # The covariance is root·rootᵀ. The errors are the norms of its rows, whose squares may not fit the type.
    root = point.vectors * jnp.where(known, 1 / point.values, 0)[None, :] / point.scale[:, None]
    if robust:
        root = root @ triangular_factor(problem.scores(point.params) @ root).T / jnp.sqrt(problem.mean_weight)
    elif unknown_std:
        root = root * jnp.sqrt(2 * point.loss / (count - rank))
    else:
        root = root / (problem.target_scale * jnp.sqrt(problem.mean_weight))
    if robust or unknown_std:
        root = jnp.where(count > rank, root, jnp.nan)  # No residual is left to estimate a variance from.

    if unknown_std:
        log_variance = jnp.log(2 * point.loss / problem.count) + 2 * jnp.log(problem.target_scale)
        log_likelihood = jnp.where(count == 0, 0, -count / 2 * (math.log(2 * math.pi) + log_variance + 1))
    else:
        losses = likelihood.nll(problem.model(problem.unravel(point.params), problem.inputs), problem.targets)
        log_likelihood = (
            -risk.empirical(losses, problem.weights) * problem.weights.sum() * problem.mean_weight
        )

    free = unidentified(point.values, point.vectors, point.cutoff)
    errors = jnp.where(converged, jnp.where(free, jnp.inf, norm(root)), jnp.nan)
    return Estimate(
        params=problem.unravel(point.params),
        standard_errors=problem.unravel(errors.astype(point.params.dtype)),
        covariance=jnp.where(converged, mark_unidentified(root @ root.T, free), jnp.nan),
        log_likelihood=log_likelihood,
        converged=converged,
        steps=search.steps,
        rank=rank,
    )

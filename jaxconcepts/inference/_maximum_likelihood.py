"""Maximum-likelihood fits of a model or of a plain density."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import (
    Array,
    ArrayLike,
    Batch,
    Model,
    PyTree,
    as_arrays,
    as_batch,
    as_float,
    check_aligned,
    check_count,
    check_flag,
    compiled,
    in_range,
    is_list_of_numbers,
    is_tracing,
    on_cpu,
    static_mask,
    with_auto_axes,
)
from jaxconcepts.inference._estimate import Estimate
from jaxconcepts.inference._fitting._setup import Request, estimate
from jaxconcepts.inference._labels import is_in_order
from jaxconcepts.inference._precision import Cast, in_data_precision, widened
from jaxconcepts.likelihoods import Likelihood


def maximum_likelihood(
    model: Model | Mapping[Any, Model],
    likelihood: Likelihood | PyTree,
    params: PyTree,
    batch: Batch | Mapping[Any, Batch],
    *,
    robust: bool = False,
    clusters: Any = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    mask: Any = None,
    profile: float | None = None,
    max_steps: int = 10_000,
    tolerance: float | None = None,
) -> Estimate:
    """Fit a model by maximum likelihood, with standard errors from the inverse Fisher information.

    The method is Fisher scoring within a trust region, over chunks of rows, and keeps two thirds of the
    digits that QR would. Data in 64 bits are fitted in 64 bits outside `jit` and `vmap`.

    An unknown dispersion is estimated as statsmodels does. For `gaussian()` it is `RSS/(n − rank)`, where n
    is the total weight times the outputs of an observation, and tests then use Student's t.

    Args:
        model: `model(params, inputs) -> outputs`, or a dictionary of terms. It must support forward mode.
        likelihood: The distribution of a target given its outputs, or a pytree of them like the outputs. One
            with only `nll` gets Newton's method, and errors from the observed information.
        params: Where to start: a pytree with at most 4,096 numbers to fit.
        batch: `(inputs, targets)` or `(inputs, targets, weights)`. Weights are frequencies. Measurement
            errors belong in `gaussian(std)`, and numbers of trials in `binomial(trials)`.
        robust: Use the sandwich `H⁻¹(Σ w·s sᵀ)H⁻¹` (HC0) of the observations' scores `s` and the Hessian,
            which holds even if the likelihood is wrong.
        clusters: A label of any kind for each example. The sandwich then takes each of the G clusters' total
            score, and the factor `G/(G − 1)·(n − 1)/(n − rank)`.
        bounds: `(lower, upper)`, each a scalar or a pytree like `params`, in which `None` or a missing key is
            no bound. Equal bounds fix a parameter. A start outside them moves to the nearest.
        mask: As in optax, the leaves to fit. The others keep their values, and are `None` in the result.
        profile: A level, such as 0.95, at which to find the result's `profile_intervals`. Each end takes
            about four more fits.
        max_steps: The most trial steps.
        tolerance: Stop when a full step would move the estimate by fewer standard errors than this. By
            default it is the root of the type's precision: 1.5e-8 in float64 and 3.5e-4 in float32.

    Returns:
        An `Estimate`. A parameter that the data cannot identify has an error of `inf`. If the fit did not
        converge, as on separable data, all errors are NaN and its `reason` says why.

    Examples:
        >>> def line(params, x):
        ...     return params["intercept"] + params["slope"] * x
        >>> start, batch = {"intercept": 0, "slope": 0}, ([0, 1, 2, 3], [1, 3, 4, 8])
        >>> fit = jc.inference.maximum_likelihood(line, jc.likelihoods.gaussian(), start, batch)
        >>> print(f"{fit.params['slope']:.3f} ± {fit.standard_errors['slope']:.3f}")
        2.200 ± 0.424
    """
    request = Request(robust, max_steps, tolerance, profile, is_density=False)
    return _fit(model, likelihood, params, batch, clusters, bounds, mask, request)


def fit_density(
    log_prob: Callable[[PyTree, PyTree], Array],
    params: PyTree,
    samples: PyTree,
    *,
    weights: ArrayLike | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    robust: bool = False,
    clusters: Any = None,
    mask: Any = None,
    profile: float | None = None,
    max_steps: int = 10_000,
    tolerance: float | None = None,
) -> Estimate:
    """Fit a density by maximum likelihood, with standard errors from the inverse observed information.

    The method is Newton's within a trust region, and leaves a saddle such as a mixture's equal components.
    The arguments not described here are those of `maximum_likelihood`.

    Args:
        log_prob: `log_prob(params, sample)`, a scalar for one sample. It must be normalised.
        params: Where to start. Every sample must be possible there.
        samples: An array or a pytree, with the samples along axis 0.
        weights: A frequency for each sample.

    Examples:
        >>> def exponential(rate, t):
        ...     return jnp.log(rate) - rate * t
        >>> fit = jc.inference.fit_density(exponential, 1.0, [0.5, 1.0, 2.5, 4.0])
        >>> print(f"{fit.params:.3f} ± {fit.standard_errors:.3f}")
        0.500 ± 0.250
    """
    if not callable(log_prob):
        raise ValueError(f"log_prob must be a function of params and a sample, got {type(log_prob).__name__}")
    request = Request(robust, max_steps, tolerance, profile, is_density=True)
    model = functools.partial(_log_probs, log_prob)
    return _fit(model, NegatedOutputs(), params, (samples, None, weights), clusters, bounds, mask, request)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NegatedOutputs:
    """The likelihood of a model whose outputs are log densities."""

    def nll(self, outputs: Array, targets: None) -> Array:
        return -outputs


def _log_probs(log_prob: Callable[[PyTree, PyTree], Array], params: PyTree, samples: PyTree) -> Array:
    values = as_float("log_prob", jax.vmap(log_prob, (None, 0))(params, samples))
    if values.ndim != 1:
        raise ValueError(f"log_prob must return a scalar for one sample, got shape {values.shape[1:]}")
    return values


def _fit(
    model: Any,
    likelihood: Any,
    params: PyTree,
    batch: Any,
    clusters: Any,
    bounds: Any,
    mask: Any,
    request: Request,
) -> Estimate:
    request = _checked(request, clusters)._replace(in_order=is_in_order(params))
    by_term = batch if isinstance(batch, Mapping) else {None: batch}
    for name, own in by_term.items():
        check_aligned(
            "batch, clusters and likelihood", [own, *(_of_term(name, x) for x in (clusters, likelihood))]
        )
    columns = {name: _columns(own) for name, own in by_term.items()}
    clusters, count = _cluster_numbers(clusters, batch)
    bounds = tuple(bounds) if isinstance(bounds, list) else bounds
    others = likelihood, params, clusters, bounds

    def run(cast: Cast) -> Estimate:
        start = as_arrays(
            jax.tree.map(
                lambda x: np.asarray(x) if type(x) is float else x, params, is_leaf=is_list_of_numbers
            )
        )
        arguments = model, likelihood, start, as_batch(batch), clusters, bounds, static_mask(mask, params)
        own = request._replace(wide=cast is widened, num_clusters=count)
        if on_cpu() and not is_tracing() and all(map(_is_local, jax.tree.leaves((batch, others)))):
            try:
                with np.errstate(all="ignore"):
                    return estimate(np, *arguments, own, columns)
            except jax.errors.TracerArrayConversionError:  # The model closes over a value of `vmap`.
                pass
        return _traced(*arguments, own, tuple(columns.items()))

    result = in_data_precision(run, batch, others)
    is_too_wide = result.covariance.dtype == np.float64 and not jax.enable_x64.value
    return result if is_too_wide or isinstance(result.covariance, jax.Array) else jax.device_put(result)


@compiled("model", "likelihood", "mask", "request", "columns")
def _traced(
    model: Any,
    likelihood: Any,
    params: PyTree,
    batch: Any,
    clusters: Any,
    bounds: Any,
    mask: Any,
    request: Request,
    columns: Any,
) -> Estimate:
    def fit(likelihood: Any, params: PyTree, batch: Any, clusters: Any, bounds: Any) -> Estimate:
        return estimate(jnp, model, likelihood, params, batch, clusters, bounds, mask, request, dict(columns))

    with jax.default_matmul_precision("highest"):
        return with_auto_axes(fit, likelihood, params, batch, clusters, bounds)


def _checked(request: Request, clusters: Any) -> Request:
    check_flag("robust", request.robust)
    check_count("max_steps", request.max_steps)
    if request.profile is not None and (request.robust or clusters is not None):
        raise ValueError(
            "profile must be None with `robust` or `clusters`: its intervals take the likelihood to be right"
        )

    def checked(name: str, value: Any, high: float) -> Any:
        return None if value is None else in_range(name, value, 0, high)

    tolerance, level = checked("tolerance", request.tolerance, np.inf), checked("profile", request.profile, 1)
    return request._replace(tolerance=tolerance, profile=level)


def _is_local(leaf: Any) -> bool:
    """Whether it is neither traced nor on a mesh."""
    if not isinstance(leaf, jax.Array):
        return True
    return hasattr(leaf, "sharding") and not hasattr(leaf.sharding, "mesh") and len(leaf.devices()) == 1


def _of_term(name: Any, value: Any) -> Any:
    return value[name] if name is not None and isinstance(value, Mapping) and name in value else value


def _columns(batch: Any) -> list[Any]:
    """For each array among the inputs, its column names if it is a data frame."""
    inputs = batch[0] if isinstance(batch, tuple | list) and batch else None
    leaves = jax.tree.leaves(inputs, is_leaf=is_list_of_numbers)
    return [list(map(str, leaf.columns)) if hasattr(leaf, "columns") else None for leaf in leaves]


def _cluster_numbers(clusters: Any, batch: Any) -> tuple[Any, int]:
    """The labels as numbers below a count. Terms that share a label share the cluster."""
    if clusters is None:
        return None, 0
    if isinstance(batch, Mapping) and not (isinstance(clusters, Mapping) and set(clusters) == set(batch)):
        raise ValueError(f"clusters must be a dictionary with the batch's keys {list(batch)}")
    parts = list(clusters.values()) if isinstance(batch, Mapping) else [clusters]
    xp: Any = np if all(map(_is_local, parts)) else jnp
    arrays = [xp.asarray(part) for part in parts]
    if any(array.ndim != 1 for array in arrays):
        raise ValueError(f"clusters must hold one label for each example, got {[a.shape for a in arrays]}")
    labels = xp.concatenate(arrays)
    if xp is jnp:
        distinct, numbers = jnp.unique(labels, return_inverse=True, size=len(labels))
    else:
        try:
            if any(map(np.ma.is_masked, parts)) or (labels != labels).any():
                raise TypeError("a label is missing")
            distinct, numbers = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(f"clusters must hold labels of one kind, with none missing: {error}") from error
    split = xp.split(numbers.astype(np.int32), np.cumsum([len(array) for array in arrays[:-1]], dtype=int))
    return dict(zip(clusters, split, strict=True)) if isinstance(batch, Mapping) else split[0], len(distinct)

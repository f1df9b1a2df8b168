"""From a model, its likelihoods and its data to a `TotalLoss` that is solved."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts import risk
from jaxconcepts._core import Array, PyTree, count_examples, is_key, jaxprs, only_flagged, static_mask
from jaxconcepts._network import Outputs, Parameters, with_parameters
from jaxconcepts.inference._columns import multiplied_columns
from jaxconcepts.inference._estimate import Estimate
from jaxconcepts.inference._fitting._errors import FitOptions, solve
from jaxconcepts.inference._fitting._passes import FitData, HeadLoss
from jaxconcepts.inference._fitting._problem import total_loss
from jaxconcepts.inference._fitting._profile import profile
from jaxconcepts.inference._fitting._quadratic import Box
from jaxconcepts.inference._fitting._report import estimate_of, in_result_type
from jaxconcepts.inference._fitting._term import ChunkedTerm
from jaxconcepts.inference._labels import Labels
from jaxconcepts.inference._linear_algebra import namespace
from jaxconcepts.inference._precision import check_widened, widened
from jaxconcepts.inference._student import half_width
from jaxconcepts.inference._vector import ravel, ravel_bounds, unravel
from jaxconcepts.likelihoods import has_exact_fisher, has_unknown_dispersion, is_likelihood

MAX_PARAMETERS = 4096


class Request(NamedTuple):
    """What the user asked for, and what was seen of the arguments before they became arrays."""

    robust: bool
    max_steps: int
    tolerance: Any
    profile: Any
    is_density: bool
    wide: bool = False
    num_clusters: int = 0
    in_order: bool = False


def estimate(
    xp: Any,
    model: Any,
    likelihood: Any,
    params: PyTree,
    batch: Any,
    clusters: Any,
    bounds: Any,
    mask: Any,
    request: Request,
    columns: dict[Any, list[Any]],
) -> Estimate:
    """The whole fit, in the namespace `xp`."""
    # Copies tell a likelihood that serves several terms from one that is given to each.
    likelihood = jax.tree.map(functools.partial(_own_copy, xp), likelihood, is_leaf=is_likelihood)
    given = risk.terms_of(model, likelihood, batch)
    if any(head.targets is None for term in given for head in term.heads) and not request.is_density:
        raise ValueError("batch must hold targets to have a likelihood, got None")
    cast = widened if request.wide else lambda tree: tree

    def traced(parameters: Parameters) -> tuple[Parameters, list[Any], list[jaxprs.Traced]]:
        vector = jax.ShapeDtypeStruct((_count(parameters),), parameters.leaves[0].dtype)
        models = [functools.partial(_outputs, term.model, parameters, cast) for term in given]
        traces = [
            jaxprs.trace_abstract(own, vector, jax.tree.map(jax.typeof, term.inputs))
            for own, term in zip(models, given, strict=True)
        ]
        return parameters, models, traces

    parameters, models, traces = with_parameters(traced, cast(params), mask, [term.inputs for term in given])
    for term, trace in zip(given, traces, strict=True):
        _check_outputs(trace, count_examples("inputs", term.inputs), request.wide)

    dtype, working = parameters.leaves[0].dtype, float if xp is np else parameters.leaves[0].dtype
    vector = ravel(jax.tree.map(xp.asarray, parameters.leaves))
    losses = _losses(likelihood, len(vector))
    terms = [
        ChunkedTerm(
            functools.partial(_in_type, own, dtype),
            trace,
            tuple(losses[id(head.likelihood)] for head in term.heads),
            _examples(xp, term, clusters),
            vector,
        )
        for term, own, trace in zip(given, models, traces, strict=True)
    ]

    joint = xp.ones(sum(loss.joint is not None for loss in losses.values()), working)
    start, fitted = xp.concatenate([vector.astype(working), joint]), parameters.select(params)
    box = _box(bounds, params, parameters, joint, dtype)
    eps = max(float(jnp.finfo(dtype).eps), *map(_rounding, traces))
    observed = not all(_has_fisher(loss.likelihood) for loss in losses.values())
    problem = total_loss(terms, start, dtype, eps, observed=observed)
    tolerance = math.sqrt(eps) if request.tolerance is None else request.tolerance
    options = FitOptions(
        request.robust, request.max_steps, tolerance, _clusters_with_weight(terms, request.num_clusters)
    )
    solution = solve(problem, start, box, options, is_density=request.is_density)

    result = estimate_of(solution, box, fitted, likelihood, losses)
    whole = parameters.whole(jax.tree.leaves(result.params))
    if mask is not None:
        whole = only_flagged(static_mask(mask, params), whole)
    if request.profile is not None:
        ends = profile(solution, box, options, half_width(request.profile, solution.df).astype(start.dtype))
        ends = xp.where(result.converged, ends, np.nan)
        result = result._replace(profile_intervals=tuple(unravel(end, fitted) for end in ends))

    found: dict[str, str] = {}
    for term, trace in zip(given, traces, strict=True):
        found |= multiplied_columns(trace, columns[term.name]) if any(columns.get(term.name, ())) else {}
    labels = Labels(found, [str(term.name) for term in given if term.name is not None], request.in_order)
    result = jax.tree.map(
        functools.partial(in_result_type, xp, dtype), result._replace(labels=labels.encoded())
    )
    return result._replace(params=whole)


def _own_copy(xp: Any, likelihood: Any) -> Any:
    if hasattr(likelihood, "per_example"):  # As arrays, its numbers do not each need their own program.
        return jax.tree.map(
            lambda leaf: leaf if is_likelihood(leaf) else xp.asarray(leaf), copy.copy(likelihood)
        )
    return copy.copy(likelihood) if has_unknown_dispersion(likelihood) else likelihood


def _count(parameters: Parameters) -> int:
    count = sum(leaf.size for leaf in parameters.leaves)
    if not count:
        raise ValueError("params must hold at least one number, got none")
    if count > MAX_PARAMETERS:
        raise ValueError(
            f"a fit takes at most {MAX_PARAMETERS:,} params, got {count:,}; pick some with `mask=`, or train "
            "with `train.fit` and take error bars from `posterior`"
        )
    return count


def _outputs(
    model: Any, parameters: Parameters, cast: Callable[..., Any], vector: Array, inputs: PyTree
) -> Outputs:
    return model(parameters.whole(unravel(vector, parameters.leaves)), cast(parameters.widened(inputs)))


def _in_type(model: Any, dtype: Any, vector: Array, inputs: PyTree) -> Outputs:
    return tuple(jnp.asarray(outputs, dtype) for outputs in model(vector, inputs))


def _check_outputs(trace: jaxprs.Traced, size: int, wide: bool) -> None:
    for aval in trace.types:
        if not jnp.issubdtype(aval.dtype, jnp.floating) or aval.dtype.itemsize < 4:
            raise ValueError(f"model must return at least float32 to be fitted, got {aval.dtype}")
        if aval.shape[:1] != (size,):
            raise ValueError(f"model must return the {size} examples along axis 0, got shape {aval.shape}")
    if wide:
        check_widened(trace)


def _rounding(trace: jaxprs.Traced) -> float:
    """That of float32 if the parameters pass through it, whatever their own type."""
    moving, equations = {trace.jaxpr.invars[0]}, []
    for eqn in trace.jaxpr.eqns:
        if any(not hasattr(variable, "val") and variable in moving for variable in eqn.invars):
            moving.update(eqn.outvars)
            equations.append(eqn)
    results: list[Any] = [variable for eqn, _ in jaxprs.leaf_equations(equations) for variable in eqn.outvars]
    narrow = any(jnp.issubdtype(v.aval.dtype, jnp.floating) and v.aval.dtype.itemsize < 8 for v in results)
    return float(np.finfo(np.float32).eps) if narrow else 0.0


def _losses(likelihood: PyTree, size: int) -> dict[int, HeadLoss]:
    """For the `id` of each likelihood, how its dispersion is found."""
    losses, joints, groups = {}, 0, 0
    for own in filter(is_likelihood, jax.tree.leaves(likelihood, is_leaf=is_likelihood)):
        if not has_unknown_dispersion(own):
            losses[id(own)] = HeadLoss(own, None, None)
        elif getattr(own, "dispersion_estimator", "joint") == "joint":
            losses[id(own)], joints = HeadLoss(own, size + joints, None), joints + 1
        else:
            losses[id(own)], groups = HeadLoss(own, None, groups), groups + 1
    return losses


def _has_fisher(likelihood: Any) -> bool:
    return hasattr(likelihood, "fisher_sqrt_matvec") or (
        has_exact_fisher(likelihood) and not getattr(likelihood, "holds_user_code", False)
    )


def _examples(xp: Any, term: risk.Term, clusters: Any) -> FitData:
    size = count_examples("inputs", term.inputs)

    def for_each_example(weights: Any) -> Any:
        return (
            weights if weights is None or np.ndim(weights) else xp.broadcast_to(xp.asarray(weights), (size,))
        )

    labels = clusters if clusters is None or term.name is None else clusters[term.name]
    if labels is not None and labels.shape != (size,):
        raise ValueError(f"clusters must hold a label for each of the {size} examples, got {labels.shape}")
    weights = tuple(for_each_example(head.weights) for head in term.heads)
    examples = FitData(term.inputs, tuple(head.targets for head in term.heads), weights, (), labels)
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else xp.asarray(leaf), examples)


def _clusters_with_weight(terms: list[ChunkedTerm], count: int) -> Any:
    """Which of the clusters have any weight, or `None` if there are no clusters."""
    if terms[0].examples.clusters is None:
        return None
    totals: Any = 0
    for _, _, weights, _, labels in (term.examples for term in terms):
        xp = namespace(labels)
        live = sum(
            xp.ones(len(labels)) if own is None else (own != 0).any(tuple(range(1, own.ndim))) * 1.0
            for own in weights
        )
        totals += np.bincount(labels, live, count) if xp is np else jnp.bincount(labels, live, length=count)
    return totals > 0


def _box(bounds: Any, params: PyTree, parameters: Parameters, joint: Any, dtype: Any) -> Box:
    if bounds is None and not len(joint):
        return Box(None, None)
    xp = namespace(joint)
    lower, upper = ravel_bounds((None, None) if bounds is None else bounds, params, parameters.select, dtype)
    return Box(
        xp.concatenate([xp.asarray(lower, joint.dtype), 0 * joint]),
        xp.concatenate([xp.asarray(upper, joint.dtype), np.inf * joint]),
    )

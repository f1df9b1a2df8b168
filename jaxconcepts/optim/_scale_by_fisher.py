"""The Fisher preconditioner alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    cast_like,
    check_like,
    compiled,
    in_range,
    precise,
    with_auto_axes,
)
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.matrices import solve_or_nan
from jaxconcepts.optim import _curvature
from jaxconcepts.optim._curvature import Curvature, Setup, blend
from jaxconcepts.optim._schedules import as_schedule


class ScaleByFisherState(NamedTuple):
    """The state of `scale_by_fisher`."""

    count: Array  # type: ignore[assignment]  # The name that optax looks for.
    curvature: Curvature


def scale_by_fisher(
    model: Model,
    likelihood: Likelihood,
    example_batch: Batch,
    *,
    structure: str = "auto",
    damping: optax.ScalarOrSchedule = 1e-3,
    kind: str | None = None,
    decay: float = 0.9,
    refresh_every: int = 10,
    key: Array | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Replace the updates `g` by `(F + damping·I)⁻¹ g`, for a running estimate of the Fisher matrix.

    Like optax's `scale_by_*` it keeps the sign, so chain it with a learning rate. Call
    `update(grads, state, params, batch=batch)`; `model_fn=` replaces the model for one step. A batch whose
    curvature is not finite is left out of the estimate.

    Args:
        model: `model(params, inputs) -> outputs`.
        likelihood: The distribution of a target given the outputs.
        example_batch: Only its shapes are read.
        structure: As for `natural_gradient`. `"operator"` keeps nothing and solves on each batch.
        damping: A number or a schedule.
        kind: As for `fisher.dense`. The default is `"exact"` for up to 16 outputs an example and examples
            that plainly do not interact, else `"sampled"`.
        decay: The share of the old estimate that each refresh keeps.
        refresh_every: The longest pause between two estimates. Early pauses are shorter.
        key: For `"sampled"`. It lives on in the state.
        axis_name: Under `shard_map`, the axis over which the batch is split.

    Examples:
        >>> batch = np.array([[2.0, 0.0], [0.0, 4.0]]), None
        >>> optimizer = jc.optim.scale_by_fisher(jnp.inner, jc.likelihoods.gaussian(), batch, damping=0)
        >>> params = jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params, batch=batch)
        >>> print(f"{updates[0]:.3f} {updates[1]:.3f}")
        0.500 0.125
    """
    setup = Setup(model, likelihood, structure, kind, axis_name).checked()
    if kind is not None:
        estimators.directions_of(kind)
    _curvature.check_refresh_every(refresh_every)
    schedule, kept = as_schedule("damping", damping), in_range("decay", decay, high=1)
    shapes = _curvature.shapes_of(example_batch)

    def init(params: PyTree) -> ScaleByFisherState:
        return _init(setup, params, shapes, key)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Any = None,
        model_fn: Model | None = None,
        **extras: Any,
    ) -> tuple[PyTree, ScaleByFisherState]:
        _curvature.require(params=params, batch=batch)
        own = setup if model_fn is None else setup._replace(model=model_fn)
        return _update(own, updates, state, params, batch, (schedule(state.count), kept, refresh_every))

    return optax.GradientTransformationExtraArgs(init, update)


@compiled("setup", "shapes")
def _init(setup: Setup, params: PyTree, shapes: Batch, key: Array | None) -> ScaleByFisherState:
    def estimate(structure: str, problem: Problem) -> tuple[PyTree, PyTree]:
        return _estimate(structure, _prepared(setup, structure, problem), None, 0.0)

    def zeros(params: PyTree, key: Array | None) -> ScaleByFisherState:
        return ScaleByFisherState(
            jnp.zeros((), jnp.int32), _curvature.start(setup, params, shapes, key, estimate)
        )

    return with_auto_axes(zeros, params, key)


@precise("setup")
def _update(
    setup: Setup,
    grads: PyTree,
    state: ScaleByFisherState,
    params: PyTree,
    batch: Batch,
    options: tuple[Any, ...],
) -> tuple[PyTree, ScaleByFisherState]:
    check_like("grads", grads, "params", params)

    def run(
        setup: Setup, grads: PyTree, state: ScaleByFisherState, params: PyTree, batch: Batch, options: Any
    ) -> Any:
        damping, decay, refresh_every = options
        structure, problem = setup.pose(params, batch, _curvature.step_key(state.curvature))
        problem = _prepared(setup, structure, problem)
        curvature = _curvature.refreshed(
            state.curvature,
            state.count,
            refresh_every,
            decay,
            lambda *old: _estimate(structure, problem, *old),
        )
        vector = tuple(leaf.astype(problem.leaves[0].dtype) for leaf in jax.tree.leaves(grads))
        if structure == "operator":
            solution = solve_or_nan(estimators.product(problem), vector, damping)[0]
        else:
            matrix = curvature.matrix[1] if structure == "ekfac" else curvature.inverse or curvature.matrix
            solution = matrix.solve(vector, damping=damping)
        updates = jax.tree.map(cast_like, jax.tree.unflatten(jax.tree.structure(grads), solution), grads)
        return updates, ScaleByFisherState(optax.safe_increment(state.count), curvature)

    return with_auto_axes(run, setup, grads, state, params, batch, options)


def _prepared(setup: Setup, structure: str, problem: Problem) -> Problem:
    if setup.kind is not None or structure == "operator":
        return problem
    exact = _curvature.has_few_outputs(problem) and (
        structure == "dense" or problem.terms[0].model.independent
    )
    return _curvature.with_kind(problem, "exact" if exact else "sampled")


def _estimate(structure: str, problem: Problem, old: PyTree, decay: Any) -> tuple[PyTree, PyTree]:
    """The running matrix with this batch in it and, for K-FAC, its eigendecomposition."""
    if structure == "operator":
        return (), ()
    if structure == "dense":
        return blend(old, _curvature.dense_of_batch(problem), decay), ()
    if not problem.directions.are_random and not problem.terms[0].model.independent:
        raise ValueError(
            f"kind must be 'sampled' for structure={structure!r} and a model whose examples may interact, "
            f"got {type(problem.directions).__name__.lower()!r}"
        )
    if structure == "diagonal":
        return blend(old, estimators.diagonal(problem), decay), ()
    if structure == "ekfac":
        return _curvature.running_ekfac(problem, old, decay), ()
    matrix = blend(old, estimators.kronecker(problem, _curvature.MAX_FACTOR), decay)
    return matrix, matrix.decomposed()

"""The Fisher preconditioner alone."""

from typing import Any, NamedTuple

import jax
import optax

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    as_arrays,
    in_range,
    precise,
    with_auto_axes,
)
from jaxconcepts.fisher.estimators import Problem, directions_of
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.optim._curvature import Curvature, Estimated, pause_after
from jaxconcepts.optim._estimates import ESTIMATES
from jaxconcepts.optim._leaves import Leaves, as_gradients, as_updates, trained_gradients
from jaxconcepts.optim._schedules import as_schedule
from jaxconcepts.optim._setup import Setup, batch_shapes, check_static_count, require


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
    mask: Any = None,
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
        structure: As for `natural_gradient`. `"operator"` and `"low_rank"` keep nothing, and solve on each
            batch.
        damping: A number or a schedule.
        kind: As for `fisher.dense`. The default is `"exact"` for up to 16 outputs an example and examples
            that plainly do not interact, else `"sampled"`. `"dense"` and `"low_rank"` are also exact for up
            to 4,096 outputs in the batch.
        decay: The share of the old estimate that each refresh keeps.
        refresh_every: The longest pause between two estimates. Early pauses are shorter.
        key: For a random `kind`. It lives on in the state.
        mask: As in optax, the leaves to precondition. The others get updates of zero.
        axis_name: Under `shard_map`, the axis over which the batch is split.

    Examples:
        >>> batch = np.array([[2.0, 0.0], [0.0, 4.0]]), None
        >>> optimizer = jc.optim.scale_by_fisher(jnp.inner, jc.likelihoods.gaussian(), batch, damping=0)
        >>> params = jnp.zeros(2)
        >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params, batch=batch)
        >>> print(f"{updates[0]:.3f} {updates[1]:.3f}")
        0.500 0.125
    """
    unbound = Setup(model, likelihood, structure, axis_name).checked()
    if kind is not None:
        directions_of(kind)
    check_static_count("refresh_every", refresh_every)
    schedule, kept = as_schedule("damping", damping), in_range("decay", decay, high=1)
    shapes = batch_shapes(example_batch)

    def init(params: PyTree) -> Any:
        if not jax.tree.leaves(params):  # `optax.tree_map_params` asks which parts are like the parameters.
            return ScaleByFisherState._make([0, 0])
        params = as_arrays(params)
        setup = unbound.bound(params, mask)
        parts = setup.shapes(lambda problem: _estimate(setup, _of_kind(setup, kind, problem)), params, shapes)
        curvature = Curvature.start(parts, setup.select(params), key)
        return ScaleByFisherState(curvature.estimates.copy(), curvature)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Any = None,
        model_fn: Model | None = None,
        **extras: Any,
    ) -> tuple[PyTree, ScaleByFisherState]:
        require(params=params, batch=batch)
        params, grads = as_arrays(params), as_gradients(updates)
        setup = unbound.bound(params, mask, model_fn)
        vector = trained_gradients(setup.trained, grads, params)
        options = schedule(state.count), kept, refresh_every
        solution, state = _update(setup, kind, vector, state, params, batch, options)
        return as_updates(setup.trained, solution, grads), state

    return optax.GradientTransformationExtraArgs(init, update)


@precise("setup")
def _update(
    setup: Setup,
    kind: str | None,
    vector: Leaves,
    state: ScaleByFisherState,
    params: PyTree,
    batch: Batch,
    options: tuple[Any, ...],
) -> tuple[Leaves, ScaleByFisherState]:
    def run(
        setup: Setup, vector: Leaves, state: ScaleByFisherState, params: PyTree, batch: Batch, options: Any
    ) -> tuple[Leaves, ScaleByFisherState]:
        damping, decay, refresh_every = options
        problem = _of_kind(setup, kind, setup.problem(params, batch, state.curvature.key()))
        curvature = state.curvature.refreshed(
            lambda *old: _estimate(setup, problem, *old),
            state.count,
            pause_after(state.count, refresh_every),
            decay,
        )
        vector = tuple(leaf.astype(problem.leaves[0].dtype) for leaf in vector)
        solution = ESTIMATES[setup.structure].solve(problem, curvature, vector, damping)
        return solution, ScaleByFisherState(optax.safe_increment(state.count), curvature)

    return with_auto_axes(run, setup, vector, state, params, batch, options, like=(vector, state))


def _of_kind(setup: Setup, kind: str | None, problem: Problem) -> Problem:
    estimate = ESTIMATES[setup.structure]
    directions = directions_of(kind or ("exact" if estimate.can_be_exact(problem) else "sampled"))
    if not (estimate.is_exact or directions.are_random or all(t.model.independent for t in problem.terms)):
        raise ValueError(
            f"kind must be 'sampled' for structure={setup.structure!r} and a model whose examples may "
            f"interact, got {kind!r}"
        )
    return problem.along(directions)


def _estimate(setup: Setup, problem: Problem, old: Curvature | None = None, decay: Any = 0.0) -> Estimated:
    estimate = ESTIMATES[setup.structure]
    matrix = estimate.updated(problem, old and old.matrix, decay)
    return matrix, estimate.decomposed(matrix), None

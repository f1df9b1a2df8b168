"""Natural gradient descent with nothing to tune."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxconcepts import _sharding
from jaxconcepts._checks import as_float_tree, check_like
from jaxconcepts._compile import as_arrays, compiled
from jaxconcepts._options import cast_like, in_range
from jaxconcepts._types import Array, AxisName, Batch, Model, PyTree
from jaxconcepts.fisher._matrix import divide, precise
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.optim import _curvature, _preconditioners, _quadratic_model
from jaxconcepts.optim._curvature import Curvature, Setup

_CURVATURE_DECAY = 0.6
_GRADIENT_DECAY = 0.75
_TRUST_RATE = 0.1
_TRUST_TARGET = 0.8
_LEAST_TRUST = 0.03


class History(NamedTuple):
    """What a step leaves for the next."""

    gradients: Array
    """A decaying sum. Both vectors are flat, which leaves the compiler one operation for all leaves."""
    update: Array
    value: Array
    """The objective after the update, on the batch that made it."""
    promised: Array
    """The decrease that the model expected of it."""
    unjudged_slope: Array
    """`gᵀδ`, if the objective's rounding hid how well the step did, else 0."""
    trust: Array
    """The share of the model's step to take. It falls below 1 only once batch noise dominates."""


class NaturalGradientState(NamedTuple):
    """The state of `natural_gradient`. The first five fields are scalars to watch."""

    count: Array
    damping: Array
    step_size: Array
    """The last update's multiple of the preconditioned gradient: near 1 for a Newton step, 0 if rejected."""
    momentum: Array
    """Its multiple of the update before."""
    rejected: Array
    """How many steps were not taken."""
    curvature: Curvature
    history: History


class _Proposal(NamedTuple):
    updates: PyTree
    state: NaturalGradientState
    """As it will be if the step is taken, but for the verdict on the damping."""
    slope: Array
    curvature: Array
    usable: Array
    """False if the batch itself is at fault."""


def natural_gradient(
    model: Model,
    likelihood: Likelihood,
    example_batch: Batch,
    *,
    structure: str = "auto",
    damping: float | None = None,
    refresh_every: int = 16,
    key: Array | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient descent, which needs no learning rate.

    The update is `δ = −α·P g + μ·δ_before`. `P` inverts a running estimate of the Fisher matrix, and `α` and
    `μ` minimise `gᵀδ + ½ δᵀ(F + λI)δ` with the batch's exact Fisher (Martens and Grosse, 2015). The damping
    `λ` follows the Levenberg-Marquardt rule. A step that is not finite, or gains less than a tenth of what
    the model promised, is not taken.

    Call `update(grads, state, params, batch=batch, value=value, value_fn=objective)`, where `value` and
    `grads` are those of `objective` at `params`. It may hold a penalty. As in optax's line searches, it also
    gets the extras that it names, such as `batch`. `model_fn=` replaces the model for one step, to close
    over a dropout key or running statistics. Other extras are ignored.

    Args:
        model: `model(params, inputs) -> outputs`.
        likelihood: The one whose loss the objective holds.
        example_batch: Only its shapes are read.
        structure: `"dense"`, `"operator"`, `"diagonal"`, `"kfac"` or `"ekfac"`. `"auto"` is dense up to 400
            parameters, and K-FAC above.
        damping: `λ` at the start. The default is three times the curvature along the first direction.
        refresh_every: The longest pause between two estimates of the curvature. Early pauses are shorter,
            and a dense matrix has none.
        key: For the random probes of the curvature. It lives on in the state.
        axis_name: Under `shard_map`, the axis over which the batch is split. The objective must be the mean
            over all devices, as `risk.nll(..., axis_name=...)` is.

    Examples:
        >>> def model(w, x):
        ...     return x @ w
        >>> batch = np.array([[1, 4], [2, 5], [5, 1], [4, 2]]), np.array([19, 26, 19, 20])
        >>> def objective(w, batch):
        ...     return jc.risk.nll(model, jc.likelihoods.gaussian(), w, batch)
        >>> optimizer = jc.optim.natural_gradient(model, jc.likelihoods.gaussian(), batch)
        >>> print(np.round(jc.train.fit(objective, np.zeros(2), optimizer, batch, steps=20).params, 3))
        [3. 4.]
    """
    setup = Setup(model, likelihood, structure, None, axis_name).checked()
    _curvature.check_refresh_every(refresh_every)
    first_damping = None if damping is None else in_range("damping", damping)
    shapes = _curvature.shapes_of(example_batch)

    def init(params: PyTree) -> NaturalGradientState:
        return _init(setup, params, shapes, key, first_damping)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Batch | None = None,
        value: Array | None = None,
        value_fn: Callable[..., Array] | None = None,
        model_fn: Model | None = None,
        **extras: Any,
    ) -> tuple[PyTree, NaturalGradientState]:
        _curvature.require(params=params, batch=batch, value_fn=value_fn)
        assert value_fn is not None
        named = list(inspect.signature(value_fn).parameters)[1:]
        extras = {name: extra for name, extra in (extras | {"batch": batch}).items() if name in named}
        params = as_arrays(params)
        value = value_fn(params, **extras) if value is None else value
        own = setup if model_fn is None else setup._replace(model=model_fn)
        proposal = _propose(own, updates, state, params, batch, value, refresh_every, damping is None)
        reached = value_fn(optax.apply_updates(params, proposal.updates), **extras)
        return _conclude(proposal, state, value, reached)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled("setup", "shapes")
def _init(
    setup: Setup, params: PyTree, shapes: Batch, key: Array | None, damping: Array | None
) -> NaturalGradientState:
    def estimate(structure: str, problem: Any) -> tuple[PyTree, PyTree]:
        return _preconditioners.estimate(
            structure, _preconditioners.prepared(structure, problem), None, 0.0, 1.0
        )

    curvature = _curvature.start(setup, params, shapes, key, estimate)
    zeros = jnp.zeros_like(ravel_pytree(as_float_tree("params", params))[0])
    zero, count = jnp.zeros((), zeros.dtype), jnp.zeros((), jnp.int32)
    damping = zero if damping is None else jnp.astype(damping, zero.dtype)
    return NaturalGradientState(
        count, damping, zero, zero, count, curvature, History(zeros, zeros, zero, zero, zero, zero + 1)
    )


@precise("setup")
def _propose(
    setup: Setup,
    grads: PyTree,
    state: NaturalGradientState,
    params: PyTree,
    batch: Batch,
    value: Array,
    refresh_every: Array,
    choose_damping: bool,
) -> _Proposal:
    check_like("grads", grads, "params", params)
    if jnp.ndim(value):
        raise ValueError(f"value must be a scalar, got shape {jnp.shape(value)}")
    arguments = setup, grads, state, params, batch, value, refresh_every, choose_damping
    return _sharding.with_auto_axes(_step, *arguments)


def _step(
    setup: Setup,
    grads: PyTree,
    state: NaturalGradientState,
    params: PyTree,
    batch: Batch,
    value: Array,
    refresh_every: Array,
    choose_damping: bool,
) -> _Proposal:
    structure, problem = setup.pose(params, batch, _curvature.step_key(state.curvature))
    problem = _preconditioners.prepared(structure, problem)
    history, damping = state.history, state.damping
    gradient, unravel = ravel_pytree(tuple(leaf.astype(damping.dtype) for leaf in jax.tree.leaves(grads)))
    usable = _curvature.all_finite((gradient, value))

    # On unchanged data the objective is what the last step left, and there is no noise to average away.
    drift = jnp.abs(value - history.value)
    noisy = (state.count > 0) & (drift > _rounding(value, params) + 0.01 * history.promised)
    summed = gradient + jnp.where(noisy, _GRADIENT_DECAY, 0) * history.gradients

    every_step = structure in ("dense", "operator")
    curvature = _curvature.refreshed(
        state.curvature,
        state.count,
        1 if every_step else refresh_every,
        jnp.where(noisy | (problem.options.kind != "exact"), _CURVATURE_DECAY, 0),
        lambda old, decay: _preconditioners.estimate(structure, problem, old, decay, damping),
        usable,
    )
    direction, _ = ravel_pytree(
        _preconditioners.apply(structure, problem, curvature, unravel(summed), damping)
    )
    plane = _quadratic_model.plane(problem, gradient, (direction, history.update))

    # Gradients keep the digits that values lose: their mean along the last step gives its real decrease.
    gain = 1 + divide(plane.slopes[1] * plane.lengths[1], history.unjudged_slope)
    judged = _quadratic_model.adapted(damping, gain, divide(plane.fisher[1, 1], plane.gram[1, 1]))
    damping = jnp.where(history.unjudged_slope < 0, judged, damping)
    damping = jnp.where(choose_damping & (damping == 0), plane.first_damping(), damping)

    # The multiple of the last step that this fresh batch would have chosen. At the noise floor it is ½.
    hindsight = 1 - divide(
        divide(plane.slopes[1], plane.fisher[1, 1] + damping * plane.gram[1, 1]), plane.lengths[1]
    )
    trust = history.trust * jnp.exp(_TRUST_RATE * (jnp.clip(hindsight, -0.5, 2) - _TRUST_TARGET))
    trust = jnp.where(noisy, jnp.clip(trust, _LEAST_TRUST, 1), 1)

    coefficients = trust * plane.minimiser(damping)
    slope = plane.slopes @ coefficients
    along, momentum = coefficients / jnp.where(plane.lengths == 0, 1, plane.lengths)
    update = along * direction + momentum * history.update
    history = History(summed, update, history.value, -slope * (1 - trust / 2), jnp.zeros_like(slope), trust)
    return _Proposal(
        jax.tree.map(cast_like, jax.tree.unflatten(jax.tree.structure(grads), unravel(update)), grads),
        NaturalGradientState(state.count, damping, -along, momentum, state.rejected, curvature, history),
        slope,
        plane.curvature_along(coefficients),
        usable,
    )


@compiled()
def _conclude(
    proposal: _Proposal, before: NaturalGradientState, value: Array, reached: Array
) -> tuple[PyTree, NaturalGradientState]:
    state, history, usable = proposal.state, proposal.state.history, proposal.usable
    decrease, rounding = (value - reached).astype(state.damping.dtype), _rounding(value, proposal.updates)
    gain = decrease / history.promised
    hidden = (history.promised <= 4 * rounding) & (decrease >= -rounding)
    taken = (
        usable
        & jnp.isfinite(decrease)
        & jnp.isfinite(proposal.slope)
        & (hidden | (gain >= _quadratic_model.LEAST_GAIN))
    )
    harmful = usable & ~taken

    damping = jnp.where(
        hidden,
        state.damping,
        _quadratic_model.adapted(state.damping, gain, jnp.nan_to_num(proposal.curvature)),
    )
    history = history._replace(
        value=jnp.astype(reached, decrease.dtype), unjudged_slope=jnp.where(hidden, proposal.slope, 0)
    )
    # After a harmful step the same direction would fail again. After a bad batch nothing need change.
    fresh_start = optax.tree.zeros_like(history)._replace(
        value=jnp.astype(value, decrease.dtype), trust=before.history.trust
    )
    history = optax.tree.where(taken, history, optax.tree.where(harmful, fresh_start, before.history))
    updates, step_size, momentum = jax.tree.map(
        lambda leaf: jnp.where(taken, leaf, 0), (proposal.updates, state.step_size, state.momentum)
    )
    return updates, NaturalGradientState(
        optax.safe_increment(state.count),
        jnp.where(usable & jnp.isfinite(damping), damping, before.damping),
        step_size,
        momentum,
        state.rejected + ~taken,
        state.curvature._replace(next_refresh=jnp.where(harmful, 0, state.curvature.next_refresh)),
        history,
    )


def _rounding(value: Array, params: PyTree) -> Array:
    """How much the objective can change by rounding alone."""
    types = [
        leaf.dtype for leaf in jax.tree.leaves((value, params)) if jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    return 4 * max(float(jnp.finfo(dtype).eps) for dtype in types) * jnp.abs(value)

"""Natural gradient descent with nothing to tune."""

import inspect
from collections.abc import Callable
from typing import Any

import optax

from jaxconcepts._core import Array, AxisName, Batch, Model, PyTree, as_arrays, in_range
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.optim import _curvature
from jaxconcepts.optim._curvature import Setup
from jaxconcepts.optim._natural_state import NaturalGradientState, initial_state
from jaxconcepts.optim._proposal import propose
from jaxconcepts.optim._verdict import conclude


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
    the model promised, is cut to a quarter until it gains enough. If no length does, it is not taken.
    When the batches differ, a dense `F` also holds the running estimate, and once their noise dominates,
    only a share of each step is taken.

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
        >>> w = jc.train.fit(objective, np.zeros(2), optimizer, batch, steps=20).params
        >>> print(f"{w[0]:.3f} {w[1]:.3f}")
        3.000 4.000
    """
    setup = Setup(model, likelihood, structure, None, axis_name).checked()
    _curvature.check_refresh_every(refresh_every)
    first_damping = None if damping is None else in_range("damping", damping)
    shapes = _curvature.shapes_of(example_batch)

    def init(params: PyTree) -> NaturalGradientState:
        return initial_state(setup, params, shapes, key, first_damping)

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        batch: Any = None,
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
        proposal = propose(own, updates, state, params, batch, value, refresh_every, damping is None)
        return conclude(
            proposal, state, value, lambda step: value_fn(optax.apply_updates(params, step), **extras)
        )

    return optax.GradientTransformationExtraArgs(init, update)

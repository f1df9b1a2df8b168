"""Natural gradient descent with nothing to tune."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import optax

from jaxconcepts._core import Array, AxisName, Batch, Model, PyTree, as_arrays, in_range
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.optim._curvature import Curvature, Estimated
from jaxconcepts.optim._leaves import Leaves, as_gradients, as_updates, trained_gradients
from jaxconcepts.optim._natural._line_search import conclude
from jaxconcepts.optim._natural._own_gradient import evaluated, unrounded
from jaxconcepts.optim._natural._preconditioner import Damping
from jaxconcepts.optim._natural._proposal import estimate, propose, with_directions
from jaxconcepts.optim._natural._regime import Options
from jaxconcepts.optim._natural._state import NaturalGradientState, initial_state
from jaxconcepts.optim._natural._structures import PRECONDITIONERS
from jaxconcepts.optim._setup import Setup, batch_shapes, check_static_count, require


def natural_gradient(
    model: Model,
    likelihood: Likelihood,
    example_batch: Batch,
    *,
    steps: int | None = None,
    structure: str = "auto",
    damping: float | None = None,
    refresh_every: int = 64,
    key: Array | None = None,
    mask: Any = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient descent, which needs no learning rate.

    The direction is `P g`, where `P` inverts a running estimate of the Fisher matrix. On a stream of batches
    `g` has momentum, and each layer's step is given a length in nats. On a repeated batch, and always with an
    exact structure, the update `−α·P g + μ·δ_before` minimises `gᵀδ + ½ δᵀ(F + λI)δ` with the batch's exact
    Fisher (Martens and Grosse, 2015). The damping `λ` then follows the Levenberg-Marquardt rule, and a step
    that fails is shortened.

    Call `update(grads, state, params, batch=batch, value=value, value_fn=objective)`, where `value` and
    `grads` are those of `objective` at `params`. It may be any multiple of the likelihood's risk, and may
    hold a penalty. As in optax's line searches, it also gets the extras that it names, such as `batch`.
    `model_fn=` replaces the model for one step, to close over a dropout key or running statistics. Other
    extras are ignored.

    Args:
        model: `model(params, inputs) -> outputs`.
        likelihood: The one whose loss the objective holds.
        example_batch: Only its shapes are read.
        steps: How many updates the run will have. On a stream, its steps then shrink to nothing by the end,
            which gives a lower loss there, and a long run takes them more gently. Without it they
            shrink as `1/√t`.
        structure: `"kfac"`, `"ekfac"` or `"diagonal"`, or one of the exact `"dense"`, `"low_rank"` and
            `"operator"`. `"auto"` is dense up to 400 parameters, and K-FAC above.
        damping: `λ` at the start. The default is three times the curvature along the first direction.
        refresh_every: The longest pause between two estimates of the curvature. Early pauses are shorter,
            and an exact structure has none.
        key: For the random probes of the curvature. It lives on in the state.
        mask: As in optax, the leaves to train. The others cost nothing, and get updates of zero.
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
    unbound = Setup(model, likelihood, structure, axis_name).checked()
    check_static_count("refresh_every", refresh_every)
    check_static_count("steps", 1 if steps is None else steps)
    first_damping = None if damping is None else in_range("damping", damping)
    shapes, options = batch_shapes(example_batch), Options(steps, refresh_every)

    def init(params: PyTree) -> NaturalGradientState:
        if not jax.tree.leaves(params):  # `optax.tree_map_params` asks which parts are like the parameters.
            blank = NaturalGradientState._make([0] * len(NaturalGradientState._fields))
            return blank._replace(gradients=params, update=params)
        params = as_arrays(params)
        setup = unbound.bound(params, mask)
        preconditioner = PRECONDITIONERS[setup.structure]

        def first_estimate(problem: Problem) -> Estimated:
            return estimate(preconditioner, with_directions(preconditioner, problem), Damping())

        curvature = Curvature.start(setup.shapes(first_estimate, params, shapes), setup.select(params), key)
        return initial_state(setup, params, curvature, first_damping)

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
        require(params=params, batch=batch, value_fn=value_fn)
        assert value_fn is not None
        named = list(inspect.signature(value_fn).parameters)[1:]
        extras = {name: extra for name, extra in (extras | {"batch": batch}).items() if name in named}
        params, grads = as_arrays(params), as_gradients(updates)
        setup = unbound.bound(params, mask, model_fn)
        objective, is_exact = functools.partial(value_fn, **extras), PRECONDITIONERS[setup.structure].is_exact

        def objective_after(step: Leaves) -> Array:
            with unrounded() if is_exact else nullcontext():
                return objective(optax.apply_updates(params, as_updates(setup.trained, step, grads)))

        gradients: tuple[Leaves, ...] = (trained_gradients(setup.trained, grads, params),)
        if is_exact:
            value, gradients = evaluated(setup, objective, params, *gradients)
        value = objective(params) if value is None else value
        proposal = propose(setup, gradients, state, params, batch, value, options)
        step, state = conclude(proposal, state, value, setup.select(params), objective_after)
        return as_updates(setup.trained, step, grads), state

    return optax.GradientTransformationExtraArgs(init, update)

"""What a fit needs from one chunk of examples: sums of losses and of their derivatives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    PyTree,
    added,
    align,
    expand_weights,
    live_examples,
    observation_shape,
    weighted,
)
from jaxconcepts._core.numerics import finite_part, nonzero
from jaxconcepts._network import Outputs, TracedModel
from jaxconcepts.inference._linear_algebra import ROUNDINGS
from jaxconcepts.inference._singularities import guarded
from jaxconcepts.likelihoods import fisher_sqrt_matvec_of, losses_of, with_fields

_TANGENTS_AT_ONCE = 64


class HeadLoss(NamedTuple):
    """The likelihood of one output, without the arrays that it holds for each example."""

    likelihood: Any
    joint: int | None
    """The place among the parameters of a dispersion that is fitted with them."""
    group: int | None
    """The number of a dispersion that only divides the loss."""


class Differentiation(NamedTuple):
    """How a model is differentiated."""

    size: int
    """Of the vector that it takes. Joint dispersions come after those numbers."""
    by_example: bool
    """Whether its Jacobian takes a backward pass for each example, not a forward one for each parameter."""
    forward_only: bool


class FitData(NamedTuple):
    """A batch or a chunk of one. The tuples have an entry for each output."""

    inputs: PyTree
    targets: tuple[PyTree, ...]
    weights: tuple[Any, ...]
    fields: tuple[dict[str, Any], ...]
    clusters: Any


class Units(NamedTuple):
    """They make the course of a fit independent of the sizes of the weights and the targets."""

    weight: Any
    targets: Any
    """For each group a power of two, which divides the outputs and targets of a least-squares loss."""
    dispersions: Any


class ChunkPasses:
    """Each public method gives sums over the chunk, or `(sums, rows)` if it is in `WITH_ROWS`."""

    WITH_ROWS = "rows", "faults"

    def __init__(
        self,
        model: Callable[[Array, PyTree], Outputs],
        losses: tuple[HeadLoss, ...],
        method: Differentiation,
        examples: FitData,
        fresh: Array,
        params: Array,
        units: Units,
    ) -> None:
        self._model, self._losses, self._method = model, losses, method
        self._examples, self._fresh, self._params, self._units = examples, fresh, params, units
        self._outputs_at = self._model_on(examples.inputs)
        self._outputs = self._outputs_at(params)

        def weights_of(given: Any, outputs: Array) -> Array:
            weights = expand_weights(given, observation_shape(outputs.shape)).astype(params.dtype)
            return jnp.where(align(fresh, weights.ndim), weights, 0)

        self._frequencies = list(map(weights_of, examples.weights, self._outputs))
        self._weights = [
            weights / (units.weight * (1 if loss.group is None else units.dispersions[loss.group]))
            for weights, loss in zip(self._frequencies, losses, strict=True)
        ]

    def rows(self, _: None) -> tuple[dict[str, Array], Array]:
        """The loss and its gradient, and for each example the rows of `A = √w·F_out^½·J`."""
        totals, rows = self._scoring
        return totals, jnp.concatenate(rows, axis=1)

    def gram(self, basis: Array | None) -> dict[str, Array]:
        """The same with `(A·basis)ᵀ(A·basis)`, and sizes of the columns of `A` that cannot overflow."""
        totals, parts = self._scoring
        parts = [part.reshape(-1, self._method.size) for part in parts]
        sizes = added(jnp.abs(part).sum(0) for part in parts)
        parts = parts if basis is None else [part @ basis for part in parts]
        return totals | {"gram": added(part.T @ part for part in parts), "sizes": sizes}

    def leverages(self, axes: Array) -> list[Array]:
        """How many of the parameters each output has had to itself."""
        return [jnp.sum((rows @ axes[: self._method.size]) ** 2) for rows in self._scoring[1]]

    def hessian(self, basis: Array) -> dict[str, Array]:
        """The loss, its gradient and `basisᵀ·H·basis`."""
        derivatives, eps = self._first_order(), jnp.finfo(basis.dtype).eps

        def exactly(direction: Array) -> Array:
            return jax.jvp(lambda params: derivatives(params)[0], (self._params,), (direction,))[1]

        def by_differences(direction: Array) -> Array:
            share = jnp.max(jnp.abs(direction) / jnp.maximum(jnp.abs(self._params), 1e-3))
            step = eps ** (1 / 3) / nonzero(share)
            ahead, behind = (derivatives(self._params + sign * step * direction)[0] for sign in (1, -1))
            return (ahead - behind) / (2 * step)

        try:
            products = _map(exactly, basis.T)
        except NotImplementedError:  # JAX has only first derivatives of the incomplete gamma function.
            products = _map(by_differences, basis.T)
        gradient, losses = derivatives(self._params)
        totals = {"gradient": gradient, "hessian": products @ basis}
        totals |= {"loss": _sum(losses), "loss_size": _sum(map(jnp.abs, losses))}
        return jax.tree.map(lambda total: jnp.where(jnp.any(self._live), total, 0), totals)

    def curvature(self, basis: Array) -> Array:
        """That matrix alone, which spares compiling a loss's exact value."""
        return self.hessian(basis)["hessian"]

    def scores(self, axes_and_labels: tuple[Array, Array | None]) -> Array:
        """In the basis `axes`, `Σ w·s sᵀ` over the observations, or `Σ w·s` for each of the clusters."""
        axes, labels = axes_and_labels

        def losses_at(params: Array) -> list[Array]:
            return self._weighted_losses(self._outputs_at(params), params)

        scores = _map(lambda axis: jax.jvp(losses_at, (self._params,), (axis,))[1], axes.T)
        weights = self._frequencies[0]
        if len(scores) > 1 or labels is not None:  # The outputs of one example vary together.
            scores = [sum(own.reshape(len(axes), len(weights), -1).sum(-1) for own in scores)]
            weights = jnp.concatenate([own.reshape(len(own), -1) for own in self._frequencies], 1).max(1)
        if labels is not None:
            return jax.ops.segment_sum(scores[0].T, self._examples.clusters, len(labels))
        rows = scores[0].reshape(len(axes), -1) / jnp.sqrt(nonzero(weights / self._units.weight)).reshape(
            1, -1
        )
        return rows @ rows.T

    def pearson(self, _: None) -> list[Array]:
        """For each output with a group, the squared residuals over their variances at a dispersion of 1."""

        def statistic(head: int, outputs: Array) -> Array:
            likelihood, targets = self._likelihood(head, self._params), self._targets(head)
            slopes = jax.grad(lambda outputs: likelihood.deviance(outputs, targets).sum() / 2)(outputs)
            residuals = slopes / likelihood.fisher_sqrt_matvec(outputs, jnp.ones_like(outputs))
            return weighted(self._frequencies[head] / self._units.weight, residuals**2).sum()

        return [
            jnp.zeros_like(self._units.weight) if loss.group is None else statistic(head, self._outputs[head])
            for head, loss in enumerate(self._losses)
        ]

    def nll(self, dispersions: Array) -> Array:
        """With all constants, but of least squares with an unknown variance only its relative stds' logs."""
        total = jnp.zeros_like(self._units.weight)
        for head, loss in enumerate(self._losses):
            likelihood, outputs = self._likelihood(head, self._params), self._outputs[head]
            if not is_least_squares(loss):
                if loss.group is not None:
                    likelihood = likelihood.with_dispersion(dispersions[loss.group])
                total += weighted(self._frequencies[head], likelihood.nll(outputs, self._targets(head))).sum()
            elif is_relative(loss):
                precisions = likelihood.fisher_sqrt_matvec(outputs, jnp.ones_like(outputs))
                total -= weighted(self._frequencies[head], jnp.log(precisions)).sum()
        return total

    def bend(self, move: Array) -> Array:
        """How far the slope along `move` grows from one side to the other, with the outputs linearised."""
        changes = jax.jvp(self._outputs_at, (self._params,), (move,))[1]

        def slopes(sign: Array) -> list[Array]:
            """For each output apart: softmax's cancel along a shift of all logits, but not their rounding."""
            outputs = jax.tree.map(lambda z, change: z + sign * change, self._outputs, changes)
            gradients = jax.grad(lambda outputs: _sum(self._weighted_losses(outputs, self._params)))(outputs)
            return [
                jnp.where(align(weights != 0, change.ndim), gradient * change, 0)
                for weights, gradient, change in zip(self._weights, gradients, changes, strict=True)
            ]

        both = jax.vmap(slopes)(jnp.array([1, -1], move.dtype))
        rounding = ROUNDINGS * jnp.finfo(move.dtype).eps * _sum(map(jnp.abs, both))
        return _sum(own[0] - own[1] for own in both) - rounding

    def faults(self, _: None) -> tuple[Array, Array]:
        """How much to blame each parameter for a gradient that is not finite, and each example for a loss."""

        def total(params: Array) -> Array:
            return _sum(self._weighted_losses(self._outputs_at(params), params))

        # In forward mode one infinity spreads NaN to all the other parameters, and in reverse it does not.
        forward, backward = jax.jacfwd(total)(self._params), self._first_order()(self._params)[0]
        blame = jnp.stack([jnp.isinf(forward), ~jnp.isfinite(forward), ~jnp.isfinite(backward)]).sum(0)
        losses = [
            weighted(weights, self._loss(head, self._outputs[head], self._params))
            for head, weights in enumerate(self._frequencies)
        ]
        return blame, functools.reduce(jnp.logical_or, (live_examples(~jnp.isfinite(own)) for own in losses))

    @functools.cached_property
    def _live(self) -> Array:
        return functools.reduce(jnp.logical_or, map(live_examples, self._frequencies))

    @functools.cached_property
    def _scoring(self) -> tuple[dict[str, Array], list[Array]]:
        size, params = self._method.size, self._params

        def total(outputs: Outputs, params: Array) -> tuple[Array, list[Array]]:
            losses = self._weighted_losses(outputs, params)
            return _sum(losses), losses

        (loss, losses), (all_slopes, gradient) = jax.value_and_grad(total, (0, 1), True)(
            self._outputs, params
        )
        loss_size, jitter, rows = _sum(map(jnp.abs, losses)), jnp.zeros_like(loss), []
        both = jnp.zeros((2, size), params.dtype)
        for head, (outputs, jacobian) in enumerate(zip(self._outputs, self._jacobians(), strict=True)):
            live = align(self._weights[head] != 0, outputs.ndim)
            jacobian = jnp.where(live[..., None], jacobian, 0)
            slopes, sizes = jnp.where(live, all_slopes[head], 0), finite_part(jnp.abs(outputs))
            flat_slopes, flat = slopes.ravel(), jacobian.reshape(-1, size)
            both += jnp.stack([flat_slopes @ flat, jnp.abs(flat_slopes) @ jnp.abs(flat)])
            loss_size += jnp.sum(jnp.abs(slopes) * sizes)
            whiten = functools.partial(self._whitened, head)
            jitter += jnp.sum((jnp.finfo(params.dtype).eps * whiten(sizes[..., None])) ** 2)
            rows.append(whiten(jacobian).reshape(len(outputs), outputs.size // max(len(outputs), 1), size))

        totals = {"loss": loss, "loss_size": loss_size, "jitter": jitter}
        first, second = jnp.pad(both, ((0, 0), (0, len(params) - size)))
        totals |= {"gradient": first + gradient, "gradient_size": second}
        if len(params) > size:
            # A dispersion is nearly orthogonal to the parameters, so a step needs only its own curvature.
            in_dispersions = jax.grad(lambda params: total(self._outputs, params)[0])
            totals["joint"] = jax.jvp(in_dispersions, (params,), (jnp.ones_like(params),))[1][size:]
        return totals, rows

    def _jacobians(self) -> list[Array]:
        """With the parameters along the last axis."""
        size, params = self._method.size, self._params
        if not self._method.by_example:
            push = functools.partial(jax.jvp, self._outputs_at, (params,))
            columns = _map(lambda unit: push((unit,))[1], jnp.eye(size, len(params), dtype=params.dtype))
            return [jnp.moveaxis(own, 0, -1) for own in columns]
        traced = self._traced()

        def of_one(own: Array, example: PyTree) -> Outputs:
            outputs = traced.apply([own], jax.tree.map(lambda leaf: leaf[None], example))
            return self._in_units(tuple(each[0] for each in outputs))

        return list(jax.vmap(jax.jacrev(of_one), (None, 0))(params[:size], self._examples.inputs))

    def _whitened(self, head: int, columns: Array) -> Array:
        outputs, likelihood = self._outputs[head], self._likelihood(head, self._params)
        root, pull_back = jax.vjp(
            lambda v: fisher_sqrt_matvec_of(likelihood, outputs, v), jnp.ones_like(outputs)
        )
        if outputs.ndim == 1 or outputs.shape[-1] == 1:
            return weighted(jnp.sqrt(self._weights[head]), root)[..., None] * columns
        # Not `vmap`, under which jaxlib 0.10.2 on CPU miscompiles the categorical's `x − Σp·x` in float32.
        (whitened,) = jax.lax.map(pull_back, jnp.moveaxis(columns, -1, 0).astype(root.dtype))
        return weighted(jnp.sqrt(self._weights[head]), jnp.moveaxis(whitened, 0, -1))

    def _first_order(self) -> Callable[[Array], tuple[Array, list[Array]]]:
        """The gradient and the weighted losses, as a function of the parameters."""
        outputs_at = self._outputs_at
        if not self._method.forward_only and any(own is not None for own in self._examples.weights):
            outputs_at = self._model_on(self._traced(self._live).safe_inputs())

        def total(params: Array) -> tuple[Array, list[Array]]:
            outputs = tuple(
                jnp.where(align(weights != 0, own.ndim), own, jax.lax.stop_gradient(own))
                for weights, own in zip(self._weights, outputs_at(params), strict=True)
            )
            losses = self._weighted_losses(outputs, params)
            return _sum(losses), losses

        return (jax.jacfwd if self._method.forward_only else jax.grad)(total, has_aux=True)

    def _traced(self, live: Array | None = None) -> TracedModel:
        leaves = [self._params[: self._method.size]]
        return TracedModel(
            lambda own, inputs: self._model(own[0], inputs), leaves, self._examples.inputs, live
        )

    def _model_on(self, inputs: PyTree) -> Callable[[Array], Outputs]:
        size = self._method.size
        return guarded(lambda params: self._in_units(self._model(params[:size], inputs)), self._params)

    def _in_units(self, outputs: Outputs) -> Outputs:
        return tuple(self._scaled(head, own) for head, own in enumerate(outputs))

    def _scaled(self, head: int, values: Array) -> Array:
        loss = self._losses[head]
        return values * (1 / self._units.targets[loss.group]) if is_least_squares(loss) else values

    def _targets(self, head: int) -> PyTree:
        return self._scaled(head, self._examples.targets[head])

    def _likelihood(self, head: int, params: Array) -> Any:
        (likelihood, joint, _), fields = self._losses[head], self._examples.fields[head]
        likelihood = with_fields(likelihood, fields)
        return likelihood if joint is None else likelihood.with_dispersion(params[joint])

    def _loss(self, head: int, outputs: Array, params: Array) -> Array:
        """Without constants where they are known, since they would swamp a small sum of squares."""
        likelihood, targets = self._likelihood(head, params), self._targets(head)
        if has_deviance(self._losses[head]):
            return likelihood.deviance(outputs, targets).astype(params.dtype) / 2
        return losses_of(likelihood, outputs, targets).astype(params.dtype)

    def _weighted_losses(self, outputs: Outputs, params: Array) -> list[Array]:
        return [
            weighted(weights, self._loss(head, outputs[head], params))
            for head, weights in enumerate(self._weights)
        ]


def has_deviance(loss: HeadLoss) -> bool:
    return loss.joint is None and hasattr(loss.likelihood, "deviance")


def is_least_squares(loss: HeadLoss) -> bool:
    """Whether it is a sum of squares whose variance is unknown."""
    return loss.group is not None and loss.likelihood.dispersion_estimator == "least_squares"


def is_relative(loss: HeadLoss) -> bool:
    """Whether it is such a sum with a `std` of its own for each square."""
    return getattr(loss.likelihood, "is_relative", False)


def _sum(arrays: Any) -> Array:
    return added(map(jnp.sum, arrays))


def _map(function: Callable[[Array], Any], vectors: Array) -> Any:
    if len(vectors) <= _TANGENTS_AT_ONCE:
        return jax.vmap(function)(vectors)
    return jax.lax.map(function, vectors, batch_size=_TANGENTS_AT_ONCE)

"""A negative log likelihood in flat parameters, and its quadratic model at a point."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxconcepts._core import (
    Array,
    Batch,
    Model,
    PyTree,
    align,
    as_float,
    expand_weights,
    live_examples,
    observation_shape,
    replace_padding,
    unpack,
)
from jaxconcepts._core.numerics import finite_part
from jaxconcepts.inference._linear_algebra import ROUNDINGS, norm, triangular_factor
from jaxconcepts.likelihoods import Gaussian, Likelihood

MAX_PARAMETERS = 4096
MAX_JACOBIAN_ENTRIES = 2**30
_COLUMNS_AT_ONCE = 64


class Point(NamedTuple):
    """The loss near `params`, as `loss + ½‖root·(scale·step) + residual‖² − ½‖residual‖²`.

    Attributes:
        scale: The column norms of `A = √w·F_out^½·J`, with 1 in place of 0.
        values: The singular values of `A / scale`. Those up to `cutoff` are rounding.
        vectors: Its right singular vectors, as columns.
        loss_noise: How far rounding may have moved `loss`.
        residual_noise: How long `residual` may be through rounding alone.
    """

    params: Array
    loss: Array
    gradient: Array
    scale: Array
    values: Array
    vectors: Array
    cutoff: Array
    root: Array
    residual: Array
    loss_noise: Array
    residual_noise: Array

    @property
    def decrement(self) -> Array:
        """The length of the Fisher scoring step in standard errors, `√(gᵀF⁻¹g)`."""
        return norm(self.residual)


class Problem:
    """`Σ w·nll`, in units that make the course of a fit independent of those of the weights and targets.

    The weights are divided by `mean_weight`. A Gaussian's std is multiplied by `target_scale`, and its
    constant terms, which would swamp a small sum of squares, are left out.
    """

    def __init__(self, model: Model, likelihood: Likelihood, params: PyTree, batch: Batch) -> None:
        inputs, self.targets, weights = unpack(batch)
        self.start, self.unravel = ravel_pytree(params)
        outputs = jax.eval_shape(model, params, inputs)
        _check_size(len(self.start), outputs)
        self.eps = float(max(jnp.finfo(self.start.dtype).eps, jnp.finfo(outputs.dtype).eps))

        weights = expand_weights(weights, observation_shape(outputs.shape)).astype(outputs.dtype)
        self.live = align(weights != 0, outputs.ndim)
        self.mean_weight = jnp.where(jnp.any(self.live), weights.sum() / jnp.sum(self.live), 1)
        self.weights = weights / self.mean_weight
        self.count = self.weights.sum() * math.prod(outputs.shape[weights.ndim :])
        self.model, self.inputs = model, replace_padding(inputs, live_examples(weights))

        self.least_squares = type(likelihood) is Gaussian
        self.likelihood, self.target_scale = likelihood, jnp.ones((), outputs.dtype)
        if type(likelihood) is Gaussian:
            std = as_float("std", 1.0 if likelihood.std is None else likelihood.std)
            size = jnp.abs(likelihood.fisher_sqrt_matvec(self.targets, self.targets))
            largest = jnp.max(jnp.where(self.live, size, 0), initial=0)
            self.target_scale = jnp.where(largest > 0, largest, 1).astype(outputs.dtype)
            self.likelihood = Gaussian(std * self.target_scale)

    def losses(self, outputs: Array) -> Array:
        loss = self.likelihood.kl if self.least_squares else self.likelihood.nll
        return jnp.where(self.weights != 0, self.weights * loss(outputs, self.targets), 0)

    def slopes(self, outputs: Array) -> Array:
        """The loss's gradient in the outputs."""
        return jnp.where(self.live, jax.grad(lambda outputs: self.losses(outputs).sum())(outputs), 0)

    def linearize(self, params: Array) -> tuple[Array, Array]:
        """The outputs, and their Jacobian with the parameters along axis 0."""
        outputs, push = jax.linearize(lambda flat: self.model(self.unravel(flat), self.inputs), params)
        columns = jax.lax.map(push, jnp.eye(len(params), dtype=params.dtype), batch_size=_COLUMNS_AT_ONCE)
        return outputs, jnp.where(self.live[None], columns, 0)

    def at(self, params: Array) -> Point:
        outputs, jacobian = self.linearize(params)
        losses, slopes = self.losses(outputs), self.slopes(outputs)
        half_fisher = jax.vjp(
            lambda v: self.likelihood.fisher_sqrt_matvec(outputs, v), jnp.ones_like(outputs)
        )

        def whiten(change: Array) -> Array:
            (whitened,) = half_fisher[1](change.astype(half_fisher[0].dtype))
            return jnp.where(self.live, align(jnp.sqrt(self.weights), outputs.ndim) * whitened, 0).ravel()

        # Not `vmap`, under which jaxlib 0.10.2 on CPU miscompiles the categorical's `x − Σp·x` in float32.
        columns = jax.lax.map(whiten, jacobian)
        terms = (jacobian * slopes[None]).reshape(len(params), -1)
        gradient, scale = terms.sum(axis=1), norm(columns)
        scale = jnp.where(scale == 0, 1, scale)
        _, values, transposed = jnp.linalg.svd(triangular_factor((columns / scale[:, None]).T))
        cutoff = ROUNDINGS * self.eps * math.sqrt(len(params)) * jnp.clip(values[0] / 2, 1)

        # A direction without curvature is left alone unless it has a real slope, as a saturated logit may.
        along = transposed @ (gradient / scale)
        rounding = cutoff * norm(jnp.abs(terms).sum(axis=1) / scale)
        idle = (values <= cutoff) & (jnp.abs(along) <= rounding)
        stiffness = jnp.where(idle, 1, jnp.maximum(values, cutoff))

        # What rounding does to the outputs, both their own and that of the terms that make them up.
        jitter = self.eps * (
            finite_part(jnp.abs(outputs)) + jnp.tensordot(jnp.abs(params), jnp.abs(jacobian), 1)
        )
        jitter = jnp.where(self.live, jitter, 0)
        point = Point(
            params=params,
            loss=losses.sum(),
            gradient=gradient,
            scale=scale,
            values=values,
            vectors=transposed.T,
            cutoff=cutoff,
            root=stiffness[:, None] * transposed,
            residual=jnp.where(idle, 0, along / stiffness),
            loss_noise=ROUNDINGS * (self.eps * jnp.abs(losses).sum() + jnp.sum(jnp.abs(slopes) * jitter)),
            residual_noise=norm(whiten(jitter)) + self.eps * norm(norm(columns) * params),
        )
        return jax.tree.map(lambda leaf: leaf.astype(params.dtype), point)

    def unit(self, point: Point) -> Array | float:
        """The `decrement` of a step of one standard error."""
        return jnp.sqrt(2 * point.loss / jnp.maximum(self.count, 1)) if self.least_squares else 1.0

    def is_bounded(self, point: Point) -> Array:
        """Whether a maximum lies near `point`, rather than at infinity as it does for separable data.

        The decrement vanishes in both cases. But towards infinity the curvature shrinks by a factor of e
        with each step, while near a maximum it barely changes over many such steps.
        """
        if self.least_squares:
            return jnp.array(True)
        outputs, jacobian = self.linearize(point.params)
        reach = 30 * math.sqrt(len(point.params)) * jnp.maximum(point.decrement, math.sqrt(self.eps))

        def is_steady(direction: Array) -> Array:
            """Whether the mean curvature over `reach` to either side is within 100 times that at `point`."""
            change = jnp.tensordot(reach * direction, jacobian, 1).astype(outputs.dtype)
            ahead, behind = self.slopes(outputs + change) * change, self.slopes(outputs - change) * change
            rounding = ROUNDINGS * self.eps * jnp.sum(jnp.abs(ahead) + jnp.abs(behind))
            return jnp.sum(ahead - behind) - rounding <= 100 * 2 * reach**2

        axes = point.vectors.T / jnp.maximum(point.values, point.cutoff)[:, None] / point.scale[None, :]
        return jnp.all(jax.lax.map(is_steady, axes))

    def scores(self, params: Array) -> Array:
        """`√w` times the gradient of each observation's loss, one to a row."""
        outputs, jacobian = self.linearize(params)
        terms = (jacobian * self.slopes(outputs)[None]).reshape(len(params), self.weights.size, -1)
        return terms.sum(axis=-1).T / jnp.sqrt(jnp.where(self.weights == 0, 1, self.weights)).reshape(-1, 1)


def _check_size(parameters: int, outputs: jax.ShapeDtypeStruct) -> None:
    if not jnp.issubdtype(outputs.dtype, jnp.floating) or outputs.dtype.itemsize < 4:
        raise ValueError(f"model must return at least float32 to be fitted, got {outputs.dtype}")
    if parameters == 0:
        raise ValueError("params must hold at least one number, got none")
    if parameters > MAX_PARAMETERS or parameters * outputs.size > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"maximum_likelihood takes at most {MAX_PARAMETERS:,} params and {MAX_JACOBIAN_ENTRIES:,} "
            f"Jacobian entries, got {parameters:,} params and {outputs.size:,} outputs; "
            "train with `train.fit`, and take error bars from `fisher` with `laplace` or `standard_errors`"
        )

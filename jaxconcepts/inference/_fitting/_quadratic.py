"""The loss near a point, as a quadratic in the parameters that no bound holds."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxconcepts.inference._linear_algebra import ROUNDINGS, eigh, namespace, norm, svd


class Box(NamedTuple):
    """Bounds for each parameter, or `None` for both if there are none."""

    lower: Any
    upper: Any

    def clip(self, params: Any) -> Any:
        return params if self.lower is None else namespace(params).clip(params, self.lower, self.upper)

    def holds(self, params: Any, gradient: Any) -> Any:
        """Which parameters are fixed, or lie on a bound that the loss pushes them against."""
        if self.lower is None:
            return namespace(params).zeros(len(params), bool)
        pushed = ((params <= self.lower) & (gradient > 0)) | ((params >= self.upper) & (gradient < 0))
        return pushed | (self.lower == self.upper)


class Expansion(NamedTuple):
    """What a pass over the data finds.

    Attributes:
        curvature: A square R with `RᵀR` the Fisher information or, if that is not known, the Hessian.
        gradient_size: The sum of the sizes of the gradient's terms, which bounds its rounding.
        loss_size: The same for the loss, with the effect of rounding the outputs.
        jitter: The length of the outputs' rounding, in standard deviations of their targets.
        frame: The basis in which the normal equations were summed, if they were.
    """

    loss: Any
    gradient: Any
    curvature: Any
    gradient_size: Any
    loss_size: Any
    jitter: Any
    frame: Any


class LocalModel(NamedTuple):
    """The loss near `params`, as `loss + residual·c + ½·signs·c²` in `c = root·(scale·step)`.

    Attributes:
        held: Which parameters a bound holds. They have neither slope nor curvature here.
        scale: The roots of the curvature's diagonal, with 1 in place of 0.
        values: The roots of the scaled curvature's absolute eigenvalues. Up to `cutoff` they are rounding.
        vectors: Its eigenvectors, as columns.
        signs: −1 along those in which a Hessian curves downwards.
        push: The `residual` for a step to remove. At a saddle it is not 0, so that the search moves on.
        decrement: The length of `push`, which is that of a full step in standard errors, `√(gᵀF⁻¹g)`.
        loss_noise: How far rounding may have moved `loss`.
        residual_noise: How long `residual` may be through rounding alone.
    """

    params: Any
    loss: Any
    gradient: Any
    held: Any
    scale: Any
    values: Any
    vectors: Any
    cutoff: Any
    signs: Any
    stiffness: Any
    residual: Any
    push: Any
    decrement: Any
    loss_noise: Any
    residual_noise: Any
    frame: Any

    @property
    def root(self) -> Any:
        return self.stiffness[:, None] * self.vectors.T

    @property
    def known(self) -> Any:
        """Which of `vectors` the data identify."""
        return self.values > self.cutoff

    def axes(self) -> Any:
        """Steps of one standard error along `vectors`, as columns. Unknown ones count as barely known."""
        xp = namespace(self.values)
        axes = self.vectors / xp.maximum(self.values, self.cutoff)[None, :] / self.scale[:, None]
        return xp.where(self.held[:, None], 0, axes)


def quadratic(params: Any, expansion: Expansion, box: Box, eps: float, *, observed: bool) -> LocalModel:
    xp, gradient, curvature = namespace(params, expansion), expansion.gradient, expansion.curvature
    held = box.holds(params, gradient)
    sizes = xp.sqrt(abs(xp.diagonal(curvature))) if observed else norm(curvature, 0)
    scale = xp.where((sizes == 0) | (held & ~xp.isfinite(sizes)), 1, sizes)
    scaled = xp.where(held[None, :], 0, curvature / scale[None, :])
    rounding = ROUNDINGS * eps * math.sqrt(len(params))
    if observed:
        squares, vectors = eigh(xp.where(held[:, None], 0, scaled / scale[:, None]))
        rounding *= xp.maximum(abs(squares).max(), 1)
        values, cutoff = xp.sqrt(abs(squares)), xp.sqrt(rounding)
        signs = xp.where(squares < -rounding, -1, xp.ones_like(squares))
    else:
        values, vectors = svd(scaled)
        cutoff = rounding = rounding * xp.maximum(values.max() / 2, 1)
        signs = xp.ones_like(values)

    def loose(vector: Any) -> Any:
        return xp.where(held, 0, vector)

    # A direction without curvature is left alone unless it has a real slope, as a saturated logit may.
    along = loose(gradient / scale) @ vectors
    idle = (values <= cutoff) & (abs(along) <= rounding * norm(loose(expansion.gradient_size / scale)))
    stiffness = xp.where(idle, 1, xp.maximum(values, cutoff))
    push = residual = xp.where(idle, 0, along / stiffness)
    if observed:
        # Beside a valley of equal losses the curvature is negative too, but only as much as there is slope.
        saddle = (signs < 0) & (1000 * norm(residual) < values**2)
        push = xp.where(saddle, xp.where(residual < 0, -1, 1), residual)

    return LocalModel(
        params=params,
        loss=expansion.loss,
        gradient=loose(gradient),
        held=held,
        scale=scale,
        values=values,
        vectors=vectors,
        cutoff=cutoff,
        signs=signs,
        stiffness=stiffness,
        residual=residual,
        push=push,
        decrement=xp.where(xp.isnan(values[0]), np.nan, norm(push)),
        loss_noise=ROUNDINGS * eps * (expansion.loss_size + loose(expansion.gradient_size) @ abs(params)),
        residual_noise=expansion.jitter + 2 * eps * loose(sizes) @ abs(params),
        frame=expansion.frame,
    )

"""Fisher scoring or Newton's method within a trust region, scaled as in Moré's Levenberg-Marquardt method."""

from typing import Any, NamedTuple

import jax.scipy.linalg
import numpy as np
import scipy.linalg

from jaxconcepts.inference._fitting._control import choose, loop, uneven_loop
from jaxconcepts.inference._fitting._problem import TotalLoss
from jaxconcepts.inference._fitting._quadratic import Box, LocalModel
from jaxconcepts.inference._linear_algebra import namespace, norm, triangular_factor

_PATIENCE = 10
_LEAST_RATIO = 0.01
_LAP = 8
"""Accepted steps between two looks at the pace: enough for the radius to go through a few cycles."""
_LONGEST_SEARCH = 10_000
"""The pace of NIST's slowest fit, Bennett5, is 26 times what would do for so many steps."""
_WIDEST_PLATEAU = 710
"""A step on an exponential's tail changes it by a factor of e, and float64 holds no more of those."""


class Pace(NamedTuple):
    """How fast the loss falls. Along a curved valley to infinity it does so for ever, ever more slowly."""

    accepted: Any
    loss: Any
    """At the start of this lap."""
    fall: Any
    """That of the last lap if it was too slow, or else −1."""
    level: Any
    """The accepted steps since a lap last fell by more than rounding."""
    stalled: Any


class TrustRegion(NamedTuple):
    """The region is `‖scale·step‖ ≤ radius`.

    Attributes:
        stretch: How many times the model's curvature exceeded the loss's own along the last step. The Fisher
            information is only the curvature on average: far from the data, a heavy-tailed loss has none.
        idle: The steps since the `least` decrement, or since the loss last fell by more than its rounding.
    """

    point: LocalModel
    scale: Any
    radius: Any
    stretch: Any
    least: Any
    idle: Any
    pace: Pace
    steps: Any
    converged: Any
    done: Any


def minimize(problem: TotalLoss, start: Any, box: Box, max_steps: int, tolerance: Any) -> TrustRegion:
    """Step until a full step is within `tolerance` standard errors, or rounding stops all progress."""
    xp = namespace(start)

    def is_within(point: LocalModel, stretch: Any, errors: Any, noises: float = 1) -> Any:
        allowed = xp.maximum(errors * problem.unit(point), noises * point.residual_noise)
        return point.decrement * xp.maximum(stretch, 1) <= allowed

    def step(search: TrustRegion) -> TrustRegion:
        old = search.point
        wanted, damped = _constrained_step(old, search.scale, search.radius / search.stretch)
        trial = problem.at(_into_box(old, search.stretch * wanted, box, search.stretch), box, old)
        move = trial.params - old.params
        ratio, bend = _reduction_ratio(old, trial, search.stretch), _bend(old, trial)
        accepted = ratio > _LEAST_RATIO
        point = choose(accepted, trial, old)

        # Where the loss is straight, a small slope says nothing of the distance left.
        curved = ~(accepted & (bend < 1e-3))
        stretch = xp.clip(1 / xp.maximum(bend, 0), search.stretch / 4, search.stretch * 4)
        plain = (abs(stretch - 1) < 0.2) | (damped & (search.stretch <= 4)) | problem.observed
        stretch = xp.where(
            accepted, xp.where(plain | xp.isnan(bend), 1, stretch), xp.maximum(search.stretch / 4, 1)
        )

        # A scale that never shrinks keeps a parameter from running off to where it has no effect.
        scale = xp.maximum(search.scale, point.scale)
        reach = xp.where(ratio >= 0.25, move, search.stretch * wanted)
        radius = xp.maximum(search.radius, xp.where(ratio > 0.75, 2 * norm(search.scale * move), 0))
        # The last step is measured anew, lest a leap in the scale leave the region no room at all.
        radius = xp.maximum(xp.where(ratio >= 0.25, radius, 0), norm(scale * reach) / 4)

        # A small fit takes the step that meets the tolerance, which often doubles the digits.
        close = is_within(old, search.stretch, tolerance)
        close |= is_within(point, stretch, tolerance if problem.is_large else 0)
        stuck = (old.params + search.stretch * wanted == old.params).all() | ~xp.isfinite(wanted).all()
        progress = (point.decrement < search.least) | (old.loss - point.loss > 100 * old.loss_noise)
        idle = xp.where(progress | ~curved, 0, search.idle + 1)
        near = is_within(point, stretch, problem.eps**0.25, 100)
        converged = (close & curved) | (near & (stuck | (idle >= _PATIENCE)))
        least, steps = xp.minimum(search.least, point.decrement), search.steps + 1
        pace = choose(accepted, _paced(search.pace, point, max(max_steps, _LONGEST_SEARCH)), search.pace)
        done = converged | stuck | pace.stalled | (steps >= max_steps)
        return TrustRegion(point, scale, radius, stretch, least, idle, pace, steps, converged, done)

    point = problem.at(start, box, None)
    size, zero = norm(point.scale * point.params), xp.zeros((), np.int32)
    search = TrustRegion(
        point=point,
        scale=point.scale,
        radius=xp.where(size > 0, size, np.inf),
        stretch=xp.ones_like(size),
        least=point.decrement,
        idle=zero,
        pace=Pace(zero, point.loss, -xp.ones_like(point.loss), zero, xp.zeros((), bool)),
        steps=zero,
        converged=xp.zeros((), bool),
        done=~is_usable(point),
    )
    return uneven_loop(lambda search: ~search.done, step, search)


def is_usable(point: LocalModel) -> Any:
    xp = namespace(point.loss)
    return xp.isfinite(point.loss) & xp.isfinite(point.decrement)


def _paced(pace: Pace, point: LocalModel, steps: int) -> Pace:
    """Stalled after two laps, the second no faster, at whose pace `steps` would not gain what is promised."""
    xp, accepted = namespace(point.loss), pace.accepted + 1
    fall = pace.loss - point.loss
    # A fall within rounding tells no pace, and a search may yet cross such a plateau, as in NIST's MGH17.
    slow = (fall > point.loss_noise) & (fall * (steps / _LAP) < point.decrement**2 / 2)
    level = xp.where(fall > point.loss_noise, 0, pace.level + _LAP).astype(np.int32)
    stalled = (slow & (fall <= pace.fall)) | (level > _WIDEST_PLATEAU)
    lapped = Pace(accepted, point.loss, xp.where(slow, fall, -1), level, stalled)
    return choose(accepted % _LAP == 0, lapped, pace._replace(accepted=accepted))


def _promised(point: LocalModel, move: Any, stretch: Any) -> Any:
    """How far the loss falls in the quadratic model."""
    change = point.root @ (point.scale * move)
    return -change @ (point.residual + point.signs * change / (2 * stretch))


def _reduction_ratio(point: LocalModel, trial: LocalModel, stretch: Any) -> Any:
    """The fall in the loss over the fall that the quadratic model promised, or −1 for an unusable trial."""
    xp, move = namespace(point.loss), trial.params - point.params
    promised = _promised(point, move, stretch)

    # Near the optimum the losses differ by less than their rounding, but the gradients still tell.
    subtracted, integrated = point.loss - trial.loss, -(point.gradient + trial.gradient) @ move / 2
    fall = xp.where(abs(subtracted - integrated) <= point.loss_noise, integrated, subtracted)
    return xp.where(is_usable(trial) & (promised > 0), fall / promised, -1)


def _bend(point: LocalModel, trial: LocalModel) -> Any:
    """The loss's curvature between two points, over the mean of the two models'."""
    move = trial.params - point.params
    lengths = [norm(end.values * ((end.scale * move) @ end.vectors)) for end in (point, trial)]
    return (trial.gradient - point.gradient) @ move / ((lengths[0] ** 2 + lengths[1] ** 2) / 2)


def _into_box(point: LocalModel, move: Any, box: Box, stretch: Any) -> Any:
    """The step clipped to the bounds, or cut short at the first, whichever promises more."""
    xp, params = namespace(move), point.params
    target = params + move
    if box.lower is None:
        return target
    clipped = box.clip(target)
    shares = xp.where((clipped == target) | (clipped == params), 1, (clipped - params) / move)
    cut = xp.where(shares == shares.min(), clipped, box.clip(params + shares.min() * move))
    return choose(
        _promised(point, cut - params, stretch) > _promised(point, clipped - params, stretch), cut, clipped
    )


def _constrained_step(point: LocalModel, scale: Any, radius: Any) -> tuple[Any, Any]:
    """The quadratic model's best step with `‖scale·step‖` at most about `radius`, and whether that binds.

    It solves `(F + λ·scale²)·step = −g`, by QR. Newton's method on `1/‖scale·step‖` raises λ from 0, and
    cannot overshoot since that function is concave.
    """
    xp, size, relative = namespace(scale), len(scale), scale / point.scale
    linalg = scipy.linalg if xp is np else jax.scipy.linalg

    def raised(root_damping: Any, step: Any, inverse_root: Any) -> tuple[Any, Any, Any]:
        length = norm(relative * step)
        slope = norm(inverse_root(relative * (relative * step / length)))
        return xp.hypot(root_damping, xp.sqrt(length / radius - 1) / slope), step, length

    def refine(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, root_damping, _, _ = carry
        # With the damping's rows first, a column that they dominate keeps the model's digits.
        damping = xp.eye(size, size + 1, dtype=scale.dtype) * (root_damping * relative)[:, None]
        factor = triangular_factor(xp.concatenate([damping, xp.column_stack([point.root, point.push])]))

        def solve(vector: Any, trans: str = "N") -> Any:
            return linalg.solve_triangular(factor[:size, :size], vector, trans=trans, check_finite=False)

        return count + 1, *raised(root_damping, -solve(factor[:size, size]), lambda v: solve(v, "T"))

    def too_long(carry: tuple[Any, ...]) -> Any:
        count, root_damping, _, length = carry
        return (count < 30) & (length > 1.1 * radius) & xp.isfinite(root_damping) & (root_damping > 0)

    full = -point.vectors @ (point.push / point.stiffness)
    start = raised(xp.zeros_like(radius), full, lambda vector: vector @ point.vectors / point.stiffness)
    count, _, step, length = loop(too_long, refine, (xp.zeros((), np.int32), *start))
    solved = (length <= 1.1 * radius) & ((length > 0) | (point.decrement == 0))

    # Where the curvature has all but underflowed the solve breaks down, and straight downhill is as good.
    uphill = point.gradient / scale
    step = xp.where(solved, step / point.scale, -(radius / scale) * (uphill / norm(uphill)))
    return xp.where(point.held, 0, step), (count > 0) | ~solved

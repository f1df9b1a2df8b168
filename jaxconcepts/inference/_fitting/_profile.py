"""Profile-likelihood intervals: how far each parameter can move, with the others refitted."""

from typing import Any, NamedTuple

import numpy as np

from jaxconcepts.inference._fitting._control import choose, each, loop
from jaxconcepts.inference._fitting._errors import FitOptions, Solution
from jaxconcepts.inference._fitting._quadratic import Box
from jaxconcepts.inference._fitting._trust_region import minimize
from jaxconcepts.inference._linear_algebra import namespace, norm

_MAX_REFITS = 80
_FARTHEST = 1e6
"""In first steps. A likelihood that has not fallen far enough by then never does."""


class Walk(NamedTuple):
    """Distances from the estimate, each with its root of twice the fall in the log likelihood."""

    inner: Any
    """The farthest within the interval."""
    outer: Any
    """The nearest beyond it, or infinity."""
    last: Any
    params: Any
    """Those at `inner`."""
    distance: Any
    """The next to try or, once `done`, the answer."""
    refits: Any
    done: Any


def profile(solution: Solution, box: Box, options: FitOptions, goal: Any) -> Any:
    """The lower and upper ends, where the likelihood ratio's signed root reaches `goal`."""
    problem, best = solution.problem, solution.point
    xp, size = namespace(best.params), len(best.params)
    lower, upper = (
        box if box.lower is not None else (xp.full_like(best.params, end) for end in (-np.inf, np.inf))
    )
    errors = norm(solution.root)
    usual = (errors > 0) & ~solution.unidentified
    first = goal * xp.where(usual, errors, xp.sqrt(solution.temperature) / best.scale)
    accuracy = xp.maximum(10 * problem.eps**0.5, best.loss_noise / solution.temperature / 8)

    def end(number: Any) -> Any:
        index, sign = number % problem.size, xp.where(number < problem.size, -1, 1)
        own, center = xp.arange(size) == index, best.params[index]
        limit = xp.where(sign < 0, lower[index], upper[index])
        room = abs(limit - center)
        # The others start where the covariance expects them.
        trend = xp.where(
            usual[index], solution.root @ (solution.root[index] / errors[index]) / errors[index], 0
        )

        def refit(walk: Walk) -> Walk:
            distance, value = (
                walk.distance,
                xp.clip(center + sign * walk.distance, lower[index], upper[index]),
            )
            held = Box(xp.where(own, value, lower), xp.where(own, value, upper))
            slope = choose(walk.inner[0] > 0, (walk.params - best.params) / walk.inner[0], sign * trend)
            start = held.clip(walk.params + slope * (distance - walk.inner[0]))
            search = minimize(problem, start, held, min(options.max_steps, 500), options.tolerance)
            fall = xp.maximum(search.point.loss - best.loss, 0) / solution.temperature
            new = xp.stack([distance, xp.sqrt(2 * fall)])

            # Any parameters that fit so well are inside. Only a true minimum shows that none do.
            inside = new[1] <= goal
            known = inside | search.converged
            inner, params = choose(inside, (new, search.point.params), (walk.inner, walk.params))
            outer = choose(known & ~inside, new, walk.outer)
            secant = distance + (goal - new[1]) * (distance - walk.last[0]) / (new[1] - walk.last[1])
            farthest = xp.where(outer[0] < np.inf, outer[0], 4 * distance)
            fallback = xp.where(outer[0] < np.inf, (inner[0] + outer[0]) / 2, farthest)
            guess = xp.where((inner[0] < secant) & (secant < farthest), secant, fallback)
            guess = xp.minimum(xp.where(known, guess, (inner[0] + distance) / 2), room)

            found = known & ((abs(new[1] - goal) < accuracy) | (outer[0] - inner[0] < accuracy * distance))
            endless = inside & ((distance >= room) | (distance > _FARTHEST * first[index]))
            # Just beyond lies a loss that is not finite: the edge of the model is a bound like any other.
            edge = ~xp.isfinite(search.point.loss) & (distance - inner[0] < accuracy * first[index])
            done = found | endless | edge | (walk.refits + 1 >= _MAX_REFITS)
            answer = xp.where(found, distance, xp.where(endless, room, xp.where(edge, inner[0], np.nan)))
            last = choose(known, new, walk.last)
            return Walk(inner, outer, last, params, xp.where(done, answer, guess), walk.refits + 1, done)

        origin, distance = xp.zeros(2, best.params.dtype), xp.minimum(first[index], room)
        skip = ~(distance > 0) | (solution.status[0] != 0)
        walk = Walk(origin, origin + np.inf, origin, best.params, distance, xp.zeros((), np.int32), skip)
        distance = loop(lambda walk: ~walk.done, refit, walk).distance
        return xp.where(distance >= room, limit, center + sign * distance)

    return each(end, xp.arange(2 * problem.size)).reshape(2, problem.size)

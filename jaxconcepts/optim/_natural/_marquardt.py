"""Steps by the quadratic model: its damping by Levenberg and Marquardt's rule, and how far to trust it."""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, divide
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._natural._plane import Plane

LEAST_REDUCTION = 0.1
"""A step that gains less of what the model promised has left the region where the model holds."""

_DAMPING_BOUNDS = 1e-15, 1e15


class Easing(NamedTuple):
    """How the damping falls after a good step."""

    pace: Array
    """1 is the full rate."""
    least: Array
    """It stops at this share of the curvature along the step."""

    @classmethod
    def of(cls, observations: Array, repeats: Array, full_pace: float) -> "Easing":
        """A small batch shows little of the curvature, and a good step on it proves little."""
        least = (CONSTANTS.few_observations / jnp.maximum(observations, CONSTANTS.few_observations)) ** 2
        pace = jnp.minimum(observations / CONSTANTS.many_observations, 1)
        return cls(full_pace * jnp.where(repeats, 1, pace), jnp.where(repeats, 0, least))


class Review(NamedTuple):
    """What a step by the quadratic model leaves for the next to judge it by."""

    value: Array
    """The objective after the step, on the batch that made it."""
    promised: Array
    """The decrease that the model expected of it."""
    unjudged_slope: Array
    """`gᵀδ`, if the objective's rounding hid how well the step did, else 0."""
    slopes: Array
    """Of the objective and of the risk along the step, where it began."""
    objective_scale: Array
    """How many times the risk the objective holds. It is 0 before the first step."""
    overshoot: Array
    """Decaying sums of `gᵀδ` and `δᵀFδ`, each on the batch after the one that made `δ`."""
    trust: Array
    """The share of the model's step to take. It falls below 1 only on a stream."""
    unexplained: Array
    """How far the objective may stray from what its gradients say, as rejected steps have shown."""

    def rescaled(self, plane: Plane) -> Array:
        """The objective's scale: at first the ratio of its slope to the risk's.

        A penalty can falsify that. But the ratio of the two slopes' changes along the last step is a bound.
        """
        first = divide(plane.own_slopes[0], plane.risk_slopes[0])
        scale = jnp.where(self.objective_scale > 0, self.objective_scale, jnp.where(first > 0, first, 1))
        slopes = jnp.stack([plane.own_slopes[1], plane.risk_slopes[1]]) * plane.lengths[1]
        change = slopes - self.slopes
        # Near an optimum a step is so short that rounding decides these.
        is_clear = (
            jnp.all(change > 0.1 * jnp.abs(self.slopes)) & (self.unjudged_slope == 0) & (self.promised > 0)
        )
        bound = divide(change[0], change[1])
        scale = jnp.where(is_clear, jnp.clip(scale, bound / 30, bound), scale)
        return jnp.where(jnp.isfinite(scale), scale, 1)

    def judged_late(self, damping: Array, plane: Plane, easing: Easing, repeats: Array) -> Array:
        """Gradients keep the digits that values lose: their mean along the last step gives its real decrease.

        Another batch's gradient says nothing of that. There, a step too short to see counts as a good one.
        """
        reduction = 1 + jnp.where(repeats, divide(plane.slopes[1] * plane.lengths[1], self.unjudged_slope), 0)
        judged = adapted(damping, reduction, divide(plane.fisher[1, 1], plane.gram[1, 1]), easing)
        return jnp.where(self.unjudged_slope < 0, judged, damping)

    def trusted(self, plane: Plane, annealing: Array, is_echo: Array) -> "Review":
        """Trust follows the multiple of recent steps that the batches after them would have chosen.

        That is 1 without noise, and ½ once steps only trade one batch's noise for another's. An echo,
        which is a stream's last batch again, cannot judge the step that it made.
        """
        length, scale = plane.lengths[1], self.objective_scale
        fresh = jnp.stack([length * plane.slopes[1] / scale, length**2 * plane.fisher[1, 1]])
        overshoot = 0.9 * self.overshoot + fresh
        # The bounds lie evenly about ½, so that outliers cancel.
        multiple = jnp.clip(1 - divide(overshoot[0], overshoot[1]), -0.5, 1.5)
        trust = jnp.clip(self.trust * jnp.exp(0.1 * (multiple - 0.8)), CONSTANTS.least_trust * annealing, 1)
        return optax.tree.where(is_echo, self, self._replace(overshoot=overshoot, trust=trust))


def first_damping(plane: Plane) -> Array:
    return jnp.clip(CONSTANTS.first_damping * divide(plane.fisher[0, 0], plane.gram[0, 0]), *_DAMPING_BOUNDS)


def adapted(
    damping: Array, reduction: Array, curvature: Array, easing: Easing, stiffening: Array | float = 0
) -> Array:
    """The damping after a step with this reduction ratio: the real decrease over the promised one.

    Were the objective quadratic, its curvature along the step would be `2 − reduction` times the model's.
    When the damping is raised, the model gets at least `stiffening` times as stiff.
    """
    reduction = jnp.nan_to_num(reduction, nan=-jnp.inf)
    least = jnp.where(reduction < LEAST_REDUCTION, 4, 1)
    stiffening = jnp.maximum(stiffening, jnp.clip(2 - reduction, least, 10))
    raised = jnp.minimum((curvature + damping) * stiffening - curvature, _DAMPING_BOUNDS[1])
    floor = jnp.maximum(easing.least * curvature, _DAMPING_BOUNDS[0])
    lowered = jnp.maximum(CONSTANTS.easing**easing.pace * damping, jnp.minimum(damping, floor))
    return jnp.where(reduction < 0.25, raised, jnp.where(reduction > 0.75, lowered, damping))

"""A shorter step in place of one that failed.

Skipping it would not do. A confidently wrong example has a gradient but no curvature, so the step of every
batch that holds it is far too long, and it would never be learnt.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, is_concrete

_SHORTENING = 0.25
_LEAST_SHARE = 1e-7
_SUFFICIENT = 0.25


class Retry(NamedTuple):
    share: Array
    """Of the failed step. It is 0 if none would do."""
    reached: Array
    """The objective there."""


def shortened(
    objective_at: Callable[[Array], Array], failed: Array, value: Array, slope: Array, rounding: Array
) -> Retry:
    """Armijo's search along a step whose whole length has this `slope`. Unless it `failed`, none is run."""

    def gains(retry: Retry) -> Array:
        return jnp.isfinite(retry.reached) & (value - retry.reached > -_SUFFICIENT * retry.share * slope)

    def goes_on(retry: Retry) -> Array:
        visible = -_SHORTENING * retry.share * slope > 4 * rounding
        return failed & visible & (retry.share > _LEAST_SHARE) & ~gains(retry)

    def shorten(retry: Retry) -> Retry:
        share = _SHORTENING * retry.share
        return Retry(share, jnp.astype(objective_at(share), value.dtype))

    retry = Retry(jnp.ones_like(slope), value)
    if is_concrete(failed):  # Outside `jit`, a `while_loop` would compile the objective anew at every step.
        while goes_on(retry):
            retry = shorten(retry)
    else:
        retry = jax.lax.while_loop(goes_on, shorten, retry)
    found = (retry.share < 1) & gains(retry)
    return Retry(jnp.where(found, retry.share, 0), jnp.where(found, retry.reached, value))

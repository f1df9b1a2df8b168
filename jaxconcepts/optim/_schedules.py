"""Learning rates that change with the step."""

import math
import numbers
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from jaxconcepts._core import Array, ArrayLike, compiled, in_range


def as_schedule(name: str, rate: optax.ScalarOrSchedule) -> Callable[[Any], Any]:
    """`rate` itself if it is a schedule, else a constant one."""
    if callable(rate):
        return rate
    constant = in_range(name, rate)
    return lambda step: constant


def multi_step_schedule(
    initial: optax.ScalarOrSchedule,
    milestones: Iterable[int],
    gamma: ArrayLike = 0.1,
    *,
    steps_per_epoch: float,
) -> Callable[[ArrayLike], Array]:
    """PyTorch's `MultiStepLR`: `initial · γⁿ`, where n counts the milestones reached.

    Args:
        initial: The first rate, or a schedule such as a warm-up.
        milestones: The epochs, counted from 0, at whose start the rate is cut. A repeated one cuts twice.
        gamma: The factor of each cut.
        steps_per_epoch: For `train.fit`, the number of examples over the batch size. It need not be whole.

    Examples:
        >>> schedule = jc.optim.multi_step_schedule(8.0, [1, 2, 2], gamma=0.5, steps_per_epoch=2)
        >>> print(schedule(jnp.arange(6)))
        [8. 8. 4. 4. 1. 1.]
    """
    base, factor = as_schedule("initial", initial), in_range("gamma", gamma)
    if not isinstance(steps_per_epoch, numbers.Real) or not 0 < steps_per_epoch < math.inf:
        raise ValueError(f"steps_per_epoch must be a static positive number, got {steps_per_epoch!r}")
    epochs = np.asarray(list(milestones) if isinstance(milestones, Iterable) else milestones, float)
    if epochs.ndim != 1 or not np.all(np.isfinite(epochs) & (epochs >= 0) & (epochs == np.floor(epochs))):
        raise ValueError(f"milestones must be a sequence of whole epochs from 0 up, got {epochs}")

    # As a fraction, since in floats 50 epochs of 1.1 steps would end after step 55.
    length = Fraction(float(steps_per_epoch)).limit_denominator()
    cuts = [math.ceil(int(epoch) * length) for epoch in epochs]

    @compiled()
    def schedule(step: ArrayLike) -> Array:
        count = jnp.asarray(step)
        count = count.astype(jnp.promote_types(count.dtype, jnp.int32))  # A cut would wrap in a narrow type.
        reached = sum((count >= cut for cut in cuts if cut < 2**31), jnp.zeros(count.shape, int))
        return base(count) * jnp.power(factor, reached.astype(float))

    return schedule

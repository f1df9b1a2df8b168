"""Means of losses: over data, and over a distribution."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    AxisName,
    PyTree,
    as_float,
    check_count,
    compiled,
    expand_weights,
    nan_unless,
    option,
    psum,
)
from jaxconcepts._core.numerics import drop_unweighted, nonzero, spread_nan


@compiled("axis_name")
def empirical(losses: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None) -> Array:
    """The weighted mean `Σ w·loss / Σ w`.

    Args:
        losses: Of any shape.
        weights: Of that shape or a leading part of it; `None` means ones. A zero weight removes its loss
            even if that is NaN.
        axis_name: Under `shard_map`, the axis over whose devices both sums run.

    Returns:
        A scalar, which is 0 if there is no weight at all, and NaN if a weight is negative. Where it is NaN,
        so is its gradient.

    Examples:
        >>> print(jc.risk.empirical([1.0, 5.0, np.nan], weights=[3, 1, 0]))
        2.0
    """
    losses = as_float("losses", losses)
    weights = expand_weights(weights, losses.shape).astype(losses.dtype)
    weighted = psum(jnp.sum(weights * drop_unweighted(losses, weights)), axis_name)
    return spread_nan(weighted / divisor(weights, axis_name))


@compiled("strength", "axis_name")
def structural(
    losses: ArrayLike,
    penalty: ArrayLike,
    strength: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
) -> Array:
    """`empirical(losses, weights) + strength · penalty`, for a scalar penalty and a strength of at least 0.

    Examples:
        >>> print(jc.risk.structural([1.0, 3.0], penalty=10.0, strength=0.5))
        7.0
    """
    penalty = as_float("penalty", penalty)
    if penalty.ndim:
        raise ValueError(f"penalty must be a scalar, got shape {penalty.shape}")
    strength, allowed = option("strength", strength, "at least 0", lambda x: x >= 0)
    return spread_nan(
        nan_unless(allowed, empirical(losses, weights, axis_name=axis_name) + strength * penalty)
    )


class MonteCarloEstimate(NamedTuple):
    """A Monte Carlo mean and its standard error."""

    mean: Array
    standard_error: Array


@compiled("loss_fn", "sampler", "num_samples")
def expected(
    key: Array, loss_fn: Callable[[PyTree], Array], sampler: Callable[[Array], PyTree], num_samples: int
) -> MonteCarloEstimate:
    """The Monte Carlo estimate of `E[loss_fn(sample)]`, and its standard error `s/√n`.

    Args:
        key: Split into one key a sample.
        loss_fn: `loss_fn(sample)`, a scalar.
        sampler: `sampler(key)`, one sample as an array or a pytree.
        num_samples: `n`, at least 2.

    Examples:
        >>> mean, error = jc.risk.expected(jax.random.key(0), jnp.square, jax.random.normal, 20_000)
        >>> print(f"{mean:.1f} ± {error:.2f}")
        1.0 ± 0.01
    """
    check_count("num_samples", num_samples, minimum=2)
    losses = jax.vmap(lambda key: as_float("loss_fn", loss_fn(sampler(key))))(
        jax.random.split(key, num_samples)
    )
    if losses.ndim != 1:
        raise ValueError(f"loss_fn must return a scalar for one sample, got shape {losses.shape[1:]}")
    return MonteCarloEstimate(spread_nan(jnp.mean(losses)), jnp.std(losses, ddof=1) / num_samples**0.5)


def divisor(weights: Array, axis_name: AxisName) -> Array:
    """`Σ w` over all devices, or 1 in place of 0, so that no weight at all gives a risk of 0."""
    return nonzero(psum(jnp.sum(weights), axis_name))

"""The running estimate of the Fisher matrix that both Fisher optimizers keep, and when it is refreshed."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, as_threefry, has_finite_sum, is_key, zeros_for
from jaxconcepts.optim._leaves import Leaves

PAUSE_GROWTH = 1 / 3

Estimated: TypeAlias = tuple[PyTree, PyTree, Array | None]
"""The matrix, its inverse and the noise."""


class Curvature(NamedTuple):
    """The running matrix and what was made of it when it was last refreshed."""

    matrix: PyTree
    inverse: PyTree
    estimates: Array
    """How many batches have gone into it."""
    next_refresh: Array
    key_data: Array
    noise: Array | None = None
    """For the natural gradient, each head's mean squared loss gradient: as seen, and as the model expects."""

    @classmethod
    def start(cls, shapes: Estimated, leaves: Leaves, key: Array | None) -> "Curvature":
        """Zeros in the `shapes` of an estimate, split over the devices as `leaves` are."""
        key = jax.random.key(0, impl="threefry2x32") if key is None else key
        key = key if is_key(key) else jax.random.wrap_key_data(key)
        # The state does not say which kind of key it holds, so it is always the same one.
        data = jax.random.key_data(as_threefry(key))
        counter: Any = jax.ShapeDtypeStruct((), jnp.int32)
        zeros = zeros_for(
            cls(*shapes[:2], counter, counter, counter.update(dtype=jnp.uint32), shapes[2]), leaves
        )
        return zeros._replace(key_data=zeros.key_data + data)

    def key(self) -> Array:
        return jax.random.fold_in(
            jax.random.wrap_key_data(self.key_data, impl="threefry2x32"), self.estimates
        )

    def refreshed(
        self,
        estimate: Callable[["Curvature", Array], Estimated],
        count: Array,
        pause: Any,
        decay: Any,
    ) -> "Curvature":
        """After `estimate(self, decay)`, if that is due and is finite. The next follows a `pause`."""

        def refresh() -> Curvature:
            # The first estimates are a plain mean, so the zeros of the start never count.
            estimates = self.estimates + 1
            matrix, inverse, noise = estimate(self, jnp.minimum(decay, self.estimates / estimates))
            new = Curvature(matrix, inverse, estimates, count + pause, self.key_data, noise)
            return jax.lax.cond(has_finite_sum((matrix, inverse, noise)), lambda: new, lambda: self)

        return jax.lax.cond(count >= self.next_refresh, refresh, lambda: self)


def pause_after(count: Array, longest: Any, growth: Any = PAUSE_GROWTH) -> Array:
    """Curvature changes fastest at the start, so the pauses between refreshes grow with the steps taken."""
    return jnp.minimum(longest, 1 + growth * count).astype(count.dtype)

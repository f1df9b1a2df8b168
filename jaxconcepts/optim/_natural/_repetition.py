"""Whether each step sees the same objective, so that there is no noise to average away."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, AxisName, Batch, is_key, psum

PATIENCE = 4
_GOLDEN = 0x9E3779B1
"""2³² over the golden ratio, whose multiples spread evenly."""


class Repetition(NamedTuple):
    """What tells a repeated objective from a stream."""

    checksum: Array
    """Of the last batch."""
    doubts: Array
    """A batch may repeat while the objective does not, as with dropout. This counts the signs of that."""
    wait: Array
    """The steps for which this batch still counts as one of a stream. Were each batch of a stream fitted as
    soon as it came twice, the model would learn their noise."""

    def after(self, checksum: Array, wait: Array) -> tuple["Repetition", Array]:
        """With this step's batch, which must `wait` if it follows another, and whether it is repeated."""
        same = checksum == self.checksum
        wait = jnp.where(same | (self.checksum == 0), jnp.maximum(self.wait - 1, 0), wait)
        repetition = Repetition(checksum, jnp.where(same, self.doubts, 0), wait)
        return repetition, same & (wait == 0) & (self.doubts < PATIENCE)

    def doubted(self, doubt: Array) -> "Repetition":
        """A step without a sign takes one back, until there have been too many."""
        change = jnp.where(self.doubts < PATIENCE, jnp.where(doubt, 1, -1), 0)
        return self._replace(doubts=jnp.maximum(self.doubts + change, 0).astype(self.doubts.dtype))


def checksum_of(batch: Batch, axis_name: AxisName) -> Array:
    """A hash of the batch, in any order of its rows. It is odd, so never that of a new state."""

    def mixed(bits: Array) -> Array:
        return (bits ^ (bits >> 15)) * jnp.uint32(_GOLDEN)

    def of_leaf(leaf: Array) -> Array:
        leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32)
        rows = jax.vmap(jnp.ravel)(jnp.atleast_1d(leaf)).astype(jnp.uint32)
        places = 2 * jnp.arange(rows.shape[1], dtype=jnp.uint32)[None] + 1
        return jnp.sum(mixed(mixed(jnp.sum(mixed(rows) * places, 1, jnp.uint32))), dtype=jnp.uint32)

    leaves = [leaf for leaf in jax.tree.leaves(batch) if isinstance(leaf, jax.Array)]
    return psum(sum(map(of_leaf, leaves)), axis_name) | 1

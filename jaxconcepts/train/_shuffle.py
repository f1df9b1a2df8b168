"""A run's random streams, and the rows that each shuffled epoch puts into a batch."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxconcepts._core import Array, PyTree, count_examples


def seed_of(key: Array | None) -> Array:
    """The data of a threefry key drawn from any kind of key, so that a checkpoint need not name the kind."""
    if key is None:
        raise ValueError("key must be a random key, to shuffle the batches, got None")
    return jax.random.bits(key, (2,), jnp.uint32)


def stream_key(key_data: Array, stream: int, count: Array) -> Array:
    """Key number `count` of one of a seed's independent streams."""
    # Distinct threefry keys draw independently, so `fold_in` would only add to a step's cost.
    return jax.random.wrap_key_data(key_data ^ jnp.array([stream, count], jnp.uint32), impl="threefry2x32")


def shuffled_batch(key_data: Array, data: PyTree, epoch: Array, offset: Array, batch_size: int) -> PyTree:
    """The `batch_size` examples from `offset` on in that epoch's order, running on into the next epoch."""
    size = count_examples("data", data)
    places = jnp.asarray(offset, jnp.uint32) + jnp.arange(batch_size, dtype=jnp.uint32)
    keys = jax.vmap(lambda later: stream_key(key_data, 0, epoch + later))(jnp.arange(2))
    rows = _shuffle(keys, places >= size, places % size, size)
    return jax.tree.map(lambda leaf: _take(leaf, rows), data)


def _shuffle(keys: Array, second: Array, places: Array, size: int) -> Array:
    """Where `places` go in a permutation of `range(size)`: that of `keys[0]`, or if `second` of `keys[1]`.

    This is the swap-or-not shuffle, which finds a few entries without forming the rest. A round pairs each
    `x` with `pivot − x`, and a coin that the pair shares says whether they swap.
    """
    rounds = size.bit_length() + 16  # Two places toss all the same coins with a chance of 2^−rounds.
    bits = jax.vmap(lambda key: jax.random.bits(key, (rounds, 2), jnp.uint32), out_axes=1)(keys)

    def swap_or_not(x: Array, draws: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = (jnp.where(second, draw[1], draw[0]) for draw in draws)
        partner = jnp.where(pivot >= x, pivot - x, pivot + size - x)
        return jnp.where(_coin(jnp.maximum(x, partner) ^ salt), partner, x), None

    return jax.lax.scan(swap_or_not, places, (bits[..., 0] % size, bits[..., 1]))[0].astype(jnp.int32)


def _coin(x: Array) -> Array:
    """The top bit of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x >> 31 == 1


def _take(leaf: Array, rows: Array) -> Array:
    """`leaf[rows]`. On a mesh, the devices add up the rows that each holds and share out that batch."""
    sharding = jax.typeof(leaf).sharding
    mesh, (over, *rest) = sharding.mesh, tuple(sharding.spec)

    def layout(*spec: object) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*spec))

    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            batch = leaf.at[rows].get(mode="promise_in_bounds", out_sharding=layout(None, *rest))
            even = len(rows) % (len(leaf) // sharding.shard_shape(leaf.shape)[0]) == 0
            return jax.sharding.reshard(batch, layout(over, *rest)) if even else batch

    batch = leaf.at[rows].get(mode="promise_in_bounds")
    if mesh.auto_axes and len(rows) % mesh.size == 0:
        # Left to itself, the compiler would have every device work through the whole batch.
        for first in (None, mesh.auto_axes):
            batch = jax.lax.with_sharding_constraint(batch, layout(first, *rest))
    return batch

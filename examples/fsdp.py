"""Train a small Flax nnx transformer on a stream of text, with its weights split over four devices."""

import functools
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxconcepts as jc

WIDTH, LENGTH, BATCH_SIZE = 32, 16, 16


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.tokens, self.places = nnx.Embed(128, WIDTH, rngs=rngs), nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, use_bias=False, decode=False, rngs=rngs)
        self.up, self.down, self.head = linear(WIDTH, 64), linear(64, WIDTH), linear(WIDTH, 128)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.places.embedding[None]
        x += self.attention(nnx.standardize(x), mask=nnx.make_causal_mask(tokens))
        x += self.down(nnx.gelu(self.up(nnx.standardize(x))))
        return self.head(nnx.standardize(x))


def passages(sharding: NamedSharding) -> Iterator[Any]:
    """From the source of Python's `functools`, without end."""
    text, rng = (
        np.frombuffer(pathlib.Path(functools.__file__).read_bytes(), np.uint8),
        np.random.default_rng(0),
    )
    while True:
        starts = rng.integers(len(text) - LENGTH, size=(BATCH_SIZE, 1))
        rows = np.int32(text[starts + np.arange(LENGTH + 1)] % 128)
        yield jax.device_put((rows[:, :-1], rows[:, 1:]), sharding)


def train(devices: int, steps: int = 60) -> jc.train.FitResult:
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,), devices=jax.devices()[:devices])
    split = NamedSharding(mesh, PartitionSpec("data"))
    graph, params = nnx.split(Transformer(nnx.Rngs(0)))

    def model(params: Any, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, params)(tokens)

    likelihood, stream = jc.likelihoods.categorical(), passages(split)
    optimizer = jc.optim.natural_gradient(model, likelihood, next(stream), steps=steps)
    objective = functools.partial(jc.risk.nll, model, likelihood)
    # Each weight is split along its first axis, and the optimizer's state follows.
    return jc.train.fit(objective, jax.device_put(params, split), optimizer, stream, steps=steps)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    result = train(devices=4)
    state = jax.tree.leaves(result.opt_state)
    share = sum(leaf.addressable_shards[0].data.size for leaf in state) / sum(leaf.size for leaf in state)
    print(f"loss {result.losses[0]:.2f} -> {result.losses[-1]:.2f}; a device holds {share:.0%} of the state")

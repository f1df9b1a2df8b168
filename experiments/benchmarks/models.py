"""The networks that the curvature benchmarks time, with random weights and inputs."""

import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Layers = list[dict[str, jax.Array]]


def random_layers(*shapes: tuple[int, ...]) -> Layers:
    rng = np.random.default_rng(0)
    return [
        {"w": jnp.float32(rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5), "b": jnp.zeros(shape[-1])}
        for shape in shapes
    ]


def random_inputs(*shape: int) -> jax.Array:
    return jnp.float32(np.random.default_rng(1).normal(size=shape))


def mlp_layers(*widths: int) -> Layers:
    return random_layers(*itertools.pairwise(widths))


def mlp(layers: Layers, x: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ layers[-1]["w"] + layers[-1]["b"]


class Transformer(nn.Module):
    """A causal language model with a tied embedding."""

    vocabulary: int
    width: int
    blocks: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> Any:
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(tokens) + nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1]))
        for _ in range(self.blocks):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))

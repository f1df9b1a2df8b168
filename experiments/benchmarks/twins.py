"""Networks in PyTorch, each with a twin in JAX that has the same weights and keeps its channels last."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.nn import AvgPool2d, Conv1d, Conv2d, Flatten, Linear, MaxPool2d

Shape = tuple[int, ...]

NETWORKS: dict[str, tuple[Shape, Callable[[], list[nn.Module]]]] = {
    "MLP": ((512, 784), lambda: [Linear(784, 256), Linear(256, 128), Linear(128, 10)]),
    "narrow MLP, 50 classes": ((256, 64), lambda: [*(Linear(64, 64) for _ in range(5)), Linear(64, 50)]),
    "3×3, pooled": (
        (128, 1, 28, 28),
        lambda: [
            *(Conv2d(1, 16, 3, padding=1), MaxPool2d(2), Conv2d(16, 32, 3, padding=1), MaxPool2d(2)),
            *(Flatten(), Linear(1568, 10)),
        ],
    ),
    "3×3, strided": (
        (128, 1, 28, 28),
        lambda: [Conv2d(1, 16, 3, 2), Conv2d(16, 32, 3, 2), Flatten(), Linear(1152, 10)],
    ),
    "5×5, few channels": (
        (128, 1, 28, 28),
        lambda: [
            *(Conv2d(1, 6, 5, padding=2), AvgPool2d(2), Conv2d(6, 16, 5), AvgPool2d(2)),
            *(Flatten(), Linear(400, 120), Linear(120, 10)),
        ],
    ),
    "1×1 bottleneck": (
        (64, 3, 32, 32),
        lambda: [
            *(Conv2d(3, 64, 4, 4), Conv2d(64, 16, 1), Conv2d(16, 16, 3, padding=1), Conv2d(16, 64, 1)),
            *(AvgPool2d(8), Flatten(), Linear(64, 10)),
        ],
    ),
    "depthwise": (
        (64, 3, 32, 32),
        lambda: [
            *(Conv2d(3, 32, 3, 2, 1), Conv2d(32, 32, 3, padding=1, groups=32), Conv2d(32, 48, 1)),
            *(Conv2d(48, 48, 3, 2, 1, groups=48), AvgPool2d(4), Flatten(), Linear(192, 10)),
        ],
    ),
    "1-D": (
        (64, 4, 256),
        lambda: [Conv1d(4, 32, 7, 2), Conv1d(32, 32, 5), Conv1d(32, 48, 5, 3), Flatten(), Linear(1872, 6)],
    ),
    "wide, small images": (
        (32, 3, 16, 16),
        lambda: [
            *(Conv2d(3, 64, 3, padding=1), MaxPool2d(3, 2, 1), Conv2d(64, 128, 3, 2, 1)),
            *(Conv2d(128, 128, 3, padding=1), AvgPool2d(4), Flatten(), Linear(128, 10)),
        ],
    ),
}
"""A batch's shape in PyTorch, and the layers. A ReLU follows each that has weights, but the last."""


class Twins(NamedTuple):
    model: Callable[..., jax.Array]
    params: Any
    batch: tuple[jax.Array, ...]
    module: Any
    tensors: tuple[torch.Tensor, ...]


def twins(name: str, examples: int | None = None) -> Twins:
    torch.manual_seed(0)
    shape, layers = NETWORKS[name]
    layers_with_relus = ([layer, nn.ReLU()] if hasattr(layer, "weight") else [layer] for layer in layers())
    module = nn.Sequential(*[layer for pair in layers_with_relus for layer in pair][:-1])
    images = torch.randn(examples or shape[0], *shape[1:])
    labels = torch.randint(module[-1].out_features, (len(images),))

    originals = list(module)  # Some peers replace a module's layers.

    def model(params: Any, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(originals):
            x = _apply(layer, params.get(index), x)
        return x

    params = {
        index: _weights(layer, module[: max(index - 1, 0)](images[:1]).shape[1:])
        for index, layer in enumerate(module)
        if hasattr(layer, "weight")
    }
    batch = jnp.array(np.moveaxis(images.numpy(), 1, -1)), jnp.array(labels.numpy())
    return Twins(model, params, batch, module, (images, labels))


def _weights(layer: Any, before_flattening: Shape) -> tuple[jax.Array, jax.Array]:
    weight, bias = (jnp.array(parameter.detach().numpy()) for parameter in layer.parameters())
    if weight.ndim > 2:
        return weight.transpose(*range(2, weight.ndim), 1, 0), bias
    weight = weight.reshape(len(weight), *before_flattening) if len(before_flattening) > 1 else weight
    return jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1).T, bias


def _apply(layer: Any, params: Any, x: jax.Array) -> jax.Array:
    match layer:
        case Linear():
            return x @ params[0] + params[1]
        case Conv1d() | Conv2d():
            axes = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NWC", "WIO", "NWC")
            padding = [(pad, pad) for pad in layer.padding]
            options = {"dimension_numbers": axes, "feature_group_count": layer.groups}
            return jax.lax.conv_general_dilated(x, params[0], layer.stride, padding, **options) + params[1]
        case MaxPool2d() | AvgPool2d():
            pool = flax.linen.max_pool if isinstance(layer, MaxPool2d) else flax.linen.avg_pool
            return pool(x, (layer.kernel_size,) * 2, (layer.stride,) * 2, [(layer.padding,) * 2] * 2)
        case Flatten():
            return x.reshape(len(x), -1)
        case nn.ReLU():
            return jax.nn.relu(x)
    raise TypeError(f"{layer} has no twin")


class Transformer(nn.Module):
    """A causal language model of two blocks, with four heads and an untied output layer."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(vocabulary, width), Linear(width, vocabulary)
        sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.blocks = nn.ModuleList(nn.ModuleList(Linear(*size) for size in sizes) for _ in range(2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for project, mix, widen, narrow in self.blocks:
            heads = project(nn.functional.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, 4, -1))
            attended = nn.functional.scaled_dot_product_attention(
                *heads.permute(2, 0, 3, 1, 4), is_causal=True
            )
            x = x + mix(attended.transpose(1, 2).flatten(2))
            x = x + narrow(widen(nn.functional.layer_norm(x, x.shape[-1:])).relu())
        return self.output(x)


def transformers(examples: int = 32) -> Twins:
    """Of width 128, on 64 tokens from a vocabulary of 1,000."""

    def model(params: Any, tokens: jax.Array) -> jax.Array:
        def linear(name: str, x: jax.Array) -> jax.Array:
            return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

        x = params["embedding.weight"][tokens]
        for block in ("blocks.0", "blocks.1"):
            heads = linear(f"{block}.0", jax.nn.standardize(x)).reshape(*tokens.shape, 3, 4, -1)
            attended = jax.nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0), is_causal=True)
            x += linear(f"{block}.1", attended.reshape(x.shape))
            x += linear(f"{block}.3", jax.nn.relu(linear(f"{block}.2", jax.nn.standardize(x))))
        return linear("output", x)

    torch.manual_seed(0)
    module, tensors = Transformer(1000, 128), tuple(torch.randint(1000, (2, examples, 64)))
    params = {name: jnp.array(weight.detach().numpy()) for name, weight in module.named_parameters()}
    params = {name: leaf if name == "embedding.weight" else leaf.T for name, leaf in params.items()}
    return Twins(model, params, tuple(jnp.array(part.numpy()) for part in tensors), module, tensors)

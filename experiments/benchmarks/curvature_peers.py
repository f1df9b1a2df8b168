"""Exact Fisher diagonals and Kronecker factors, beside BackPACK and curvlinops on the same networks."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from backpack import backpack, extend
from backpack.extensions import KFLR, DiagGGNExact
from curvlinops import KFACLinearOperator
from torch import nn

import jaxconcepts as jc
from experiments.benchmarks import models
from experiments.benchmarks.timing import take_turns


def torch_twin(network: nn.Sequential, layers: models.Layers) -> nn.Sequential:
    """The network with the same weights, so that the results can be compared."""
    channels = None
    for module, layer in zip(
        (module for module in network if hasattr(module, "weight")), layers, strict=True
    ):
        weight = np.array(layer["w"])
        if weight.ndim == 4:
            channels, weight = weight.shape[-1], weight.transpose(3, 2, 0, 1)
        elif channels:  # PyTorch flattens its channels first.
            weight = (
                weight.reshape(-1, channels, weight.shape[-1]).transpose(2, 1, 0).reshape(module.weight.shape)
            )
        else:
            weight = weight.T
        module.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(np.array(layer["b"]))})
    return network


def compare(
    name: str, model: Callable[..., Any], layers: models.Layers, inputs: jax.Array, twin: nn.Module
) -> None:
    images = torch.tensor(np.array(inputs if inputs.ndim == 2 else inputs.transpose(0, 3, 1, 2)))
    labels = torch.zeros(len(inputs), dtype=torch.long)
    extended, extended_loss = extend(copy.deepcopy(twin)), extend(nn.CrossEntropyLoss())
    ours = model, jc.likelihoods.categorical(), layers, (inputs, None)
    theirs = twin, nn.CrossEntropyLoss(), list(twin.parameters()), [(images, labels)]

    def with_backpack(extension: Any) -> None:
        loss = extended_loss(extended(images), labels)
        with backpack(extension):
            loss.backward()

    def curvlinops_factors() -> None:
        KFACLinearOperator(
            *theirs, fisher_type="type-2", check_deterministic=False
        ).compute_kronecker_factors()

    with_backpack(DiagGGNExact())
    their_trace = sum(float(parameter.diag_ggn_exact.sum()) for parameter in extended.parameters())
    np.testing.assert_allclose(jc.fisher.diagonal(*ours).trace(), their_trace, rtol=1e-4)

    tasks = {
        "diagonal": {  # curvlinops has no exact diagonal.
            "jaxconcepts": lambda: jc.fisher.diagonal(*ours),
            "BackPACK": lambda: with_backpack(DiagGGNExact()),
        },
        "factors": {
            "jaxconcepts": lambda: jc.fisher.kfac(*ours),
            "BackPACK": lambda: with_backpack(KFLR()),
            "curvlinops": curvlinops_factors,
        },
    }
    for task, contenders in tasks.items():
        seconds = take_turns(contenders, rounds=7)
        times = ", ".join(f"{contender} {1e3 * time:.1f} ms" for contender, time in seconds.items())
        ratio = min(time for peer, time in seconds.items() if peer != "jaxconcepts") / seconds["jaxconcepts"]
        print(f"{name}, exact {task}: {ratio:.1f} times as fast as the faster peer ({times})")


def main() -> None:
    warnings.filterwarnings("ignore", "Full backward hook")
    layers = models.mlp_layers(784, 256, 128, 10)
    twin = nn.Sequential(nn.Linear(784, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10))
    compare("MLP", models.mlp, layers, models.random_inputs(512, 784), torch_twin(twin, layers))

    layers = models.cnn_layers()
    twin = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(7 * 7 * 32, 10)),
    )
    compare("CNN", models.cnn, layers, models.random_inputs(128, 28, 28, 1), torch_twin(twin, layers))


if __name__ == "__main__":
    main()

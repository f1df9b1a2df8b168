"""Exact Fisher diagonals and Kronecker factors, beside BackPACK and curvlinops on the same networks."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
import torch
from backpack import backpack, extend
from backpack.extensions import KFLR, DiagGGNExact
from curvlinops import KFACLinearOperator
from torch import nn

import jaxconcepts as jc
from experiments.benchmarks.timing import speed_ups
from experiments.benchmarks.twins import NETWORKS, transformers, twins

CATEGORICAL = jc.likelihoods.categorical()


def curvlinops_factors(module: nn.Module, tensors: Any, fisher_type: str) -> None:
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    options = {"fisher_type": fisher_type, "check_deterministic": False}
    KFACLinearOperator(
        module, nn.CrossEntropyLoss(), parameters, [tensors], **options
    ).compute_kronecker_factors()


def compare(name: str) -> None:
    model, params, batch, module, (images, labels) = twins(name)
    extended, loss = extend(twins(name).module), extend(nn.CrossEntropyLoss())

    def with_backpack(extension: Any) -> None:
        with backpack(extension()):
            loss(extended(images), labels).backward()

    with_backpack(DiagGGNExact)
    their_trace = sum(float(parameter.diag_ggn_exact.sum()) for parameter in extended.parameters())
    np.testing.assert_allclose(
        jc.fisher.diagonal(model, CATEGORICAL, params, batch).trace(), their_trace, 1e-3
    )

    # curvlinops has no exact diagonal and no 1-D convolutions, and neither has factors for groups.
    peers: dict[Any, Any] = {jc.fisher.diagonal: {"BackPACK": lambda: with_backpack(DiagGGNExact)}}
    if all(getattr(layer, "groups", 1) == 1 for layer in module):
        peers[jc.fisher.kfac] = {"BackPACK": lambda: with_backpack(KFLR)}
        if images.ndim != 3:
            peers[jc.fisher.kfac]["curvlinops"] = lambda: curvlinops_factors(
                module, (images, labels), "type-2"
            )
    for structure, own in peers.items():
        ours = functools.partial(structure, model, CATEGORICAL)
        print(f"{name}, {structure.__name__}: {speed_ups(ours, (params, batch), own)}", flush=True)


def compare_transformers() -> None:
    model, params, batch, module, tensors = transformers()
    mask = {name: leaf.ndim == 2 and name != "embedding.weight" for name, leaf in params.items()}
    options = {"kind": "sampled", "key": jax.random.key(0), "mask": mask}
    ours = functools.partial(jc.fisher.kfac, model, CATEGORICAL, **options)
    flattened, (tokens, labels) = nn.Sequential(module, nn.Flatten(0, 1)), tensors
    peers = {"curvlinops": lambda: curvlinops_factors(flattened, (tokens, labels.flatten()), "mc")}
    print(f"transformer, sampled kfac: {speed_ups(ours, (params, batch), peers)}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Full backward hook")
    torch.manual_seed(0)
    for name in NETWORKS:
        compare(name)
    compare_transformers()

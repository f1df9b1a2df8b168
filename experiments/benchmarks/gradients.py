"""Clipping, influence and predictive variances, beside Opacus, `vmap`, Kronfluence and laplace-torch."""

import functools
import sys
import tempfile
import warnings
from typing import Any

import jax
import numpy as np
import optax
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jaxconcepts as jc
from experiments.benchmarks.timing import speed_ups, take_turns, working_memory
from experiments.benchmarks.twins import NETWORKS, Twins, transformers, twins

CATEGORICAL, KEY = jc.likelihoods.categorical(), jax.random.key(0)
SLOW_PEERS_NETWORKS = "narrow MLP, 50 classes", "5×5, few channels", "1×1 bottleneck"


def clipping(name: str, pair: Twins) -> None:
    from opacus import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    model, params, batch, module, (inputs, labels) = pair
    module = GradSampleModuleFastGradientClipping(module, max_grad_norm=1.0)
    options = {"noise_multiplier": 0, "max_grad_norm": 1.0, "expected_batch_size": len(inputs)}
    optimizer = DPOptimizerFastGradientClipping(torch.optim.SGD(module.parameters(), 0), **options)
    criterion = DPLossFastGradientClipping(module, optimizer, nn.CrossEntropyLoss())

    def with_opacus() -> None:
        optimizer.zero_grad()
        logits = module(inputs)
        tokens = {"shape": logits.shape} if logits.ndim == 3 else {}
        criterion(logits.flatten(0, -2), labels.flatten(), **tokens).backward()

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.losses.softmax_cross_entropy_with_integer_labels(model(params, x[None])[0], y).sum()

    @jax.jit
    def with_vmap(params: Any, batch: Any) -> Any:
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(params, *batch)
        return optax.per_example_global_norm_clip(jax.tree.leaves(each), 1.0)[0]

    ours = functools.partial(jc.gradients.clipped_sum, model, CATEGORICAL, max_norm=1.0)
    for got, want in zip(jax.tree.leaves(ours(params, batch)), with_vmap(params, batch), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max() + 1e-6)
    peers = {"Opacus": with_opacus, "vmap": lambda: with_vmap(params, batch)}
    print(f"{name}, clipping: {speed_ups(ours, (params, batch), peers)}", flush=True)


def influence(name: str, pair: Twins, queries: int) -> None:
    """A sampled EKFAC of the linear and convolutional layers, then every example's score for the queries."""
    from kronfluence import Analyzer, ScoreArguments, Task, prepare_model

    class Classification(Task):
        def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> torch.Tensor:
            logits = model(batch[0]).flatten(0, -2)
            labels = torch.multinomial(logits.detach().softmax(-1), 1) if sample else batch[1]
            return nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")

        def compute_measurement(self, batch: Any, model: nn.Module) -> torch.Tensor:
            return self.compute_train_loss(batch, model)

    model, params, data, module, tensors = pair

    def ours(params: Any, data: Any) -> jax.Array:
        mask = {name: name != "embedding.weight" for name in params}
        matrix = jc.fisher.ekfac(model, CATEGORICAL, params, data, kind="sampled", key=KEY, mask=mask)
        asked = jax.tree.map(lambda leaf: leaf[:queries], data)
        return jc.gradients.influence(model, CATEGORICAL, params, matrix, asked, data, damping=1e-3)

    train, asked = TensorDataset(*tensors), TensorDataset(*(part[:queries] for part in tensors))
    with tempfile.TemporaryDirectory() as folder:
        task, size = Classification(), len(train) // 4
        analyzer = Analyzer(
            name, prepare_model(module, task), task, cpu=True, output_dir=folder, disable_tqdm=True
        )

        def with_kronfluence() -> None:
            analyzer.fit_all_factors("factors", train, per_device_batch_size=size, overwrite_output_dir=True)
            sizes = {"per_device_query_batch_size": queries, "per_device_train_batch_size": size}
            options = {"score_args": ScoreArguments(damping_factor=1e-3), "overwrite_output_dir": True}
            analyzer.compute_pairwise_scores("scores", "factors", asked, train, **sizes, **options)

        print(f"{name}, influence: {speed_ups(ours, (params, data), {'Kronfluence': with_kronfluence}, 1)}")


def variances(name: str, pair: Twins) -> None:
    from laplace import Laplace

    model, params, batch, module, tensors = pair
    theirs = Laplace(module, "classification", subset_of_weights="all", hessian_structure="kron")
    theirs.fit(DataLoader(TensorDataset(*tensors), 32))
    posterior = jc.inference.laplace(
        jc.fisher.kfac(model, CATEGORICAL, params, batch).decomposed(), params, 1.0
    )
    peers = {"laplace-torch": lambda: theirs(tensors[0])}
    report = speed_ups(lambda posterior, x: posterior.predict(model, x), (posterior, batch[0]), peers, 2)
    print(f"{name}, variances: {report}")


def agreement_with_laplace_torch() -> None:
    from laplace import Laplace

    for structure, theirs in (("dense", "full"), ("diagonal", "diag"), ("kfac", "kron")):
        # laplace-torch gives a bias a whole block, where a Kronecker matrix here gives it a diagonal.
        module = nn.Sequential(nn.Linear(6, 20, False), nn.Tanh(), nn.Linear(20, 4, False))
        x, labels = torch.randn(64, 6), torch.randint(4, (64,))
        peer = Laplace(module, "classification", subset_of_weights="all", hessian_structure=theirs)
        peer.fit(DataLoader(TensorDataset(x, labels), 64))
        want = np.einsum("ncc->nc", peer.functional_variance(peer.backend.jacobians(x)[0]).detach().numpy())

        def model(params: Any, x: jax.Array) -> jax.Array:
            return jax.nn.tanh(x @ params[0].T) @ params[1].T

        params = [parameter.detach().numpy() for parameter in module.parameters()]
        matrix = getattr(jc.fisher, structure)(model, CATEGORICAL, params, (x.numpy(), None))
        got = jc.inference.laplace(matrix, params, 1.0).predict(model, x.numpy())[1]
        print(f"{structure}: variances differ from laplace-torch's by {np.abs(got / want - 1).max():.0e}")


def large_head() -> None:
    features, kernel = jax.random.normal(KEY, (256, 512)), jax.random.normal(KEY, (512, 1000)) / 23

    def model(kernel: jax.Array, features: jax.Array) -> jax.Array:
        return features @ kernel

    posterior = jc.inference.posterior(model, CATEGORICAL, kernel, (features, None), prior_precision=1.0)
    predict = jax.jit(lambda posterior, x: posterior.predict(model, x))
    calls = {str(size): functools.partial(predict, posterior, features[:size]) for size in (1, 256)}
    for size, seconds in take_turns(calls, 5).items():
        print(f"variances through a 512 × 1,000 head, {size} inputs: {1e3 * seconds:.0f} ms")


def growth(name: str, size: int) -> None:
    model, params, batch, _, _ = twins(name, 10 * size)
    small = jax.tree.map(lambda leaf: leaf[:size], batch)
    matrix = jc.fisher.ekfac(model, CATEGORICAL, params, small, kind="sampled", key=KEY)
    queries, arguments = jax.tree.map(lambda leaf: leaf[:16], batch), (model, CATEGORICAL, params)
    functions = {
        "norms": functools.partial(jc.gradients.norms, *arguments),
        "clipped_sum": functools.partial(jc.gradients.clipped_sum, *arguments, max_norm=1),
        "noise_scale": functools.partial(jc.gradients.noise_scale, *arguments),
        "influence": functools.partial(jc.gradients.influence, *arguments, matrix, queries, damping=0.01),
        "self_influence": functools.partial(jc.gradients.self_influence, *arguments, matrix, damping=0.01),
        "predict": lambda batch: jc.inference.laplace(matrix, params, 1.0).predict(model, batch[0]),
    }
    for title, function in functions.items():
        compiled = jax.jit(function)
        calls = {"small": functools.partial(compiled, small), "large": functools.partial(compiled, batch)}
        seconds = take_turns(calls, 3)
        memory = " and ".join(f"{working_memory(compiled, own) / 1e6:.0f}" for own in (small, batch))
        print(f"{title} at 10 × {size}: {seconds['large'] / seconds['small']:.1f} times, {memory} MB")


def main(parts: list[str]) -> None:
    warnings.simplefilter("ignore")
    if "clipping" in parts:
        for name in NETWORKS:
            clipping(name, twins(name))
        clipping("transformer", transformers())
    if "influence" in parts:
        for name in SLOW_PEERS_NETWORKS:
            influence(name, twins(name, 1024), 32)
        influence("transformer", transformers(128), 8)
    if "variances" in parts:
        for name in SLOW_PEERS_NETWORKS:
            variances(name, twins(name, 16))
        agreement_with_laplace_torch()
        large_head()
    if "growth" in parts:
        growth("5×5, few channels", 512)


if __name__ == "__main__":
    main(sys.argv[1:] or ["clipping", "influence", "variances", "growth"])

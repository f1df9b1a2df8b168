"""The natural gradient with its defaults on six problems and ten seeds each. Does any run diverge?"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from sklearn import datasets

import jaxconcepts as jc
from experiments.benchmarks.models import Transformer

BATCH_SIZE = 64


class Problem(NamedTuple):
    module: nn.Module
    likelihood: jc.likelihoods.Likelihood
    load: Callable[[], tuple[np.ndarray, np.ndarray]]


class ConvolutionalNetwork(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(-1, 8, 8, 1)
        for channels in (8, 16):
            x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(channels, (3, 3), 2)(x)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=False)(x.reshape(len(x), -1)))


def digits() -> tuple[np.ndarray, np.ndarray]:
    images, labels = datasets.load_digits(return_X_y=True)
    return images / 16, labels


def diabetes(scale: float) -> tuple[np.ndarray, np.ndarray]:
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    return inputs / inputs.std(0), scale * targets[:, None] / targets.std()


def progressions() -> tuple[np.ndarray, np.ndarray]:
    """Arithmetic progressions modulo 13, so the next token takes two earlier ones to predict."""
    start, stride = np.random.default_rng(0).integers(13, size=(2, 1000, 1))
    tokens = (start + stride * np.arange(9)) % 13
    return tokens[:, :-1], tokens[:, 1:]


def perceptron(outputs: int) -> nn.Module:
    return nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(32), nn.relu, nn.Dense(outputs)])


CATEGORICAL, GAUSSIAN = jc.likelihoods.categorical(), jc.likelihoods.gaussian()
PROBLEMS = {
    "MLP": Problem(perceptron(10), CATEGORICAL, digits),
    "CNN, batch norm and dropout": Problem(ConvolutionalNetwork(), CATEGORICAL, digits),
    "transformer": Problem(Transformer(13, 32, blocks=1), CATEGORICAL, progressions),
    "logistic regression, raw columns": Problem(
        nn.Dense(2), CATEGORICAL, functools.partial(datasets.load_breast_cancer, return_X_y=True)
    ),
    "regression, targets × 1e-3": Problem(perceptron(1), GAUSSIAN, functools.partial(diabetes, 1e-3)),
    "regression, targets × 1e3": Problem(perceptron(1), GAUSSIAN, functools.partial(diabetes, 1e3)),
}


def losses(problem: Problem, seeds: int, steps: int) -> np.ndarray:
    """For each seed, the loss on all the data before and after, and the number of rejected steps."""
    module, likelihood, load = problem
    inputs, targets = data = load()

    def model_fn(params: Any, x: jax.Array, statistics: Any, key: jax.Array) -> jax.Array:
        return module.apply({"params": params, **statistics}, x, rngs=key, mutable=["batch_stats"])[0]

    def objective(params: Any, batch: Any, statistics: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        model = functools.partial(model_fn, statistics=statistics, key=key)
        return jc.risk.nll(model, likelihood, params, batch), statistics

    @jax.jit
    def run(key: jax.Array) -> list[jax.Array]:
        statistics = module.init(key, inputs[:2])
        params, model = statistics.pop("params"), functools.partial(model_fn, statistics=statistics, key=key)
        optimizer = jc.optim.natural_gradient(model, likelihood, (inputs[:BATCH_SIZE], None), key=key)
        options = {"batch_size": BATCH_SIZE, "key": key, "model_state": statistics, "model_fn": model_fn}
        result = jc.train.fit(objective, params, optimizer, data, steps=steps, **options)

        def excess(params: Any) -> jax.Array:
            """Without the Gaussian's constant, which would hide a loss of 1e-6."""
            outputs = model(params, inputs)
            return (likelihood.kl if likelihood is GAUSSIAN else likelihood.nll)(outputs, targets).mean()

        return [excess(params), excess(result.params), result.opt_state.rejected]

    return np.array([run(jax.random.key(seed)) for seed in range(seeds)]).T


def main() -> None:
    for name, problem in PROBLEMS.items():
        first, last, rejected = losses(problem, seeds=10, steps=500)
        print(
            f"{name:34}{np.sum(~(last < first))} of 10 diverged; loss {np.median(first):.2g} -> "
            f"{np.median(last):.2g} (worst {np.max(last):.2g}), at most {rejected.max():.0f} steps rejected"
        )


if __name__ == "__main__":
    main()

"""What curvature costs in gradients' worth, and how that grows with the batch and the depth."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxconcepts as jc
from experiments.benchmarks import models
from experiments.benchmarks.timing import take_turns, working_memory

CATEGORICAL = jc.likelihoods.categorical()
STRUCTURES = jc.fisher.diagonal, jc.fisher.kfac, jc.fisher.ekfac


def contenders(
    model: Callable[..., Any], params: Any, batch: Any, **options: Any
) -> dict[str, Callable[[], Any]]:
    gradient = jax.jit(jax.grad(functools.partial(jc.risk.nll, model, CATEGORICAL)))
    arguments = model, CATEGORICAL, params, batch
    basis = jc.fisher.kfac(*arguments, **options).decomposed()
    return {
        "gradient": functools.partial(gradient, params, batch),
        "matvec": functools.partial(jc.fisher.operator(*arguments).matvec, params),
        "diagonal": functools.partial(jc.fisher.diagonal, *arguments, **options),
        "kfac": functools.partial(jc.fisher.kfac, *arguments, **options),
        "ekfac on a basis": functools.partial(jc.fisher.ekfac, *arguments, **options, basis=basis),
    }


def report(title: str, seconds: dict[str, float], unit: dict[str, float] | float) -> None:
    ratios = (
        f"{name} {time / (unit[name] if isinstance(unit, dict) else unit):.1f}"
        for name, time in seconds.items()
    )
    print(f"{title}: {', '.join(ratios)}")


def growth_with_the_batch() -> None:
    params = models.mlp_layers(784, 256, 128, 10)
    batches = {size: (models.random_inputs(size, 784), jnp.zeros(size, int)) for size in (512, 5120)}
    seconds = take_turns(
        {
            f"{size} {name}": call
            for size, batch in batches.items()
            for name, call in contenders(models.mlp, params, batch).items()
        },
        rounds=11,
    )
    small, large = (
        {name.split(" ", 1)[1]: time for name, time in seconds.items() if name.startswith(f"{size} ")}
        for size in batches
    )
    report(
        f"MLP, 512 examples, exact, in gradients of {1e3 * small['gradient']:.1f} ms",
        small,
        small["gradient"],
    )
    report("at ten times the examples, times as long", large, small)
    for size, batch in batches.items():
        memory = working_memory(functools.partial(jc.fisher.diagonal, models.mlp, CATEGORICAL), params, batch)
        print(f"working memory of diagonal at {size} examples: {memory / 1e6:.1f} MB")


def transformer() -> None:
    module, tokens = models.Transformer(1000, 128), jax.random.randint(jax.random.key(0), (32, 64), 0, 1000)
    params = jax.jit(module.init)(jax.random.key(1), tokens)
    seconds = take_turns(
        contenders(module.apply, params, (tokens, tokens), kind="sampled", key=jax.random.key(2)), 7
    )
    report(
        f"transformer, sampled, in gradients of {1e3 * seconds['gradient']:.0f} ms",
        seconds,
        seconds["gradient"],
    )


def growth_with_the_depth() -> None:
    for structure in STRUCTURES:
        seconds = []
        for depth in (4, 40):
            widths = *range(32, 32 + depth), 10  # All different, so that no two layers share a kernel.
            arguments = models.mlp_layers(*widths), (models.random_inputs(64, 32), None)
            start = time.perf_counter()
            jax.jit(functools.partial(structure, models.mlp, CATEGORICAL)).lower(*arguments).compile()
            seconds.append(time.perf_counter() - start)
        print(f"{structure.__name__} compiles in {seconds[0]:.1f} s at 4 layers, {seconds[1]:.1f} s at 40")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["growth_with_the_batch", "transformer", "growth_with_the_depth"]:
        globals()[part]()

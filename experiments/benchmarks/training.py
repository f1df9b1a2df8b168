"""What does `fit` cost beside a hand-written loop, in time and memory, and over a long sweep?"""

import functools
import gc
import itertools
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxconcepts as jc
from experiments.benchmarks import models
from experiments.benchmarks.timing import status, work_in_turns

ADAM, CATEGORICAL = optax.adam(1e-4), jc.likelihoods.categorical()


def mlp(sizes: list[int], examples: int) -> tuple[Callable[..., Any], Any, Any]:
    batch = np.asarray(models.random_inputs(examples, sizes[0])), np.arange(examples, dtype="i") % sizes[-1]
    return models.mlp, models.mlp_layers(*sizes), batch


def transformer() -> tuple[Callable[..., Any], Any, Any]:
    network, tokens = models.Transformer(1000, 128), np.random.default_rng(0).integers(0, 1000, (16, 65), "i")
    batch = tokens[:, :-1], tokens[:, 1:]
    return network.apply, jax.jit(network.init)(jax.random.key(0), batch[0]), batch


def by_hand(objective: Callable[..., Any]) -> Callable[..., Any]:
    """The usual loop: one jitted step that donates the parameters and the state."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(objective)(params, batch)
        updates, state = ADAM.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def loop(params: Any, stream: Any) -> Any:
        state, losses = ADAM.init(params), []
        for batch in stream:
            params, state, loss = step(params, state, batch)
            losses.append(loss)
        return jax.block_until_ready((params, losses))

    return loop


def speed(name: str, problem: tuple[Callable[..., Any], Any, Any], steps: int, seconds: float) -> None:
    model, params, batch = problem
    objective = functools.partial(jc.risk.nll, model, CATEGORICAL)
    loop, placed = by_hand(objective), jax.device_put(batch)
    contenders = {
        "hand": lambda: loop(jax.tree.map(jnp.copy, params), itertools.repeat(batch, steps)),
        "stream": lambda: jc.train.fit(objective, params, ADAM, itertools.repeat(batch), steps=steps),
        "hand on the device": lambda: loop(jax.tree.map(jnp.copy, params), itertools.repeat(placed, steps)),
        "on the device": lambda: jc.train.fit(objective, params, ADAM, itertools.repeat(placed), steps=steps),
        "arrays": lambda: jc.train.fit(objective, params, ADAM, batch, steps=steps),
        "call": lambda: jc.train.fit(objective, params, ADAM, batch, steps=1),
    }
    hand, stream, placed_hand, placed_stream, arrays, call = work_in_turns(list(contenders.values()), seconds)
    # A call traces the objective once, however many steps it takes.
    pairs = (stream, hand), (placed_stream, placed_hand), (arrays, hand)
    ratios = "".join(f"{(own - call) * steps / (steps - 1) / peer:9.2f}" for own, peer in pairs)
    print(f"{name:28}{1e3 * hand / steps:9.3f} ms{ratios}{1e3 * call:11.0f} ms")


def peak(kind: str) -> None:
    """The most resident memory of a run over the parameters' bytes, the caller's parameters included."""
    model, params, batch = mlp([3072] * 9, 8)
    objective = functools.partial(jc.risk.nll, model, CATEGORICAL)
    loop, size = by_hand(objective), sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 2**20
    run = {
        "hand": lambda: loop(params, itertools.repeat(batch, 4))[0],
        "stream": lambda: jc.train.fit(objective, params, ADAM, itertools.repeat(batch), steps=4).params,
        "callback": lambda: (
            jc.train.fit(
                objective, params, ADAM, itertools.repeat(batch), steps=4, callback=id, callback_every=2
            ).params
        ),
        "arrays": lambda: jc.train.fit(objective, params, ADAM, batch, steps=4).params,
    }[kind]
    params = run()  # The compiler's own memory is not the run's.
    gc.collect()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    others = status("VmRSS") - size
    run()
    print(f"{kind:10}{(status('VmHWM') - others) / size:6.2f}")


def sweep(fits: int = 500) -> None:
    """Each rate makes a new program, and the oldest are dropped."""
    model, params, batch = mlp([4, 3], 8)
    began = time.perf_counter()
    for number, rate in enumerate(np.geomspace(1e-4, 1e-1, fits).tolist(), 1):
        jc.train.fit(
            functools.partial(jc.risk.nll, model, CATEGORICAL), params, optax.adam(rate), batch, steps=5
        )
        if number in (10, 50) or number % 100 == 0:
            gc.collect()
            maps = len(pathlib.Path("/proc/self/maps").read_text().splitlines())
            print(
                f"{number:6}{status('VmRSS'):8.0f} MiB{maps:8} maps{time.perf_counter() - began:8.0f} s",
                flush=True,
            )


def speeds(seconds: float | str = 40) -> None:
    """Each model is timed for about `seconds`."""
    print(f"{'':28}{'hand, a step':>12}{'NumPy':>9}{'JAX':>9}{'arrays':>9}{'one-step call':>14}")
    problems = {
        "16-32-10, 32 examples": (mlp([16, 32, 10], 32), 2000),
        "784-256-128-10, 128": (mlp([784, 256, 128, 10], 128), 500),
        "six layers of 768, 32": (mlp([768] * 7, 32), 100),
        "transformer, 16 × 64 tokens": (transformer(), 20),
    }
    for name, (problem, steps) in problems.items():
        speed(name, problem, steps, float(seconds))


def peaks() -> None:
    print("\npeak memory with Adam, in the parameters' bytes", flush=True)
    for kind in ("hand", "stream", "callback", "arrays"):
        subprocess.run([sys.executable, "-m", __spec__.name, "peak", kind], check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        speeds()
        peaks()
        sweep()

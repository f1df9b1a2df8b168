"""The untuned natural gradient beside tuned AdamW, Muon and SOAP, and beside two optimizers without a rate.

Each rival trains for about the same time. The natural gradient then makes longer and shorter runs until
they bracket each rival's loss. Time is in units of a gradient that is timed between the steps, so a machine
whose speed drifts favours nobody. Run it on one core, as with `taskset -c 0`.
"""

import argparse
import functools
import itertools
import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxconcepts as jc
from experiments.benchmarks.tasks import TASKS, Task
from experiments.benchmarks.timing import work_clock

# Each rival's steps, then its arguments. `--search` finds the rate anew, on seed 0.
SETTINGS: dict[str, dict[str, tuple[Any, ...]]] = {
    "autoencoder": {
        "AdamW": (700, 0.02, 0.6, 0.03),
        "Muon": (430, 0.057, 0.9, 0.06),
        "SOAP": (320, 0.028, 0.925, 4),
    },
    "classifier": {
        "AdamW": (750, 0.005, 0.9, 0.0),
        "Muon": (320, 0.04, 0.9, 0.06),
        "SOAP": (340, 0.007, 0.7, 12),
    },
    "resnet": {"AdamW": (540, 0.04, 0.8, 0.03), "Muon": (470, 0.08, 0.9, 0.02), "SOAP": (380, 0.04, 0.7, 12)},
    "gpt": {"AdamW": (220, 0.014, 0.8, 0.03), "Muon": (200, 0.08, 0.8, 0.02), "SOAP": (180, 0.02, 0.7, 8)},
    "vision_transformer": {
        "AdamW": (330, 0.008, 0.8, 0.03),
        "Muon": (280, 0.02, 0.8, 0.005),
        "SOAP": (240, 0.01, 0.8, 8),
    },
    "llama": {"AdamW": (260, 0.007, 0.8, 0.03), "Muon": (210, 0.03, 0.8, 0.01), "SOAP": (180, 0.007, 0.7, 8)},
    "lstm": {"AdamW": (400, 0.06, 0.8, 0.03), "Muon": (370, 0.12, 0.8, 0.03), "SOAP": (300, 0.03, 0.8, 8)},
}
STEPS_A_GRADIENT, LADDER = 10, 1.6


def trapezoid(rate: Any, steps: Any) -> optax.Schedule:
    """Up during the first 5% of the run, and down during the last 60%."""
    return lambda t: rate * jnp.minimum(20 * (t + 1) / steps, 1) * jnp.minimum((1 - t / steps) / 0.6, 1)


def adamw(steps: Any, rate: Any, b1: Any, decay: Any) -> optax.GradientTransformation:
    matrices = functools.partial(jax.tree.map, lambda leaf: leaf.ndim == 2)
    adam = optax.adamw(trapezoid(rate, steps), b1, 0.95, weight_decay=decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1), adam)


def muon(steps: Any, rate: Any, beta: Any, adam_rate: Any) -> optax.GradientTransformation:
    def is_hidden(path: Any, leaf: jax.Array) -> str:
        return str(leaf.ndim == 2 and not any(name in str(path) for name in ("embedding", "head")))

    hidden = optax.contrib.muon(trapezoid(rate, steps), beta=beta)
    parts = {"True": hidden, "False": optax.adam(trapezoid(adam_rate, steps), b2=0.95)}
    return optax.partition(parts, functools.partial(jax.tree.map_with_path, is_hidden))


def soap(steps: Any, rate: Any, b1: Any, refresh_every: Any) -> optax.GradientTransformation:
    return jc.optim.soap(trapezoid(rate, steps), b1, refresh_every=refresh_every)


def prodigy(steps: Any) -> optax.GradientTransformation:
    return optax.contrib.prodigy(trapezoid(1.0, steps), safeguard_warmup=True)


def schedule_free(steps: Any) -> optax.GradientTransformation:
    rate = optax.warmup_constant_schedule(1e-4, 0.0025, 20)  # Its authors' default, with a warm-up.
    return optax.contrib.schedule_free(optax.adam(rate, b1=0), rate)


TUNED = {"AdamW": adamw, "Muon": muon, "SOAP": soap}
UNTUNED = {"Prodigy": prodigy, "schedule-free": schedule_free}


class Run(NamedTuple):
    loss: float
    accuracy: float
    steps: int
    gradients: float
    """The time in the compiled steps, over that of one gradient."""
    compiling: float
    """Seconds for `init`, tracing and compiling."""

    def __str__(self) -> str:
        return (
            f"loss {self.loss:.4g}, accuracy {self.accuracy:.2%} after {self.steps} steps, the time of "
            f"{self.gradients:.0f} gradients; {self.compiling:.1f} s to compile"
        )


class Track:
    """A task, on which each optimizer is compiled once for all its settings."""

    def __init__(self, task: Task) -> None:
        self.task, self.objective = task, functools.partial(jc.risk.nll, task.model, task.likelihood)
        self.gradient, self.model = jax.jit(jax.grad(self.objective)), jax.jit(task.model)
        self.programs: dict[Any, tuple[Any, float]] = {}

    def natural_gradient(self, steps: Any) -> optax.GradientTransformation:
        return jc.optim.natural_gradient(*self.task[:2], self.task.judged_on, steps=steps)

    def run(self, make: Callable[..., Any], seed: int, *settings: Any) -> Run:
        def step(settings: Any, params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
            value, grads = jax.value_and_grad(self.objective)(params, batch)
            optimizer = optax.with_extra_args_support(make(*settings))
            extras = {"batch": batch, "value": value, "value_fn": self.objective}
            updates, state = optimizer.update(grads, state, params, **extras)
            return optax.apply_updates(params, updates), state

        rng, traced = np.random.default_rng(seed), jax.device_put(settings)
        params, batches = self.task.init(rng), self.task.batches(rng)
        self.gradient(params, example := next(batches))
        start, state = work_clock(), make(*settings).init(params)
        if make not in self.programs:
            program = jax.jit(step).lower(traced, params, state, example).compile()
            self.programs[make] = program, work_clock() - start
        (program, compiling), gradients, unit = self.programs[make], 0.0, 1.0
        for count, batch in enumerate(map(jax.device_put, itertools.islice(batches, settings[0]))):
            if count % STEPS_A_GRADIENT == 0:
                unit = timed(self.gradient, params, batch)[1]
            (params, state), seconds = timed(program, traced, params, state, batch)
            gradients += seconds / unit
        if make is schedule_free:
            params = optax.contrib.schedule_free_eval_params(state, params)
        return Run(*self.judged(params), settings[0], gradients, compiling)

    def judged(self, params: Any) -> tuple[float, float]:
        inputs, targets = self.task.judged_on
        outputs = self.model(params, inputs)
        loss = float(jc.risk.empirical(self.task.likelihood.nll(outputs, targets)))
        right = np.argmax(outputs, -1) == targets if outputs.shape != targets.shape else np.nan
        return float(np.nan_to_num(loss, nan=np.inf)), float(np.mean(right))

    def searched(self, make: Callable[..., Any], steps: int, rate: float, *others: Any) -> tuple[Any, ...]:
        """The settings with the rate doubled or halved for as long as that helps."""
        loss = functools.cache(lambda rate: self.run(make, 0, steps, rate, *others).loss)
        for factor in (2, 0.5):
            while loss(factor * rate) < loss(rate):
                rate *= factor
        return steps, rate, *others


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = work_clock()
    return jax.block_until_ready(function(*args)), work_clock() - start


def rivals_on(track: Track, name: str, seed: int, search: bool) -> dict[str, Run]:
    runs = {}
    for rival, make in (TUNED | UNTUNED).items():
        settings = SETTINGS[name].get(rival, SETTINGS[name]["AdamW"][:1])
        if search and rival in TUNED:
            print(f"  {rival}'s settings: {(settings := track.searched(make, *settings))}")
        runs[rival] = track.run(make, seed, *settings)
    return runs


def speed_ups(track: Track, rivals: dict[str, Run], seed: int) -> dict[str, float]:
    """Each rival's time over ours to the same loss. It is 0 if four times the rival's was not enough."""

    def run(steps: float) -> Run:
        print(
            f"  {'natural gradient':18}{(ours := track.run(track.natural_gradient, seed, round(steps)))}",
            flush=True,
        )
        return ours

    best, worst = min(rivals.values()), max(rival for rival in rivals.values() if rival.loss < np.inf)
    runs = [run(rivals["Muon"].steps / LADDER**0.5)]
    while runs[0].loss > best.loss and runs[0].gradients < 4 * best.gradients:
        runs.insert(0, run(runs[0].steps * LADDER))
    while runs[-1].loss < worst.loss and runs[-1].steps > 8:
        runs.append(run(runs[-1].steps / LADDER))
    losses, times = np.log(
        [(np.minimum.accumulate([own.loss for own in runs[::-1]])[::-1]), [own.gradients for own in runs]]
    )
    return {
        name: rival.gradients / np.exp(np.interp(np.log(rival.loss), losses, times, left=np.inf))
        for name, rival in rivals.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--search", action="store_true", help="search for the rivals' rates first")
    parser.add_argument("--cache", type=pathlib.Path, help="a folder that keeps the rivals' runs")
    args = parser.parse_args()
    for name in args.tasks:
        print(name, flush=True)
        track, file = Track(TASKS[name]()), args.cache and args.cache / f"{name} {args.seed}.json"
        if file and file.exists():
            rivals = {rival: Run(*run) for rival, run in json.loads(file.read_text()).items()}
        else:
            rivals = rivals_on(track, name, args.seed, args.search)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(rivals))
        print(*(f"  {rival:18}{run}" for rival, run in rivals.items()), sep="\n", flush=True)
        found = speed_ups(track, rivals, args.seed)
        print(
            "  times as fast as",
            ", ".join(f"{rival} {ratio:.2f}" for rival, ratio in found.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()

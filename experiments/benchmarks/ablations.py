"""What each of the natural gradient's constants is worth: the loss once it is made smaller and larger."""

import argparse
import dataclasses
import itertools
from typing import Any

import jax
import optax

from experiments.benchmarks.optimizers import Track
from experiments.benchmarks.tasks import TASKS, Task
from jaxconcepts.optim._natural._constants import CONSTANTS

DEFAULTS = {
    name: float(value) for name, value in dataclasses.asdict(CONSTANTS).items() if isinstance(value, float)
}
DECAYS = "momentum", "curvature_decay", "easing", "coasting"


def changed(name: str, factor: float) -> dict[str, float]:
    """A decay changes its memory by that factor, and an exponent or a share changes by its root."""
    value = DEFAULTS[name]
    if name in DECAYS:
        return DEFAULTS | {name: max(1 - (1 - value) / factor, 0)}
    return DEFAULTS | {name: value * (factor**0.5 if name in ("size_exponent", "cool_down") else factor)}


def repeating(task: Task) -> Task:
    """One batch again and again, judged on itself."""
    batch = jax.tree.map(lambda part: part[:512], task.judged_on)
    return task._replace(batches=lambda _: itertools.repeat(batch), judged_on=batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="autoencoder", choices=TASKS)
    parser.add_argument("--repeated", action="store_true", help="train on one batch")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("constants", nargs="*", default=list(DEFAULTS))
    args = parser.parse_args()
    task = TASKS[args.task]()
    track = Track(repeating(task) if args.repeated else task)

    def make(steps: Any, constants: dict[str, Any]) -> optax.GradientTransformation:
        vars(CONSTANTS).update(constants)  # Traced, so that one program serves all.
        return track.natural_gradient(steps)

    usual = track.run(make, 0, args.steps, DEFAULTS).loss
    print(f"loss {usual:.4g}; its change with half and with twice the constant:")
    for name in args.constants:
        losses = [track.run(make, 0, args.steps, changed(name, factor)).loss for factor in (0.5, 2)]
        print(f"  {name:22}" + "".join(f"{loss / usual - 1:+8.1%}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()

"""What each of the natural gradient's constants is worth: the loss once it is dropped, halved and doubled."""

import argparse
import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxconcepts as jc
from experiments.benchmarks.optimizers import Track
from experiments.benchmarks.tasks import TASKS, Task
from jaxconcepts.optim._natural._constants import CONSTANTS

DEFAULTS = {
    name: float(value) for name, value in dataclasses.asdict(CONSTANTS).items() if isinstance(value, float)
}
COUNTS = {name: value for name, value in dataclasses.asdict(CONSTANTS).items() if name not in DEFAULTS}
"""These shape the program, so each change compiles anew."""
DECAYS = "momentum", "curvature_decay", "easing", "coasting", "unexplained_decay"


def changed(name: str, factor: float) -> dict[str, float]:
    """A decay changes its memory by that factor, and an exponent or a share changes by its root."""
    value = DEFAULTS[name]
    if name in DECAYS:
        return DEFAULTS | {name: max(1 - (1 - value) / factor, 0.0)}
    return DEFAULTS | {name: value * (factor**0.5 if name in ("size_exponent", "cool_down") else factor)}


def varied(task: Task, examples: int, repeated: bool, dtype: str) -> Task:
    """With smaller batches, or one again and again that it is also judged on, or in a narrower type."""

    def cut(batch: Any) -> Any:
        return jax.tree.map(lambda part: part[:examples], batch)

    def model(*arguments: Any) -> jax.Array:
        narrow = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, arguments)
        return task.model(*narrow).astype(jnp.float32)

    if repeated:
        batch = cut(task.judged_on)
        return task._replace(model=model, batches=lambda _: itertools.repeat(batch), judged_on=batch)
    return task._replace(model=model, batches=lambda rng: map(cut, task.batches(rng)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="autoencoder", choices=TASKS)
    parser.add_argument("--repeated", action="store_true", help="train on one batch")
    parser.add_argument("--examples", type=int, default=512, help="the most in a batch")
    parser.add_argument("--dtype", default="float32", help="in which the model computes")
    parser.add_argument("--structure", default="kfac")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("constants", nargs="*", default=[*DEFAULTS, *COUNTS])
    args = parser.parse_args()
    task = varied(TASKS[args.task](), args.examples, args.repeated, args.dtype)
    track = Track(task)

    def make(steps: Any, constants: dict[str, Any]) -> optax.GradientTransformation:
        vars(CONSTANTS).update(constants)  # Traced, so that one program serves all.
        return jc.optim.natural_gradient(*task[:2], task.judged_on, steps=steps, structure=args.structure)

    def loss_with(name: str, factor: float) -> float:
        if name in DEFAULTS:
            return track.run(make, 0, args.steps, changed(name, factor)).loss
        vars(CONSTANTS).update({name: jax.tree.map(lambda count: math.ceil(factor * count), COUNTS[name])})
        jax.clear_caches()
        loss = Track(task).run(make, 0, args.steps, DEFAULTS).loss
        vars(CONSTANTS).update(COUNTS)
        return loss

    usual = track.run(make, 0, args.steps, DEFAULTS).loss
    print(f"loss {usual:.4g}; its change with a thousandth of the constant, with half and with twice:")
    for name in args.constants:
        losses = [loss_with(name, factor) for factor in (1e-3, 0.5, 2)]
        print(f"  {name:22}" + "".join(f"{loss / usual - 1:+8.1%}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()

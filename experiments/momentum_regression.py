"""What do momentum and a multi-step schedule add on an ill-conditioned regression, with and without noise?

The measure is the loss above the least-squares minimum. The rate is chosen on one set of starts and judged on
another.
"""

import functools

import jax
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxconcepts as jc
from experiments import _harness as lab
from experiments.momentum import CONTENDERS

STEPS, RATES = 400, [0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4]
BATCHES = {"full batch": None, "batches of 8": 8}


def risk(w: jax.Array, batch: tuple) -> jax.Array:
    return jc.risk.empirical(jc.losses.squared_error(batch[0] @ w, batch[1]))


@functools.partial(jax.jit, static_argnames="batch_size")
def descend(
    data: tuple,
    start: jax.Array,
    seed: int,
    rate: float,
    momentum: float,
    gamma: float,
    batch_size: int | None,
) -> jax.Array:
    schedule = jc.optim.multi_step_schedule(rate, [2, 3], gamma, steps_per_epoch=STEPS / 4)
    optimizer, key = jc.optim.gradient_descent(schedule, momentum=momentum), jax.random.key(seed)
    return jc.train.fit(risk, start, optimizer, data, steps=STEPS, batch_size=batch_size, key=key).params


def main(options: lab.Options) -> lab.Comparison:
    (x, y), seeds = map(scale, load_diabetes(return_X_y=True)), options.seeds(20, 6)
    optimum = np.linalg.lstsq(x, y, rcond=None)[0]

    def run(batch_size: int | None, name: str, rate: float, seed: int) -> lab.Results:
        start = np.random.default_rng(seed).normal(0, 0.3, len(optimum))
        w = np.asarray(descend((x, y), start, seed, rate, *CONTENDERS[name], batch_size), float)
        return {"excess_loss": np.mean((x @ (w - optimum)) ** 2)}

    figure, axes = lab.panels(f"{STEPS} steps of regression on diabetes patients, each at its best rate", 2)
    found = {batches: {} for batches in BATCHES}
    for panel, (batches, size) in zip(axes, BATCHES.items(), strict=True):
        for name in CONTENDERS:
            rate = lab.tune(name, functools.partial(run, size, name), RATES, seeds[::2], "excess_loss")[
                "setting"
            ]
            found[batches][name] = lab.sweep(name, functools.partial(run, size, name, rate), seeds[1::2]) | {
                "rate": rate
            }
        lab.table(batches, found[batches], "rate", "excess_loss")
        excess = lab.column(found[batches], "excess_loss")
        for name in "momentum", "schedule":
            lab.answer(
                f"Does {name} end lower than plain?",
                lab.clearly_below(np.log(excess[name]), np.log(excess["plain"])),
            )
        lab.dots(panel, excess, title=batches.capitalize(), xlabel="loss above the minimum")
    axes[0].set_xscale("log")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

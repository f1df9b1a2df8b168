"""Does the absolute loss resist outliers that ruin the squared loss?

The losses are convex and are minimised to the end, so there is nothing to tune.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxconcepts as jc
from experiments import _harness as lab

LOSSES = {"squared": jc.losses.squared_error, "absolute": jc.losses.absolute_error, "Huber": jc.losses.huber}
PERCENTS, TRAINING, STEPS = [0, 2, 5, 10, 20, 30], 300, 1000


def load(seed: int, percent: int, *, inputs_too: bool) -> tuple[tuple, tuple]:
    """Training data of which some targets are 10 deviations too high, and clean test data."""
    x, y = map(scale, load_diabetes(return_X_y=True))
    order = np.random.default_rng(seed).permutation(len(y))
    x, y, spoilt = np.c_[np.ones(len(y)), x][order], y[order], TRAINING * percent // 100
    y[:spoilt] += 10
    x[:spoilt, 1] += 10 * inputs_too
    return (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:])


@functools.partial(jax.jit, static_argnames="loss")
def regress(loss: Callable, training: tuple, test: tuple) -> lab.Results:
    def risk(w: jax.Array, batch: tuple) -> jax.Array:
        return jc.risk.empirical(loss(batch[0] @ w, batch[1]))

    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, STEPS))
    w = jc.train.fit(risk, np.zeros(training[0].shape[1]), optimizer, training, steps=STEPS).params
    return {"error": jc.risk.empirical(jc.losses.squared_error(test[0] @ w, test[1])) ** 0.5}


def main(options: lab.Options) -> lab.Comparison:
    def run(name: str, inputs_too: bool, seed: int, percent: int) -> lab.Results:
        return regress(LOSSES[name], *load(seed, percent, inputs_too=inputs_too))

    places, seeds = ["targets", "targets and an input"], options.seeds(20, 3)
    found = {}
    for name in LOSSES:
        errors = lab.sweep(name, functools.partial(run, name), [False, True], seeds, PERCENTS)["error"]
        found[name] = dict(zip(places, errors, strict=True)) | {"clean": errors[0, :, 0]}
        found[name] |= {f"10% {place}": found[name][place][:, PERCENTS.index(10)] for place in places}
    lab.table("test RMS error", found, "clean", *(f"10% {place}" for place in places))
    for place in places:
        harm = found["absolute"][f"10% {place}"].mean() / found["absolute"]["clean"].mean()
        lab.answer(
            f"With outliers in 10% of the {place}, does the absolute loss lose under a tenth?", harm < 1.1
        )

    figure, axes = lab.panels("Linear regression on diabetes patients, tested on clean data", 2)
    for panel, place in zip(axes, places, strict=True):
        labels = {"xlabel": "outliers in the training data (%)", "ylabel": "test RMS error / deviation"}
        lab.bands(panel, PERCENTS, lab.column(found, place), title=f"Outliers in the {place}", **labels)
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""If the 0-1 loss is what counts, why train on the log loss?"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import jaxconcepts as jc
from experiments import _harness as lab

STEPS, STEP_SIZES = 500, [0.003, 0.01, 0.03, 0.1, 0.3]


def load(seed: int) -> list[tuple]:
    """Training, validation and test tumours. The test set never depends on the seed."""
    x, y = load_breast_cancer(return_X_y=True)
    x, order = np.c_[np.ones(len(y)), scale(x)], np.random.default_rng(0).permutation(len(y))
    np.random.default_rng(seed).shuffle(order[:350])
    return [(x[rows], y[rows]) for rows in np.split(order, [230, 350])]


def zero_one(w: jax.Array, batch: tuple) -> jax.Array:
    return jc.risk.empirical(jc.losses.zero_one(batch[0] @ w > 0, batch[1]))


def log_loss(w: jax.Array, batch: tuple) -> jax.Array:
    return jc.risk.empirical(jc.losses.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]))


def descend(risk: Callable, start: jax.Array, data: tuple, size: float, _: jax.Array) -> jax.Array:
    return jc.train.fit(risk, start, jc.optim.gradient_descent(size), data, steps=STEPS).params


def search(risk: Callable, start: jax.Array, data: tuple, size: float, key: jax.Array) -> jax.Array:
    """Take each random step that does no harm, which needs no gradient."""

    def step(w: jax.Array, noise: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(risk(w + noise, data) <= risk(w, data), w + noise, w), None

    return jax.lax.scan(step, start, size * jax.random.normal(key, (STEPS, len(start))))[0]


@functools.partial(jax.jit, static_argnames=["method", "risk"])
def train(
    method: Callable, risk: Callable, start: jax.Array, data: list, size: float, seed: int
) -> lab.Results:
    w = method(risk, start, data[0], size, jax.random.key(seed))
    names = "training_error", "validation_error", "test_error"
    errors = {name: 100 * zero_one(w, batch) for name, batch in zip(names, data, strict=True)}
    return errors | {"start": start, "end": w, "distance_moved": jnp.linalg.norm(w - start)}


def main(options: lab.Options) -> lab.Comparison:
    seeds = options.seeds(20, 3)
    splits = {seed: load(seed) for seed in seeds}

    def run(method: Callable, risk: Callable, size: float, seed: int) -> lab.Results:
        start = np.random.default_rng(seed).normal(0, 0.1, 31)
        return train(method, risk, start, splits[seed], size, seed)

    contenders = {
        "0-1, descent": (descend, zero_one),
        "0-1, random search": (search, zero_one),
        "log, descent": (descend, log_loss),
    }
    found = {
        name: lab.tune(name, functools.partial(run, *how), STEP_SIZES, seeds)
        for name, how in contenders.items()
    }
    lab.table("loss, method", found, "setting", "distance_moved", "training_error", "test_error")
    errors = lab.column(found, "test_error")
    better = lab.clearly_below(errors["log, descent"], errors["0-1, random search"])
    lab.answer("Does the log loss give fewer test errors than minimising the errors themselves?", better)

    figure, (line, ends) = lab.panels("A linear classifier of breast tumours", 2)
    start, end, along = (
        found["log, descent"]["start"][0],
        found["log, descent"]["end"][0],
        np.linspace(-0.1, 0.4, 400),
    )
    for name, risk in {"0-1 loss": zero_one, "log loss (nats)": log_loss}.items():
        heights = jax.jit(jax.vmap(risk, (0, None)))(
            start + np.outer(along, end - start), splits[seeds[0]][0]
        )
        line.semilogy(along, heights, label=name)
    line.set(xlabel="share of the way from the start to the fit", ylabel="training risk")
    line.legend(fontsize="small")
    lab.dots(ends, errors, xlabel="test error (%)", xscale="log")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""What paths do full, mini-batch and stochastic descent take over the loss of a four-point regression?"""

import functools

import jax
import numpy as np

import jaxconcepts as jc
from experiments import _harness as lab

DATA = np.array([[1.0, 4], [2, 5], [5, 1], [4, 2]]), np.array([19.0, 26, 19, 20])  # y = 3x₁ + 4x₂ exactly.
START, RATE, STEPS, TARGET = np.array([0.5, 5.0]), 0.012, 100, 1e-4
SIZES = {"full (4)": 4, "mini-batch (2)": 2, "stochastic (1)": 1}
DESCENT = jc.optim.gradient_descent(RATE)


def loss(w: jax.Array, batch: tuple = DATA) -> jax.Array:
    x, y = batch
    return jc.risk.empirical(jc.losses.squared_error(x @ w, y))


@jax.jit
def step(w: jax.Array, state: jc.optim.GradientDescentState, batch: tuple) -> tuple:
    update, state = DESCENT.update(jax.grad(loss)(w, batch), state)
    return w + update, state


losses_at = jax.jit(jax.vmap(loss))


def descend(size: int, seed: int) -> lab.Results:
    path, state = [START], DESCENT.init(START)
    for batch in jc.train.batches(jax.random.key(seed), DATA, size, steps=STEPS):
        w, state = step(path[-1], state, batch)
        path.append(np.asarray(w))
    losses = np.asarray(losses_at(np.array(path)))
    steps = np.flatnonzero(losses <= TARGET)[0]
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    return {
        "path": np.array(path),
        "losses": losses,
        "steps": steps,
        "examples": steps * size,
        "path_length": length,
    }


def main(options: lab.Options) -> lab.Comparison:
    seeds = options.seeds(10, 3)
    found = {name: lab.sweep(name, functools.partial(descend, size), seeds) for name, size in SIZES.items()}
    lab.table(f"to a loss of {TARGET}", found, "steps", "examples", "path_length")

    figure, (plane, curves) = lab.panels(f"Three kinds of descent on four points, all at rate {RATE}", 2)
    grid = np.stack(np.meshgrid(np.linspace(0.2, 3.6, 80), np.linspace(3.5, 6.2, 80)), axis=-1)
    heights = losses_at(grid.reshape(-1, 2)).reshape(80, 80)
    plane.clabel(plane.contour(*grid.T, heights.T, [0.3, 1, 3, 10, 20, 40], colors="0.75"), fontsize=7)
    for name, runs in found.items():
        plane.plot(*runs["path"][0].T, ".-", label=name)
    plane.plot(3, 4, "k*", label="minimum")
    plane.set(xlabel="w₁", ylabel="w₂", title="One run of each, over the loss")
    plane.legend(fontsize="small")
    early = {name: runs["losses"][:, :60] for name, runs in found.items()}
    lab.bands(curves, range(60), early, xlabel="steps", ylabel="loss on all four points", yscale="log")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

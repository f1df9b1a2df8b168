"""Where does the empirical Fisher mislead?

The model is a line through Engel's incomes and food bills, with noise of variance 1. Its true Fisher is the
same everywhere, while the empirical one grows with the squared residuals.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import engel

import jaxconcepts as jc
from experiments import _harness as lab

GAUSSIAN, STEPS, RATES = jc.likelihoods.gaussian(), 30, [0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]
KINDS = {"true Fisher": "exact", "empirical Fisher": "empirical"}


def model(w: jax.Array, x: jax.Array) -> jax.Array:
    return x @ w


@functools.partial(jax.jit, static_argnames="kind")
def descend(kind: str, batch: tuple, optimum: jax.Array, start: jax.Array, rate: float) -> lab.Results:
    loss = functools.partial(jc.risk.nll, model, GAUSSIAN, batch=batch)

    def step(w: jax.Array, _: None) -> tuple[jax.Array, tuple]:
        matrix = jc.fisher.dense(model, GAUSSIAN, w, batch, kind=kind)
        return w - rate * matrix.solve(jax.grad(loss)(w), damping=1e-6), (w, matrix.trace())

    path, traces = jax.lax.scan(step, start, length=STEPS)[1]
    distances = jnp.maximum(jnp.linalg.norm(path - optimum[None], axis=1), 1e-5)  # Below lies rounding.
    return {
        "path": path,
        "distances": distances,
        "final_distance": distances[-1],
        "trace": traces[0],
    }


def main(options: lab.Options) -> lab.Comparison:
    income, food = np.log(engel.load().data.to_numpy().T)
    x = np.c_[np.ones(len(income)), (income - income.mean()) / income.std() + 1]
    fitted = x @ np.linalg.lstsq(x, food, rcond=None)[0]
    y = (food - food.mean()) / np.std(
        food - fitted
    )  # In units of the noise, so that the model is about right.
    optimum, seeds = np.linalg.lstsq(x, y, rcond=None)[0], options.seeds(20, 6)

    def run(kind: str, rate: float, seed: int) -> lab.Results:
        return descend(kind, (x, y), optimum, optimum + np.random.default_rng(seed).normal(0, 10, 2), rate)

    found, offsets = {}, np.logspace(-2, 1.5, 15)
    for name, kind in KINDS.items():
        rate = lab.tune(name, functools.partial(run, kind), RATES, seeds[::2], by="final_distance")["setting"]
        found[name] = lab.sweep(name, functools.partial(run, kind, rate), seeds[1::2]) | {"rate": rate}
        for label, targets in {"noisy": y, "noiseless": x @ optimum}.items():
            traces = [
                descend(kind, (x, targets), optimum, optimum + offset / 2**0.5, 0.0)["trace"]
                for offset in offsets
            ]
            found[name][label] = np.array(traces)
        found[name] |= {
            "trace_at_the_optimum": found[name]["noisy"][0],
            "far_away": found[name]["noisy"][-1],
            "at_a_perfect_fit": found[name]["noiseless"][0],
        }
    lab.table(
        "matrix", found, "rate", "final_distance", "trace_at_the_optimum", "far_away", "at_a_perfect_fit"
    )
    true, empirical = found.values()
    for name in "trace_at_the_optimum", "far_away", "at_a_perfect_fit":
        where = name.removeprefix("trace_").replace("_", " ")
        lab.answer(f"Are the traces within a factor of 2 {where}?", 0.5 < empirical[name] / true[name] < 2)

    figure, (ratios, plane, curves) = lab.panels(
        "The empirical Fisher against the true one, in linear regression", 3
    )
    ratios.axhline(1, color="k", linestyle=":")
    for label, color in {"noisy": "C2", "noiseless": "C4"}.items():
        ratios.loglog(offsets, empirical[label] / true[label], color=color, label=f"{label} targets")
    ratios.set(xlabel="distance from the optimum", ylabel="empirical trace / true trace")
    ratios.legend(fontsize="small")
    for index, (name, runs) in enumerate(found.items()):
        plane.plot(*runs["path"].T, ".-", color=f"C{index}", linewidth=0.7, markersize=3)[0].set_label(name)
    plane.plot(*optimum, "k*", label="optimum")
    plane.set(xlabel="intercept", ylabel="slope", title="Preconditioned descent")
    plane.legend(fontsize="small")
    lab.bands(
        curves,
        range(STEPS),
        lab.column(found, "distances"),
        xlabel="step",
        ylabel="distance from the optimum",
        yscale="log",
        title="Each at its best rate",
    )
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

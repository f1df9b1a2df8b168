"""Fitting a Gaussian q to a mixture p, does KL(p ‖ q) cover both modes and KL(q ‖ p) pick one?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxconcepts as jc
from experiments import _harness as lab

GRID = np.linspace(-25, 25, 501)  # Fine and wide enough for sums to stand for integrals.
GAPS, SHOWN, STEPS = [1, 2, 3, 4, 5, 6, 7, 8, 10], 8, 600
DIRECTIONS = {"KL(p ‖ q)": False, "KL(q ‖ p)": True}


def gaussian(mean: float, log_std: float) -> jax.Array:
    return -(((GRID - mean) / jnp.exp(log_std)) ** 2) / 2


def mixture(gap: float) -> jax.Array:
    return jnp.logaddexp(gaussian(-gap / 2, 0.0), gaussian(gap / 2, 0.0))


@functools.partial(jax.jit, static_argnames="reverse")
def fit(start: jax.Array, gap: float, reverse: bool) -> lab.Results:
    def divergence(params: jax.Array, p: jax.Array) -> jax.Array:
        q = gaussian(*params)
        return jc.information.kl_from_logits(q, p) if reverse else jc.information.kl_from_logits(p, q)

    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, STEPS), b2=0.9)
    result = jc.train.fit(divergence, start, optimizer, mixture(gap), steps=STEPS)
    mean, log_std = result.params
    q, p = jc.information.softmax(jnp.stack([gaussian(mean, log_std), mixture(gap)])) / (GRID[1] - GRID[0])
    return {"|mean|": jnp.abs(mean), "std": jnp.exp(log_std), "KL": result.losses[-1], "q": q, "p": p}


def main(options: lab.Options) -> lab.Comparison:
    def run(reverse: bool, seed: int, gap: float) -> lab.Results:
        return fit(np.random.default_rng(seed).normal(0, [3, 0.3]), gap, reverse)

    found, shown = {}, {}
    for name, reverse in DIRECTIONS.items():
        found[name] = lab.sweep(name, functools.partial(run, reverse), options.seeds(20, 4), GAPS)
        shown[name] = {key: values[:, GAPS.index(SHOWN)] for key, values in found[name].items()}
        shown[name]["%_on_one_mode"] = 100 * np.mean(shown[name]["|mean|"] > SHOWN / 4)
    lab.table(f"modes {SHOWN} apart", shown, "|mean|", "std", "KL", "%_on_one_mode")
    forward, reverse = found.values()
    lab.answer(
        "Does KL(p ‖ q) match the mixture's spread?",
        np.allclose(forward["std"], np.hypot(1, np.divide(GAPS, 2)), rtol=0.01),
    )
    lab.answer("Does KL(q ‖ p) always pick a mode?", np.all(reverse["|mean|"] > np.divide(GAPS, 4)))

    figure, (densities, spreads) = lab.panels("One Gaussian q fitted to a mixture p, from random starts", 2)
    densities.fill_between(GRID, shown["KL(p ‖ q)"]["p"][0], color="0.85", label="p")
    for index, (name, fits) in enumerate(shown.items()):
        densities.plot(GRID, fits["q"].T, color=f"C{index}", linewidth=1)[0].set_label(name)
    densities.set(xlabel="x", ylabel="density", xlim=(-10, 10), ylim=(0, 0.55), title=f"Modes {SHOWN} apart")
    densities.legend(fontsize="small", ncols=3, loc="upper center")
    lab.bands(
        spreads,
        GAPS,
        lab.column(found, "std"),
        xlabel="distance between the modes",
        ylabel="standard deviation of q",
    )
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

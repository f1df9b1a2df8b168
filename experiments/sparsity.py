"""How do the L1, L2 and elastic-net paths differ, and which are sparse?

The data are the diabetes patients' 10 features, and 30 more of pure noise.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxconcepts as jc
from experiments import _harness as lab

REAL, NOISE, STRENGTHS = 10, 30, np.logspace(-3, 1.5, 28)
PROXES = {
    "L1": jc.penalties.prox_l1,
    "elastic net": functools.partial(jc.penalties.prox_elastic_net, beta=5.0),
    "L2": lambda w, step, strength: w / (1 + 2 * step * strength),
}


def load(seed: int) -> list[tuple]:
    """100 patients to train on, 100 to tune on and 242 to test on."""
    (x, y), rng = map(scale, load_diabetes(return_X_y=True)), np.random.default_rng(seed)
    x = np.c_[x, rng.normal(size=(len(y), NOISE))]
    return [(x[rows], y[rows]) for rows in np.split(rng.permutation(len(y)), [100, 200])]


def risk(w: jax.Array, batch: tuple) -> jax.Array:
    return jc.risk.empirical(jc.losses.squared_error(batch[0] @ w, batch[1]))


@functools.partial(jax.jit, static_argnames="prox")
def trace_path(prox: Callable, training: tuple, validation: tuple, test: tuple) -> lab.Results:
    curvature = 2 * jnp.linalg.norm(training[0], 2) ** 2 / len(training[0])

    def solve(strength: float) -> tuple[jax.Array, jax.Array, jax.Array]:
        fista = jc.optim.proximal_gradient(
            1 / curvature, functools.partial(prox, strength=strength), accelerate=True
        )
        w = jc.optim.proximal_params(
            jc.train.fit(risk, jnp.zeros(REAL + NOISE), fista, training, steps=500).opt_state
        )
        return w, risk(w, validation), risk(w, test)

    path, validation_errors, test_errors = jax.lax.map(solve, STRENGTHS)
    chosen = validation_errors.argmin()
    return {
        "path": path,
        "nonzero": jax.vmap(jc.penalties.lp_norm, (0, None))(path, 0),
        "test_errors": test_errors,
        "test_error": test_errors[chosen],
        "real_kept": jnp.count_nonzero(path[chosen, :REAL]),
        "noise_kept": jnp.count_nonzero(path[chosen, REAL:]),
    }


def main(options: lab.Options) -> lab.Comparison:
    def run(name: str, seed: int) -> lab.Results:
        return trace_path(PROXES[name], *load(seed))

    found = {name: lab.sweep(name, functools.partial(run, name), options.seeds(20, 3)) for name in PROXES}
    lab.table("at the best strength", found, "test_error", "real_kept", "noise_kept")
    lab.answer("Does L2 ever give a zero?", np.any(found["L2"]["nonzero"] < REAL + NOISE))
    lab.answer(
        "Does L1 predict better than L2 here?",
        lab.clearly_below(found["L1"]["test_error"], found["L2"]["test_error"]),
    )
    lab.answer("Does L1 drop all the noise in most runs?", np.median(found["L1"]["noise_kept"]) == 0)

    figure, (paths, (counts, errors, kept)) = lab.panels(
        "Penalised regression on 10 real and 30 noise features", 3, 2
    )
    x = {"xlabel": "strength", "xscale": "log"}
    for panel, (name, runs) in zip(paths, found.items(), strict=True):
        panel.plot(STRENGTHS, runs["path"][0, :, REAL:], color="0.8", linewidth=0.7)[0].set_label("noise")
        panel.plot(STRENGTHS, runs["path"][0, :, :REAL], color="k", linewidth=1)[0].set_label("real")
        panel.set(title=f"{name}, one run", ylabel="weight", ylim=(-0.6, 0.6), **x)
        panel.legend(fontsize="small")
    lab.bands(counts, STRENGTHS, lab.column(found, "nonzero"), ylabel="weights that are not zero", **x)
    lab.bands(
        errors, STRENGTHS, lab.column(found, "test_errors"), ylabel="test squared error / variance", **x
    )
    lab.dots(kept, lab.column(found, "noise_kept"), xlabel="noise features kept at the best strength")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

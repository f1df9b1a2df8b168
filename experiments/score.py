"""Does the score have mean zero, and is its variance the Fisher information?

The density is a Gamma fitted to Engel's household incomes, whose information is known in closed form.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats
from statsmodels.datasets import engel

import jaxconcepts as jc
from experiments import _harness as lab


def log_prob(params: jax.Array, income: jax.Array) -> jax.Array:
    shape, scale = params
    return (shape - 1) * jnp.log(income / scale) - income / scale - jnp.log(scale) - jax.lax.lgamma(shape)


@jax.jit
def measure(params: jax.Array, incomes: jax.Array) -> lab.Results:
    return {
        "scores": jc.fisher.per_sample_scores(log_prob, params, incomes),
        "E[s sᵀ]": jc.fisher.expected_information(log_prob, params, incomes).to_dense(),
        "−E[∇² log p]": jc.fisher.observed_information(log_prob, params, incomes).to_dense(),
    }


def main(options: lab.Options) -> lab.Comparison:
    incomes = engel.load().data["income"].to_numpy() / 100
    shape, _, scale = stats.gamma.fit(incomes, floc=0)
    exact = np.array([[special.polygamma(1, shape), 1 / scale], [1 / scale, shape / scale**2]])
    count = options.pick(20_000, 5000)
    sources = {
        "the model": lambda rng: rng.gamma(shape, scale, count),
        "another scale": lambda rng: rng.gamma(shape, 1.2 * scale, count),
        "real incomes": lambda rng: rng.choice(incomes, count),
    }

    def run(source: str, seed: int) -> lab.Results:
        return measure(np.array([shape, scale]), sources[source](np.random.default_rng(seed)))

    found = {name: lab.sweep(name, functools.partial(run, name), options.seeds(20, 5)) for name in sources}
    for runs in found.values():
        scores = runs["scores"][..., 1]
        runs["mean_score"], runs["variance"] = scores.mean(axis=1), scores.var(axis=1)
        runs["curvature"], runs["closed_form"] = runs["−E[∇² log p]"][:, 1, 1], exact[1, 1]
    lab.table("of the scale, drawing from", found, "mean_score", "variance", "curvature", "closed_form")
    for name, runs in found.items():
        scores = runs["scores"].reshape(-1, 2)
        lab.answer(
            f"Drawing from {name}: is the mean score zero?",
            all(np.abs(scores.mean(axis=0)) < 4 * stats.sem(scores)),
        )
        lab.answer(
            "  Is its covariance within 5% of the information?",
            np.allclose(np.cov(scores.T), exact, rtol=0.05),
        )

    figure, (spread, ratios) = lab.panels("The score of a Gamma density fitted to household incomes", 2)
    for index, (name, runs) in enumerate(found.items()):
        spread.hist(
            runs["scores"][0, :, 1], np.linspace(-4, 8, 37), density=True, histtype="step", label=name
        )
        spread.axvline(runs["mean_score"].mean(), color=f"C{index}", linestyle=["-", "--", ":"][index])
    spread.set(xlabel="score of the scale (upright lines: means)", ylabel="density")
    spread.legend(title="draws from", fontsize="small")
    groups = {
        f"{name}: {kind}": np.trace(runs[kind], axis1=1, axis2=2) / np.trace(exact)
        for name, runs in found.items()
        for kind in ("E[s sᵀ]", "−E[∇² log p]")
    }
    lab.dots(ratios, groups, xlabel="trace / that of the closed form")
    ratios.axvline(1, color="k", linestyle=":")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""Do maximum-likelihood estimates reach the Cramér-Rao bound, and do their 95% intervals cover 95%?

A logistic regression on real voters of 1996 is taken for the truth, and their votes are drawn from it anew.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from statsmodels.datasets import anes96

import jaxconcepts as jc
from experiments import _harness as lab

REPEATS, BERNOULLI = 500, jc.likelihoods.bernoulli()


def model(w: jax.Array, x: jax.Array) -> jax.Array:
    return x @ w


@jax.jit
def estimate(truth: jax.Array, x: jax.Array, elections: jax.Array, present: jax.Array) -> lab.Results:
    """Fit each election. Absent voters get no weight, so that one compiled program serves every size."""

    def fit(votes: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        found = jc.inference.maximum_likelihood(model, BERNOULLI, jnp.zeros_like(truth), (x, votes, present))
        low, high = found.intervals(0.95)
        return found.params, (low < truth) & (truth < high), found.converged

    estimates, covered, converged = jax.lax.map(fit, elections)
    bound = jc.inference.standard_errors(jc.fisher.dense(model, BERNOULLI, truth, (x, None, present))) ** 2
    kept = converged[:, None]  # Separable votes have no estimate.
    return {
        "variance_/_bound": jnp.mean(jnp.var(estimates, axis=0, ddof=1, where=kept) / bound),
        "%_covered": 100 * jnp.mean(covered, where=kept),
        "%_bias": 100 * (jnp.mean(estimates[:, 1], where=converged) / truth[1] - 1),
        "%_separable": 100 * jnp.mean(~converged),
        "z": jnp.where(converged, estimates[:, 1] - truth[1], jnp.nan) / jnp.sqrt(bound[1]),
    }


def main(options: lab.Options) -> lab.Comparison:
    survey, sizes = anes96.load().data, options.pick([30, 60, 120, 240, 944], [30, 944])
    x = np.c_[np.ones(len(survey)), scale(survey[["selfLR", "age", "income"]].to_numpy())]
    truth = LogisticRegression(C=1e9, fit_intercept=False).fit(x, survey["vote"]).coef_[0]

    def run(seed: int, size: int) -> lab.Results:
        rng = np.random.default_rng([seed, size])
        return estimate(
            truth, x, rng.random((REPEATS, len(x))) < expit(x @ truth), rng.permutation(len(x)) < size
        )

    runs = lab.sweep("surveys", run, options.seeds(), sizes)
    found = {size: {name: values[:, i] for name, values in runs.items()} for i, size in enumerate(sizes)}
    lab.table("voters", found, "variance_/_bound", "%_covered", "%_bias", "%_separable")
    for size in sizes[0], sizes[-1]:
        lab.answer(
            f"With {size} voters, is the variance within 10% of the bound?",
            found[size]["variance_/_bound"].mean() < 1.1,
        )
        lab.answer("  Is the coverage within a point of 95%?", abs(found[size]["%_covered"].mean() - 95) < 1)

    figure, (variance, coverage, shape) = lab.panels(
        f"Logistic regression on {REPEATS} simulated elections a seed", 3
    )
    variance.axhline(1, color="k", linestyle=":", label="Cramér-Rao bound")
    lab.bands(
        variance,
        sizes,
        {"estimates": runs["variance_/_bound"]},
        xlabel="voters",
        ylabel="variance / bound",
        xscale="log",
    )
    coverage.axhline(95, color="k", linestyle=":", label="promised")
    lab.bands(
        coverage,
        sizes,
        {"95% intervals": runs["%_covered"]},
        xlabel="voters",
        ylabel="coverage (%)",
        xscale="log",
        ylim=(90, 100),
    )
    z = np.linspace(-4, 8, 49)
    for size in sizes[0], sizes[-1]:
        shape.hist(found[size]["z"].ravel(), z, density=True, histtype="step", label=f"{size} voters")
    shape.plot(z, np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), "k:", label="standard normal")
    shape.set(xlabel="error of the largest slope / √bound", ylabel="density")
    shape.legend(fontsize="small")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

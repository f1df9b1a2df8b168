"""Does empirical risk near expected risk as the sample grows, and is structural risk better on few?

The 442 diabetes patients stand for a population, so the expected risk is known exactly. A sample is drawn
from them with replacement, and held as a count for each patient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import jaxconcepts as jc
from experiments import _harness as lab

SIZES, FOLDS = [16, 32, 64, 128, 512, 2048], 4
STRENGTHS = np.logspace(-3, 1, 9)


@jax.jit
def compare(features: jax.Array, targets: jax.Array, folds: jax.Array) -> lab.Results:
    def losses(w: jax.Array) -> jax.Array:
        return jc.losses.squared_error(features @ w[1:] + w[0], targets)

    def minimize(counts: jax.Array, strength: float) -> jax.Array:
        def risk(w: jax.Array) -> jax.Array:
            return jc.risk.structural(losses(w), jc.penalties.l2(w[1:]), strength, counts)

        zero = jnp.zeros(features.shape[1] + 1)  # One Newton step minimises a quadratic.
        return -jnp.linalg.pinv(jax.hessian(risk)(zero), hermitian=True) @ jax.grad(risk)(zero)

    def cross_validate(strength: float) -> jax.Array:
        return jax.vmap(lambda fold: jc.risk.empirical(losses(minimize(sample - fold, strength)), fold))(
            folds
        ).mean()

    sample = folds.sum(axis=0)
    strength = jnp.asarray(STRENGTHS)[jnp.argmin(jax.vmap(cross_validate)(STRENGTHS))]
    plain, penalized = jax.vmap(lambda strength: losses(minimize(sample, strength)))(jnp.array([0, strength]))
    return {
        "empirical": jc.risk.empirical(plain, sample),
        "expected": jc.risk.empirical(plain),
        "structural": jc.risk.empirical(penalized),
    }


def main(options: lab.Options) -> lab.Results:
    features, targets = map(scale, load_diabetes(return_X_y=True))

    def run(seed: int, size: int) -> lab.Results:
        chances = np.full(len(targets), 1 / len(targets))
        return compare(
            features, targets, np.random.default_rng([seed, size]).multinomial(size // FOLDS, chances, FOLDS)
        )

    found = lab.sweep("samples", run, options.seeds(200, 20), SIZES)
    found["gap"] = found["expected"] - found["empirical"]
    rows = {size: {name: values[:, i] for name, values in found.items()} for i, size in enumerate(SIZES)}
    lab.table("samples", rows, *found)
    lab.answer("Does the gap shrink with each size?", all(np.diff(np.median(found["gap"], axis=0)) < 0))
    for size in SIZES[0], SIZES[-1]:
        better = lab.clearly_below(np.log(rows[size]["structural"]), np.log(rows[size]["expected"]))
        lab.answer(f"Does structural risk pick a better model from {size} samples?", better)

    figure, (left, right) = lab.panels("Linear regression on samples of diabetes patients", 2)
    labels = {"xlabel": "sample size", "xscale": "log", "ylabel": "squared error / variance"}
    risks = {"empirical risk": found["empirical"], "expected risk": found["expected"]}
    lab.bands(left, SIZES, risks, title="The model of least empirical risk", ylim=(0, 2), **labels)
    chosen = {
        "structural risk (L2, cross-validated)": found["structural"],
        "empirical risk": found["expected"],
    }
    lab.bands(right, SIZES, chosen, title="Expected risk of the model chosen by…", ylim=(0, 2), **labels)
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""Does a Laplace approximation calibrate an overconfident classifier, and as well as a temperature does?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

TEMPERATURES, PRECISIONS = [1.2, 1.4, 1.7, 2.0, 2.4, 3.0], [3.0, 10.0, 30.0, 100.0, 300.0, 1000.0]
DRAWS, BINS = 50, 10


@functools.partial(jax.jit, static_argnames="steps")
def train(params: PyTree, data: digits.Batch, seed: int, steps: int) -> jc.inference.Laplace:
    """The posterior whose prior precision maximises the evidence."""
    params = digits.fit(digits.mlp_loss, params, data, seed, steps, rate=0.05, weight_decay=1e-4).params
    return jc.inference.laplace(
        jc.fisher.kfac(digits.mlp, jc.likelihoods.categorical(), params, data), params
    )


@jax.jit
def averaged(posterior: jc.inference.Laplace, x: Array, linearize: bool) -> Array:
    """The log of the class probabilities' mean over draws of the weights."""

    def probabilities(key: Array) -> Array:
        drawn = posterior.sample(key)
        change = jax.tree.map(jnp.subtract, drawn, posterior.params)
        logits, slope = jax.jvp(lambda params: digits.mlp(params, x), (posterior.params,), (change,))
        return jc.information.softmax(jnp.where(linearize, logits + slope, digits.mlp(drawn, x)))

    return jnp.log(jax.lax.map(probabilities, jax.random.split(jax.random.key(0), DRAWS)).mean(axis=0))


@jax.jit
def judge(logits: Array, data: digits.Splits) -> lab.Results:
    """Score the logits of the validation digits followed by the test digits."""
    (tuning, logits), labels = jnp.split(logits, [len(data.validation[1])]), data.test[1]
    confidence, right = jc.information.softmax(logits).max(axis=-1), logits.argmax(axis=-1) == labels
    order = jnp.argsort(confidence).reshape(BINS, -1)
    confidence, accuracy = 100 * confidence[order].mean(axis=1), 100 * right[order].mean(axis=1)
    return {
        "validation_loss": digits.log_loss(tuning, data.validation[1]),
        "test_loss": digits.log_loss(logits, labels),
        "test_error": 100 - accuracy.mean(),
        "calibration_error": jnp.abs(confidence - accuracy).mean(),
        "overconfidence": confidence - accuracy,
    }


def main(options: lab.Options) -> lab.Comparison:
    seeds, trials = options.seeds(), options.pick(slice(None), slice(1, None, 3))
    splits = {seed: digits.load(seed, 1000) for seed in seeds}
    posteriors = {
        seed: train(digits.mlp_init(seed), splits[seed].training, seed, options.pick(1000, 400))
        for seed in seeds
    }

    def run(method: str, setting: float | str, seed: int) -> lab.Results:
        data, posterior = splits[seed], posteriors[seed]
        x = np.concatenate([data.validation[0], data.test[0]])
        if method == "temperature":
            return judge(jax.jit(digits.mlp)(posterior.params, x) / setting, data)
        if setting != "evidence":
            posterior = posterior._replace(prior_precision=jnp.float32(setting))
        return judge(averaged(posterior, x, method == "linearised"), data)

    contenders = {
        "as trained": ("temperature", [1.0]),
        "tuned temperature": ("temperature", TEMPERATURES[trials]),
        "Laplace, tuned prior": ("linearised", PRECISIONS[trials]),
        "Laplace, prior by evidence": ("linearised", ["evidence"]),
        "not linearised, tuned prior": ("sampled", PRECISIONS[trials]),
        "not linearised, by evidence": ("sampled", ["evidence"]),
    }
    found = {
        name: lab.tune(name, functools.partial(run, method), settings, seeds, by="validation_loss")
        for name, (method, settings) in contenders.items()
    }
    lab.table("predictions", found, "setting", "test_loss", "calibration_error", "test_error")
    precision = np.mean([posterior.prior_precision for posterior in posteriors.values()])
    print(f"The evidence chose a prior precision of {precision:.3g}.")
    errors = lab.column(found, "calibration_error")
    for name in list(found)[1:]:
        lab.answer(
            f"Better calibrated than as trained: {name}?",
            lab.clearly_below(errors[name], errors["as trained"]),
        )

    figure, (reliability, losses) = lab.panels("K-FAC Laplace on an MLP trained on 1,000 digits", 2)
    reliability.axhline(0, color="k", linestyle=":")
    shown = dict(list(lab.column(found, "overconfidence").items())[:4])
    lab.bands(
        reliability,
        range(1, BINS + 1),
        shown,
        xlabel="tenth of the test digits, by confidence",
        ylabel="confidence − accuracy (points)",
    )
    lab.dots(losses, lab.column(found, "test_loss"), xlabel="test log loss (nats)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

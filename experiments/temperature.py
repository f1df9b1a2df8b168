"""What does the softmax's temperature do to a trained classifier's confidence, log loss and errors?"""

import functools

import jax
import numpy as np

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab

TEMPERATURES = 2.0 ** np.arange(-2, 5.1, 0.25)


@functools.partial(jax.jit, static_argnames="steps")
def train(params: digits.PyTree, data: digits.Splits, seed: int, steps: int) -> lab.Results:
    params = digits.fit(digits.mlp_loss, params, data.training, seed, steps, rate=0.05).params

    def at(temperature: float) -> lab.Results:
        logits = digits.mlp(params, data.test[0])
        scores = digits.scores(
            lambda x: jc.information.log_softmax(digits.mlp(params, x), temperature=temperature), data
        )
        return scores | {
            "entropy_in_bits": jc.information.entropy_from_logits(
                logits, temperature=temperature, base=2
            ).mean(),
            "confidence": 100 * jc.information.softmax(logits, temperature=temperature).max(axis=-1).mean(),
        }

    return jax.lax.map(at, TEMPERATURES)


def main(options: lab.Options) -> lab.Results:
    def run(seed: int) -> lab.Results:
        return train(digits.mlp_init(seed), digits.load(seed, 1000), seed, options.pick(1000, 300))

    found = lab.sweep("seeds", run, options.seeds())
    tuned = found["validation_loss"].mean(axis=0).argmin()
    indices = {"coldest": 0, "as trained": np.searchsorted(TEMPERATURES, 1), "tuned": tuned, "hottest": -1}
    rows = {
        label: {name: values[:, i] for name, values in found.items()} | {"T": TEMPERATURES[i]}
        for label, i in indices.items()
    }
    lab.table("", rows, "T", "entropy_in_bits", "confidence", "test_loss", "test_error")
    lab.answer("Does entropy rise with the temperature?", np.all(np.diff(found["entropy_in_bits"]) > 0))
    lab.answer("Does it change the error rate?", np.any(np.diff(found["test_error"])))
    lab.answer(
        "Does tuning it lower the test loss?",
        lab.clearly_below(rows["tuned"]["test_loss"], rows["as trained"]["test_loss"]),
    )

    figure, (spread, confidence, loss) = lab.panels("Softmax temperature on an MLP's test digits", 3)
    x = {"xlabel": "temperature", "xscale": "log"}
    spread.axhline(np.log2(digits.CLASSES), color="k", linestyle=":", label="uniform")
    lab.bands(spread, TEMPERATURES, {"predictions": found["entropy_in_bits"]}, ylabel="entropy (bits)", **x)
    lab.bands(
        confidence,
        TEMPERATURES,
        {"confidence": found["confidence"], "accuracy": 100 - found["test_error"]},
        ylabel="%",
        **x,
    )
    loss.axvline(TEMPERATURES[tuned], color="k", linestyle=":", label="best on validation")
    lab.bands(loss, TEMPERATURES, {"test": found["test_loss"]}, ylabel="log loss (nats)", **x)
    lab.save(figure, options, __file__)
    return rows


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""Do one-hot codes beat integer codes, as targets (a digit's class) and as inputs (a month)?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.datasets import elnino

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree


def codes(count: int) -> dict[str, np.ndarray]:
    """A row for each category. The integers are standardised, so that both codes suit the same rates."""
    integers = np.arange(count)
    return {
        "one-hot": np.asarray(jc.layers.one_hot(integers, count)),
        "integer": ((integers - integers.mean()) / integers.std())[:, None],
    }


@functools.partial(jax.jit, static_argnames="steps")
def classify(
    code: Array, params: PyTree, data: digits.Splits, seed: int, rate: float, steps: int
) -> lab.Results:
    """Regress on the class's code, and predict the class whose code is nearest."""

    def objective(params: PyTree, batch: digits.Batch) -> Array:
        return jc.risk.empirical(jc.losses.squared_error(digits.mlp(params, batch[0]), code[batch[1]]))

    params = digits.fit(objective, params, data.training, seed, steps, rate).params
    return digits.scores(
        lambda x: -jnp.sum((digits.mlp(params, x)[:, None] - code[None]) ** 2, axis=-1), data
    )


def forecast(code: np.ndarray, seed: int) -> lab.Results:
    """Least squares from a month's code to the sea's temperature, tested on other years."""
    years = np.random.default_rng(seed).permutation(elnino.load().data.to_numpy()[:, 1:])
    design = np.c_[np.ones(12), code]
    predictions = design @ np.linalg.lstsq(design, years[:40].mean(axis=0), rcond=None)[0]
    return {"sea_RMS_error": np.sqrt(np.mean((years[40:] - predictions) ** 2))}


def main(options: lab.Options) -> lab.Comparison:
    steps, rates = options.pick((1000, [0.003, 0.01, 0.03, 0.1, 0.3]), (300, [0.01, 0.1]))

    def run(code: np.ndarray, rate: float, seed: int) -> lab.Results:
        params = digits.initialize(seed, [(digits.PIXELS, 64), (64, code.shape[1])], gain=0.5)
        return classify(code, params, digits.load(seed), seed, rate, steps)

    found = {}
    for name, code in codes(digits.CLASSES).items():
        found[name] = lab.tune(name, functools.partial(run, code), rates, options.seeds())
        found[name] |= lab.sweep(name, functools.partial(forecast, codes(12)[name]), options.seeds())
    lab.table("code", found, "setting", "test_error", "sea_RMS_error")
    for role, name in {"targets": "test_error", "inputs": "sea_RMS_error"}.items():
        lab.answer(
            f"Are one-hot {role} better?", lab.clearly_below(found["one-hot"][name], found["integer"][name])
        )

    figure, (targets, inputs) = lab.panels("One-hot against integer codes, both with the squared loss", 2)
    lab.dots(
        targets,
        lab.column(found, "test_error"),
        title="As targets: an MLP names a digit",
        xlabel="test error (%)",
        xlim=(0, None),
    )
    lab.dots(
        inputs,
        lab.column(found, "sea_RMS_error"),
        title="As inputs: sea temperature from the month",
        xlabel="test RMS error (°C)",
        xlim=(0, None),
    )
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""Do weight decay, dropout and stochastic depth help a residual MLP that overfits 500 digits?

Each contender tries six settings of (rate, weight decay, dropout, stochastic depth), first with the right
labels and then with a fifth of the training labels drawn at random.
"""

import functools
import itertools

import jax
import numpy as np

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

EXAMPLES, WIDTH, RATES = 500, 48, (0.1, 0.03)
LABELS = {"right labels": 0.0, "20% random labels": 0.2}
SETTINGS = {
    "none": [(rate, 0.0, 0.0, 0.0) for rate in (0.05, 0.002, 0.005, 0.01, 0.02, 0.1)],
    "weight decay": [(rate, decay, 0.0, 0.0) for decay in (0.03, 0.01, 0.003) for rate in RATES],
    "dropout": [(rate, 0.0, p, 0.0) for p in (0.4, 0.2, 0.6) for rate in RATES],
    "stochastic depth": [(rate, 0.0, 0.0, p) for p in (0.5, 0.25, 0.75) for rate in RATES],
}


@functools.partial(jax.jit, static_argnames="steps")
def train(params: PyTree, data: digits.Splits, seed: int, setting: tuple, steps: int) -> lab.Results:
    rate, decay, dropout, skip = setting

    def network(params: PyTree, x: Array, key: Array, *, training: bool) -> Array:
        stem, *blocks, readout = params
        keys = iter(jax.random.split(key, len(params)))
        x = jc.layers.dropout(next(keys), jax.nn.relu(digits.dense(stem, x)), dropout, training=training)
        for block in blocks:
            x += jc.layers.stochastic_depth(
                next(keys), jax.nn.relu(digits.dense(block, x)), skip, training=training
            )
        return digits.dense(readout, x)

    def objective(params: PyTree, batch: digits.Batch, state: tuple, key: Array) -> tuple[Array, tuple]:
        return digits.log_loss(network(params, batch[0], key, training=True), batch[1]), state

    params = digits.fit(objective, params, data.training, seed, steps, rate, decay, model_state=()).params
    return digits.scores(lambda x: network(params, x, jax.random.key(0), training=False), data)


def main(options: lab.Options) -> lab.Comparison:
    steps, trials, depth = options.pick((500, 6, 4), (300, 1, 2))

    def run(noise: float, setting: tuple, seed: int) -> lab.Results:
        data, rng = digits.load(seed, EXAMPLES), np.random.default_rng([seed, 2])
        pixels, labels = data.training
        labels = np.where(rng.random(EXAMPLES) < noise, rng.integers(digits.CLASSES, size=EXAMPLES), labels)
        params = digits.mlp_init(seed, [WIDTH] * depth, gain=0.5)
        return train(params, data._replace(training=(pixels, labels)), seed, setting, steps)

    found = {labels: {} for labels in LABELS}
    for (labels, noise), (name, settings) in itertools.product(LABELS.items(), SETTINGS.items()):
        found[labels][name] = lab.tune(
            name, functools.partial(run, noise), settings[:trials], options.seeds()
        )

    figure, axes = lab.panels("Regularisers on a residual MLP and 500 digits, each at its best setting", 2)
    for panel, (labels, comparison) in zip(axes, found.items(), strict=True):
        lab.table(labels, comparison, "setting", "training_error", "test_loss", "test_error")
        errors = lab.column(comparison, "test_error")
        for name in list(SETTINGS)[1:]:
            lab.answer(f"Does {name} lower the test error?", lab.clearly_below(errors[name], errors["none"]))
        lab.dots(panel, errors, title=labels.capitalize(), xlabel="test error (%)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""Does batch norm replace local response normalisation (LRN) in a convolutional network?"""

import functools

import jax

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

CHANNELS = 12
# AlexNet's α = 1e-4 would do nothing to activations of unit scale. With α = 0 and k = 1, LRN is the identity.
CONTENDERS = {"neither": (False, 0.0), "LRN": (False, 0.2), "batch norm": (True, 0.0), "both": (True, 0.2)}


@functools.partial(jax.jit, static_argnames=["normalize", "steps"])
def train(
    layers: PyTree, data: digits.Splits, seed: int, rate: float, normalize: bool, alpha: float, steps: int
) -> lab.Results:
    def network(params: PyTree, statistics: PyTree, x: Array, *, training: bool) -> tuple[Array, PyTree]:
        convolution, readout, norm = params
        x = digits.convolve(convolution, x, stride=3)
        if normalize:
            x, statistics = jc.layers.batch_norm(x, norm, statistics, training=training)
        x = jc.layers.local_response_norm(jax.nn.relu(x), alpha=alpha, k=1.0)
        return digits.dense(readout, x.reshape(len(x), -1)), statistics

    def objective(params: PyTree, batch: digits.Batch, statistics: PyTree, _: Array) -> tuple[Array, PyTree]:
        logits, statistics = network(params, statistics, batch[0], training=True)
        return digits.log_loss(logits, batch[1]), statistics

    norm, statistics = jc.layers.batch_norm_init(CHANNELS)
    result = digits.fit(objective, [*layers, norm], data.training, seed, steps, rate, model_state=statistics)
    return digits.scores(lambda x: network(result.params, result.model_state, x, training=False)[0], data)


def main(options: lab.Options) -> lab.Comparison:
    steps, rates = options.pick((300, [0.05, 0.15, 0.5]), (150, [0.1]))

    def run(normalize: bool, alpha: float, rate: float, seed: int) -> lab.Results:
        layers = digits.initialize(seed, [(5, 5, 1, CHANNELS), (16 * CHANNELS, digits.CLASSES)])
        return train(layers, digits.load(seed), seed, rate, normalize, alpha, steps)

    found = {
        name: lab.tune(name, functools.partial(run, *contender), rates, options.seeds())
        for name, contender in CONTENDERS.items()
    }
    lab.table("normalisation", found, "setting", "test_loss", "test_error")
    errors = lab.column(found, "test_error")
    lab.answer(
        "Does LRN lower the error without batch norm?", lab.clearly_below(errors["LRN"], errors["neither"])
    )
    lab.answer("Does it with batch norm?", lab.clearly_below(errors["both"], errors["batch norm"]))

    figure, axes = lab.panels(
        "Local response normalisation and batch norm in a small convolutional network", 1
    )
    lab.dots(axes, errors, xlabel="test error on digits (%)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

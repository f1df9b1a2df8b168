"""Does batch norm replace dropout, and some of the L2 penalty?

Each contender tries six settings of (rate, dropout, weight decay) on 1,000 digits.
"""

import functools
import itertools

import jax

from experiments import _digits as digits
from experiments import _harness as lab
from experiments import batch_norm
from experiments._digits import Array, PyTree

SETTINGS = {
    "alone": [(rate, 0.0, 0.0) for rate in (0.05, 0.01, 0.02, 0.1, 0.2, 0.4)],
    "dropout": [(rate, p, 0.0) for p, rate in itertools.product((0.25, 0.1, 0.4), (0.03, 0.1))],
    "L2": [(rate, 0.0, decay) for decay, rate in itertools.product((3e-3, 1e-3, 1e-2), (0.03, 0.1))],
}


@functools.partial(jax.jit, static_argnames="steps")
def train(
    params: PyTree, statistics: PyTree, data: digits.Splits, seed: int, setting: tuple, steps: int
) -> lab.Results:
    rate, dropout, decay = setting

    def objective(
        params: PyTree, batch: digits.Batch, statistics: PyTree, key: Array
    ) -> tuple[Array, PyTree]:
        logits, statistics, _ = batch_norm.network(
            params, statistics, batch[0], training=True, key=key, dropout=dropout
        )
        return digits.log_loss(logits, batch[1]), statistics

    return batch_norm.evaluate(
        digits.fit(objective, params, data.training, seed, steps, rate, decay, statistics), data
    )


def main(options: lab.Options) -> lab.Comparison:
    steps, trials, hidden = options.pick((600, 6, (64, 64)), (200, 1, (64,)))

    def run(normalize: bool, setting: tuple, seed: int) -> lab.Results:
        start = batch_norm.initialize(seed, normalize, hidden=hidden)
        return train(*start, digits.load(seed, 1000), seed, setting, steps)

    found = {}
    for (network, normalize), (extra, settings) in itertools.product(
        batch_norm.NETWORKS.items(), SETTINGS.items()
    ):
        name = f"{network}, {extra}"
        found[name] = lab.tune(name, functools.partial(run, normalize), settings[:trials], options.seeds())
    lab.table("network", found, "setting", "test_loss", "test_error")
    errors = lab.column(found, "test_error")
    for extra, network in itertools.product(["dropout", "L2"], batch_norm.NETWORKS):
        helps = lab.clearly_below(errors[f"{network}, {extra}"], errors[f"{network}, alone"])
        lab.answer(f"Does {extra} lower the {network} network's error?", helps)
    decays = {network: found[f"{network}, L2"]["setting"][2] for network in batch_norm.NETWORKS}
    lab.answer("Is the best L2 weaker with batch norm?", decays["batch norm"] < decays["plain"])

    figure, (left, right) = lab.panels("Dropout and L2 with and without batch norm, on 1,000 digits", 2)
    lab.dots(left, errors, xlabel="test error (%)")
    lab.dots(right, lab.column(found, "test_loss"), xlabel="test log loss (nats)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

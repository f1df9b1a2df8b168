"""Does thorough shuffling give a batch-normalised network about 1% of accuracy?

The batches always come in random order. What differs is which examples share one.
"""

import functools
import itertools

import jax
import numpy as np

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments import batch_norm
from experiments._digits import Array, PyTree

ORDERS = ["reshuffled", "shuffled once", "sorted by class"]


def batch_rows(order: str, labels: np.ndarray, epochs: int, seed: int) -> np.ndarray:
    """The examples of each step, shaped `(steps, batch size)`."""
    rows = np.argsort(labels, kind="stable") if order == "sorted by class" else np.arange(len(labels))
    rows = np.tile(rows, (epochs, 1))
    if order == "reshuffled":
        rows = np.random.default_rng(seed).permuted(rows, axis=1)
    return rows.reshape(-1, digits.BATCH_SIZE)


@jax.jit
def train(
    params: PyTree, statistics: PyTree, data: digits.Splits, rows: Array, seed: int, rate: float
) -> lab.Results:
    def objective(params: PyTree, chosen: Array, statistics: PyTree, key: Array) -> tuple[Array, PyTree]:
        pixels, labels = data.training
        return batch_norm.objective(params, (pixels[chosen[0]], labels[chosen[0]]), statistics, key)

    # To `fit`, each row of indices is one example.
    fit = functools.partial(jc.train.fit, objective, params, digits.annealed(rate, len(rows)), rows)
    result = fit(steps=len(rows), batch_size=1, key=jax.random.key(seed), model_state=statistics)
    return batch_norm.evaluate(result, data)


def main(options: lab.Options) -> lab.Comparison:
    epochs, rates, hidden = options.pick((12, [0.003, 0.01, 0.03, 0.1, 0.3], (64, 64)), (4, [0.02], (64,)))

    def run(normalize: bool, order: str, rate: float, seed: int) -> lab.Results:
        data = digits.load(seed)
        rows = batch_rows(order, data.training[1], epochs, seed)
        return train(*batch_norm.initialize(seed, normalize, hidden=hidden), data, rows, seed, rate)

    found = {}
    for (network, normalize), order in itertools.product(batch_norm.NETWORKS.items(), ORDERS):
        name = f"{network}, {order}"
        found[name] = lab.tune(name, functools.partial(run, normalize, order), rates, options.seeds())
        found[name]["over_reshuffled"] = (
            found[name]["test_error"] - found[f"{network}, reshuffled"]["test_error"]
        )
    lab.table("network", found, "setting", "test_error", "over_reshuffled")
    errors = lab.column(found, "test_error")
    gain = errors["batch norm, shuffled once"], errors["batch norm, reshuffled"]
    lab.answer("Does reshuffling beat shuffling once, with batch norm?", lab.clearly_below(gain[1], gain[0]))
    lab.answer("Is the gain between 0.5 and 1.5 points?", 0.5 < np.mean(gain[0] - gain[1]) < 1.5)

    figure, (every, close) = lab.panels("Which examples share a batch", 2)
    lab.dots(every, errors, xlabel="test error (%)")
    shuffled = {name: values for name, values in errors.items() if "sorted" not in name}
    lab.dots(close, shuffled, xlabel="test error (%)", title="The shuffled runs, enlarged")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

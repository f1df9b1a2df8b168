"""Does batch norm allow higher rates, forgive poor weights, converge faster and steady the activations?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

HIDDEN, GOOD_ERROR = (48, 48, 48, 48), 12
NETWORKS = {"plain": False, "batch norm": True}


def initialize(
    seed: int, normalize: bool, gain: float = 1.0, hidden: tuple = HIDDEN
) -> tuple[PyTree, PyTree]:
    """Parameters and running statistics. A layer without batch norm has `None` for the latter."""
    params, statistics = digits.mlp_init(seed, hidden, gain), [None] * len(hidden)
    if normalize:
        for index, width in enumerate(hidden):
            params[index]["norm"], statistics[index] = jc.layers.batch_norm_init(width)
    return params, statistics


def network(
    params: PyTree,
    statistics: PyTree,
    x: Array,
    *,
    training: bool,
    key: Array | None = None,
    dropout: float = 0.0,
) -> tuple[Array, PyTree, Array]:
    """The logits, the new statistics, and the inputs of the last ReLU."""
    updated = []
    for index, running in enumerate(statistics):
        inputs = digits.dense(params[index], x)
        if running is not None:
            inputs, running = jc.layers.batch_norm(inputs, params[index]["norm"], running, training=training)
        updated.append(running)
        x = jax.nn.relu(inputs)
        if key is not None:
            x = jc.layers.dropout(jax.random.fold_in(key, index), x, dropout, training=training)
    return digits.dense(params[-1], x), updated, inputs


def objective(params: PyTree, batch: digits.Batch, statistics: PyTree, _: Array) -> tuple[Array, PyTree]:
    logits, statistics, _ = network(params, statistics, batch[0], training=True)
    return digits.log_loss(logits, batch[1]), statistics


def evaluate(result: jc.train.FitResult, data: digits.Splits) -> lab.Results:
    return digits.scores(lambda x: network(result.params, result.model_state, x, training=False)[0], data)


@functools.partial(jax.jit, static_argnames="epochs")
def train(
    params: PyTree, statistics: PyTree, data: digits.Splits, seed: int, rate: float, epochs: int
) -> lab.Results:
    def observe(result: jc.train.FitResult) -> lab.Results:
        logits, _, inputs = network(result.params, result.model_state, data.validation[0], training=False)
        error = digits.percent_wrong(logits.argmax(axis=-1), data.validation[1])
        return {"curve": error, "means": inputs.mean(axis=0), "stds": inputs.std(axis=0)}

    optimizer = jc.optim.gradient_descent(rate)
    result, seen = digits.fit_and_watch(
        objective, params, optimizer, data.training, seed, epochs, statistics, observe
    )
    # How far a unit's distribution moves in an epoch: the KL between Gaussians of its mean and spread.
    means, log_stds = seen["means"], jnp.log(seen["stds"])
    shifts = jc.information.gaussian_kl(means[1:], log_stds[1:], means[:-1], log_stds[:-1]).mean(axis=1)
    return evaluate(result, data) | {"curve": seen["curve"], "shifts": shifts, "shift": shifts.mean()}


def main(options: lab.Options) -> lab.Comparison:
    epochs, gains = options.pick((8, [0.1, 1.0, 3.0, 10.0]), (3, [0.1, 1.0]))
    rates = options.pick([1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0], [0.1, 1.0])

    def run(normalize: bool, gain: float, rate: float, seed: int) -> lab.Results:
        return train(*initialize(seed, normalize, gain), digits.load(seed), seed, rate, epochs)

    found = {}
    for name, normalize in NETWORKS.items():
        runs = {
            g: lab.sweep(f"{name}, gain {g}", functools.partial(run, normalize, g), rates, options.seeds())
            for g in gains
        }
        found[name] = usual = lab.best(runs[1.0], rates)
        usual["by_rate"] = runs[1.0]["validation_error"].T
        usual["by_gain"] = np.stack([lab.best(runs[gain], rates)["test_error"] for gain in gains], axis=1)
        usual["worst_gain's_error"] = usual["by_gain"].max(axis=1)
        usual["highest_rate"] = max(np.compress(usual["by_rate"].mean(axis=0) < 25, rates), default=0)
        usual[f"epochs_to_{GOOD_ERROR}%"] = 1 + np.cumprod(usual["curve"] > GOOD_ERROR, axis=1).sum(axis=1)
    columns = "worst_gain's_error", f"epochs_to_{GOOD_ERROR}%", "shift"
    lab.table("network", found, "setting", "test_error", "highest_rate", *columns)
    plain, normalized = found.values()
    lab.answer("Does batch norm allow higher rates?", normalized["highest_rate"] > plain["highest_rate"])
    for claim, name in zip(
        ["forgive poor weights", "converge faster", "steady activations"], columns, strict=True
    ):
        lab.answer(f"Does it {claim}?", lab.clearly_below(normalized[name], plain[name]))

    figure, axes = lab.panels("Batch norm in an MLP of four hidden layers, on digits", 2, 2)
    x, error = range(1, epochs + 1), "validation error (%)"
    by_rate, by_gain, curves, shifts = axes.flat
    lab.bands(by_rate, rates, lab.column(found, "by_rate"), xlabel="rate", xscale="log", ylabel=error)
    lab.bands(by_gain, gains, lab.column(found, "by_gain"), xscale="log", ylabel="test error (%)")
    by_gain.set(xlabel="initial weights / He's, each at its best rate")
    lab.bands(curves, x, lab.column(found, "curve"), xlabel="epoch, at the best rate", ylabel=error)
    lab.bands(shifts, x[1:], lab.column(found, "shifts"), xlabel="epoch, at the best rate", yscale="log")
    shifts.set(ylabel="shift of a last-layer unit's input\n(KL from the epoch before, nats)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

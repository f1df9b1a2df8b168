"""Does elastic weight consolidation (EWC) keep old tasks, and better than a plain pull to the old weights?

Each task is the digits with their pixels permuted. Each contender tries six settings of (rate, strength).
"""

import functools

import jax
import numpy as np
import optax

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

TASKS, RATES = 4, (0.003, 0.01)
SETTINGS = {
    "no penalty": [(rate, 0.0) for rate in (0.003, 0.0003, 0.0006, 0.001, 0.002, 0.01)],
    "L2 to old weights": [(rate, strength) for strength in (0.01, 0.003, 0.03) for rate in RATES],
    "EWC": [(rate, strength) for strength in (10.0, 3.0, 30.0) for rate in RATES],
}


@functools.partial(jax.jit, static_argnames="steps")
def learn(
    params: PyTree, data: digits.Batch, past: list, seed: int, setting: tuple, steps: int
) -> tuple[PyTree, jc.fisher.Diagonal]:
    """Train on one task, held to each `(anchor, matrix)` of the past. Returns this task's pair."""
    rate, strength = setting

    def objective(params: PyTree, batch: digits.Batch) -> Array:
        penalty = sum(jc.penalties.ewc(params, anchor, matrix) for anchor, matrix in past)
        return digits.mlp_loss(params, batch) + strength * penalty

    optimizer, key = optax.adam(optax.cosine_decay_schedule(rate, steps)), jax.random.key(seed)
    params = jc.train.fit(
        objective, params, optimizer, data, steps=steps, batch_size=digits.BATCH_SIZE, key=key
    ).params
    return params, jc.fisher.diagonal(digits.mlp, jc.likelihoods.categorical(), params, data)


@jax.jit
def evaluate(params: PyTree, data: digits.Splits, order: Array) -> lab.Results:
    return digits.scores(lambda x: digits.mlp(params, x[:, order]), data)


def uniform(params: PyTree, value: float) -> jc.fisher.Diagonal:
    return jc.fisher.Diagonal(jax.tree.map(lambda leaf: np.full_like(leaf, value), params), np.float32(1))


def main(options: lab.Options) -> lab.Comparison:
    steps, trials = options.pick((250, 6), (100, 1))

    def run(name: str, setting: tuple, seed: int) -> lab.Results:
        data, params, rng = digits.load(seed), digits.mlp_init(seed), np.random.default_rng([seed, 2])
        orders, (pixels, labels) = [rng.permutation(digits.PIXELS) for _ in range(TASKS)], data.training
        # Zero matrices hold the places of tasks to come, so that `learn` compiles once.
        past, first_task = [(params, uniform(params, 0))] * (TASKS - 1), []
        for order in orders:
            params, matrix = learn(params, (pixels[:, order], labels), past, seed, setting, steps)
            past = [*past[1:], (params, matrix if name == "EWC" else uniform(params, 1))]
            first_task.append(evaluate(params, data, orders[0])["test_error"])
        ends = lab.sweep("tasks", functools.partial(evaluate, params, data), orders)
        means = {key: values.mean() for key, values in ends.items()}
        return means | {
            "curve": np.array(first_task),
            "first_task": ends["test_error"][0],
            "last_task": ends["test_error"][-1],
        }

    found = {
        name: lab.tune(name, functools.partial(run, name), settings[:trials], options.seeds())
        for name, settings in SETTINGS.items()
    }
    lab.table("test error at the end", found, "setting", "first_task", "last_task", "test_error")
    errors = lab.column(found, "test_error")
    for rival in list(found)[:2]:
        lab.answer(f"Does EWC beat {rival}?", lab.clearly_below(errors["EWC"], errors[rival]))

    figure, (forgetting, ends) = lab.panels(f"{TASKS} tasks of permuted digits, one after the other", 2)
    learnt = range(1, TASKS + 1)
    lab.bands(
        forgetting,
        learnt,
        lab.column(found, "curve"),
        xlabel="tasks learnt",
        xticks=learnt,
        ylabel="test error on the first task (%)",
    )
    lab.dots(ends, errors, xlabel="final test error over all tasks (%)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

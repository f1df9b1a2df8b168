"""Does influence predict what retraining on other data does, and does self-influence find wrong labels?"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import stats

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, Batch, PyTree

Scorer = Callable[[PyTree, Batch, Batch], Callable[[float], Any]]
"""From the weights, the queries and the training data to the scores as a function of the damping."""

CATEGORICAL, HIDDEN, WEIGHT_DECAY = jc.likelihoods.categorical(), (32,), 1e-3
DAMPINGS, QUERIES, FLIPPED = [1e-4, 1e-3, 1e-2, 1e-1, 1.0], 100, 0.1


@functools.partial(jax.jit, static_argnames="steps")
def train(params: PyTree, data: Batch, seed: int, steps: int) -> PyTree:
    return digits.fit(digits.mlp_loss, params, data, seed, steps, 0.05, WEIGHT_DECAY).params


@functools.partial(jax.jit, static_argnames="steps")
def retrained_margins(starts: PyTree, data: Batch, subsets: Array, queries: Batch, steps: int) -> Array:
    """The log odds of each query's label after training on each subset, as a mean over the starts."""

    def margins(rows: Array, start: PyTree, seed: Array) -> Array:
        logits = digits.mlp(train(start, (data[0][rows], data[1][rows]), seed, steps), queries[0])
        is_label = jax.nn.one_hot(queries[1], digits.CLASSES, dtype=bool)
        return jnp.sum(logits, 1, where=is_label) - jax.nn.logsumexp(logits, 1, where=~is_label)

    seeds = jnp.arange(len(starts[0]["bias"]))
    return jax.lax.map(lambda rows: jax.vmap(margins, (None, 0, 0))(rows, starts, seeds).mean(0), subsets)


def datamodeling_score(scores: np.ndarray, subsets: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """For each query, the rank correlation of a subset's summed scores with the margin that it leads to."""
    predicted = np.float64(scores)[:, subsets].sum(axis=2)
    return stats.pearsonr(stats.rankdata(predicted, axis=1), stats.rankdata(margins.T, axis=1), axis=1)[0]


def by_influence(structure: Callable[..., Any], **options: Any) -> Scorer:
    def scorer(params: PyTree, queries: Batch, data: Batch) -> Callable[[float], Array]:
        arguments = digits.mlp, CATEGORICAL, params
        matrix = structure(*arguments, data, **options)
        return lambda damping: jc.gradients.influence(*arguments, matrix, queries, data, damping=damping)

    return scorer


@jax.jit
def gradient_products(params: PyTree, queries: Batch, data: Batch) -> Array:
    def gradient(x: Array, label: Array) -> Array:
        return ravel_pytree(jax.grad(digits.mlp_loss)(params, (x[None], label[None])))[0]

    return jax.vmap(gradient)(*queries) @ jax.vmap(gradient)(*data).T


def against_retraining(options: lab.Options, scorers: Mapping[str, Scorer], seed: int) -> lab.Comparison:
    size, count, repeats, steps = options.pick((1000, 64, 4, 400), (200, 24, 1, 100))
    (data, *held_out), rng = digits.load(seed, size), np.random.default_rng(seed)
    queries = jax.tree.map(lambda *own: np.concatenate([part[:QUERIES] for part in own]), *held_out)
    subsets = np.stack([rng.permutation(size)[: size // 2] for _ in range(count)])
    # The retrainings share no initial weights with the network that is scored.
    starts = [digits.mlp_init(rng.integers(1000, 2**31), HIDDEN) for _ in range(repeats)]
    starts = jax.tree.map(lambda *own: np.stack(own), *starts)
    margins = retrained_margins(starts, data, subsets, queries, steps)
    params = train(digits.mlp_init(seed, HIDDEN), data, seed, 2 * steps)

    def judge(scores: Any) -> lab.Results:
        tuning, test = np.split(datamodeling_score(scores, subsets, np.asarray(margins)), 2)
        return {"validation_error": 1 - tuning.mean(), "datamodeling_score": test.mean()}

    def by_damping(name: str) -> lab.Results:
        scores = scorers[name](params, queries, data)
        return lab.sweep(name, lambda damping: judge(scores(damping)), DAMPINGS)

    found = {name: by_damping(name) for name in scorers}
    products = judge(gradient_products(params, queries, data))
    return found | {
        "gradient products": {name: np.full(len(DAMPINGS), own) for name, own in products.items()}
    }


def against_flips(options: lab.Options, seed: int) -> lab.Comparison:
    """The share of the flipped labels among the examples that each score puts first."""
    size, steps = options.pick((1000, 800), (200, 200))
    (pixels, labels), rng = digits.load(seed, size).training, np.random.default_rng(seed)
    is_flipped = rng.permutation(size) < FLIPPED * size
    data = pixels, (labels + is_flipped * rng.integers(1, digits.CLASSES, size)) % digits.CLASSES
    params = train(digits.mlp_init(seed, HIDDEN), data, seed, steps)
    arguments = digits.mlp, CATEGORICAL, params
    matrix = jc.fisher.ekfac(*arguments, data)
    scores = {
        "self-influence": jc.gradients.self_influence(*arguments, matrix, data, damping=WEIGHT_DECAY),
        "gradient norm": jc.gradients.norms(*arguments, data),
        "loss": jc.losses.softmax_cross_entropy(jax.jit(digits.mlp)(params, pixels), data[1]),
    }

    def judge(score: Array) -> lab.Results:
        curve = 100 * np.cumsum(is_flipped[np.argsort(-np.asarray(score))]) / is_flipped.sum()
        return {
            "curve": curve,
            "%_in_the_first_tenth": curve[size // 10 - 1],
            "and_fifth": curve[size // 5 - 1],
        }

    return {name: judge(score) for name, score in scores.items()}


def main(options: lab.Options, peers: Mapping[str, Scorer] | None = None) -> dict[str, lab.Comparison]:
    others = {
        "ekfac, sampled": by_influence(jc.fisher.ekfac, kind="sampled", key=jax.random.key(0)),
        "ekfac, probed": by_influence(jc.fisher.ekfac, kind="probed", key=jax.random.key(0)),
        "diagonal": by_influence(jc.fisher.diagonal),
    }
    scorers = {"ekfac": by_influence(jc.fisher.ekfac), **options.pick(others, {}), **(peers or {})}
    runs = lab.sweep("retraining", functools.partial(against_retraining, options, scorers), options.seeds(3))
    found = {name: lab.best(jax.tree.map(np.transpose, own), DAMPINGS) for name, own in runs.items()}
    found["gradient products"]["setting"] = ""
    lab.table("scores", found, "setting", "datamodeling_score")
    tuned = lab.column(found, "datamodeling_score")
    for name in list(found)[1:]:
        lab.answer(f"Does ekfac beat {name}?", lab.clearly_below(tuned[name], tuned["ekfac"]))

    flips = lab.sweep("flipped labels", functools.partial(against_flips, options), options.seeds())
    lab.table("flipped labels found by", flips, "%_in_the_first_tenth", "and_fifth")
    first = lab.column(flips, "%_in_the_first_tenth")
    for name in list(flips)[1:]:
        lab.answer(
            f"Does self-influence beat the {name}?", lab.clearly_below(first[name], first["self-influence"])
        )

    figure, (retraining, flipped) = lab.panels("Influence in an MLP on digits", 2)
    curves = lab.column(runs, "datamodeling_score")
    lab.bands(
        retraining, DAMPINGS, curves, xscale="log", xlabel="damping", ylabel="linear datamodeling score"
    )
    shares = np.linspace(0, 100, flips["loss"]["curve"].shape[1] + 1)[1:]
    flipped.plot(shares, shares, "k:", label="chance")
    labels = {"xlabel": "examples inspected (%)", "ylabel": "flipped labels found (%)", "xlim": (0, 50)}
    lab.bands(flipped, shares, lab.column(flips, "curve"), **labels)
    lab.save(figure, options, __file__)
    return {"retraining": found, "flips": flips}


if __name__ == "__main__":
    main(lab.command_line(__doc__))

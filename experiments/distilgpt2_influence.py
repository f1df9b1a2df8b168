"""Which training sequences most influence a distilgpt2 query, through a LoRA adapter and through all blocks?

The weights come from huggingface.co, and the text is scikit-learn's descriptions of its data sets.
"""

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any

import jax
import numpy as np
import optax
from scipy import stats

import jaxconcepts as jc
from experiments import _harness as lab
from experiments.distilgpt2 import CATEGORICAL, Params, depth, gpt2, pretrained, prose

RANK = 8
QUERIES = {
    "olivetti_faces": "Photographs of each subject's face vary in lighting and expression.",
    "california_housing": "The census reports the median value of the houses in each district.",
    "digits": "Handwritten numerals were scanned and reduced to a small grid of pixels.",
}
"""Each is about one description, and occurs in none. The second is a control: its own is too short to use."""


def corpus(tokenizer: Any, count: int, length: int) -> dict[str, np.ndarray]:
    """The first `count` sequences of each description that has so many."""
    files = sorted(resources.files("sklearn.datasets.descr").iterdir(), key=lambda file: file.name)
    texts = {
        file.name.removesuffix(".rst"): file.read_text("utf-8")
        for file in files
        if file.name.endswith(".rst")
    }
    tokens = {name: np.array(tokenizer.encode(prose(text)).ids) for name, text in texts.items()}
    windows = length * np.arange(count)[:, None] + np.arange(length + 1)
    return {name: own[windows] for name, own in tokens.items() if len(own) > count * length}


def padded(sequences: list[list[int]], length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A batch whose padding has no weight."""
    tokens = np.array([(list(own) + [0] * length)[: length + 1] for own in sequences])
    weights = np.arange(1, length + 1) < np.array(list(map(len, sequences)))[:, None]
    return tokens[:, :-1], tokens[:, 1:], np.float32(weights)


def tuned_adapter(base: Params, data: Any, seed: int, steps: int) -> Params:
    """LoRA on each block's queries, keys and values, trained on the data."""
    rng, adapter = np.random.default_rng(seed), {}
    for name in (f"h.{index}.attn.c_attn" for index in range(depth(base))):
        inputs, outputs = base[f"{name}.weight"].shape
        adapter[f"{name}.down"] = np.float32(rng.normal(0, inputs**-0.5, (inputs, RANK)))
        adapter[f"{name}.up"] = np.zeros((RANK, outputs), np.float32)

    def loss(adapter: Params, batch: Any) -> jax.Array:
        return jc.risk.nll(gpt2, CATEGORICAL, base | adapter, batch)

    key = jax.random.key(seed)
    result = jc.train.fit(loss, adapter, optax.adam(5e-3), data, steps=steps, batch_size=8, key=key)
    print(f"The loss of the first three batches is {result.losses[:3].mean():.2f},", end=" ")
    print(f"and that of the last three {result.losses[-3:].mean():.2f}.")
    return result.params


def scores_through(route: str, mask: Any, params: Params, queries: Any, data: Any, seed: int) -> np.ndarray:
    """How much removing each sequence would raise each query's summed loss, to first order."""
    arguments, keys = (gpt2, CATEGORICAL, params), jax.random.split(jax.random.key(seed))
    size = sum(params[name].size for name in params if mask[name])

    def ekfac() -> Any:
        # Eigenvalues from the draws that chose the eigenvectors would overfit them.
        basis = jc.fisher.kfac(*arguments, data, kind="sampled", key=keys[0], mask=mask).decomposed()
        return jc.fisher.ekfac(*arguments, data, kind="sampled", key=keys[1], mask=mask, basis=basis)

    matrix = lab.costed(f"{route}: ekfac of {size:,} parameters", ekfac)
    damping = 0.1 * matrix.trace() / size  # A tenth of the mean eigenvalue, as is Kronfluence's rule.
    influence = functools.partial(jc.gradients.influence, *arguments, matrix, queries, data, damping=damping)
    return np.asarray(lab.costed(f"{route}: influence", influence) / matrix.num_observations)


def main(options: lab.Options, load: Callable[[], tuple[Params, Any]] = pretrained) -> lab.Comparison:
    (base, tokenizer), (count, length) = load(), options.pick((6, 24), (2, 8))
    sources = corpus(tokenizer, count, length)
    tokens, origins = np.concatenate(list(sources.values())), np.repeat(list(sources), count)
    data = tokens[:, :-1], tokens[:, 1:]
    queries = padded([tokenizer.encode(text).ids for text in QUERIES.values()], length)
    print(f"{len(tokens)} sequences of {length} tokens from {len(sources)} descriptions")
    adapter = lab.costed("tuning", lambda: tuned_adapter(base, data, options.seed, options.pick(27, 3)))
    params, is_related = base | adapter, origins == np.array(list(QUERIES))[:, None]
    masks = {
        "adapter": {name: name in adapter for name in params},
        "all blocks": {name: name in base and name.startswith("h.") for name in params},
    }
    found = {}
    for route, mask in masks.items():
        scores = scores_through(route, mask, params, queries, data, options.seed)
        order = np.argsort(-scores, axis=1)
        related = np.take_along_axis(is_related, order[:, :3], axis=1).sum(axis=1)
        found[route] = {"scores": scores, "related_among_the_first_three": tuple(related.tolist())}
        for query, own, rows in zip(QUERIES.values(), scores, order, strict=True):
            print(f"\n{route}: {query}")
            for row in rows[:3]:
                print(f"{own[row]:10.3g}  {origins[row]}: {tokenizer.decode(tokens[row].tolist())!r}")
    lab.table("through", found, "related_among_the_first_three")
    through_adapter, through_blocks = lab.column(found, "scores").values()
    agreement = [stats.spearmanr(*pair)[0] for pair in zip(through_adapter, through_blocks, strict=True)]
    print(f"The two routes' rank correlations are {np.round(agreement, 2)}.")
    lab.answer("Did it fit in 8 GiB?", lab.peak_gib() < 8)

    figure, panels = lab.panels("The influence of each training sequence on three distilgpt2 queries", 3)
    for axes, topic, x, y, own in zip(
        panels, QUERIES, through_adapter, through_blocks, is_related, strict=True
    ):
        axes.plot(x[own], y[own], "o", label="from that description")
        axes.plot(x[~own], y[~own], ".", color="gray", label="from another")
        axes.set(
            title=f"a query on {topic}",
            xlabel="through the adapter (nats)",
            ylabel="through all blocks (nats)",
        )
        axes.locator_params(nbins=5)
    panels[0].legend(fontsize="small")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

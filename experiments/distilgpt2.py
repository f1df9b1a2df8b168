"""Where does distilgpt2's Fisher information lie, and what does its sampled diagonal cost?

The weights come from huggingface.co, and the text is scikit-learn's descriptions of its data sets.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

import jaxconcepts as jc
from experiments import _harness as lab
from experiments.benchmarks.timing import take_turns

Array = jax.Array
Params = dict[str, Any]
REPOSITORY, HEAD_WIDTH, CATEGORICAL = "distilbert/distilgpt2", 64, jc.likelihoods.categorical()
PARTS = {"attention": ".attn.", "MLP": ".mlp.", "layer norms": ".ln_"}


def pretrained() -> tuple[Params, Any]:
    """The weights by name, and the tokenizer."""
    # Imported here, since the model itself runs without the `pretrained` extra.
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    # `attn.bias` is a stored causal mask, not a parameter.
    params = {
        name.removeprefix("transformer."): w for name, w in stored.items() if not name.endswith(".attn.bias")
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    return jax.device_put(params), tokenizer


def prose(description: str) -> str:
    """Without headings and tables."""
    lines = map(str.strip, description.splitlines())
    return " ".join(line for line in lines if len(line.split()) > 8 and "  " not in line)


def download() -> tuple[Params, np.ndarray]:
    """The weights by name, and the text's tokens."""
    params, tokenizer = pretrained()
    loaders = datasets.load_iris, datasets.load_digits, datasets.load_wine, datasets.load_breast_cancer
    return params, np.array(tokenizer.encode(" ".join(prose(load().DESCR) for load in loaders)).ids)


def gpt2(params: Params, tokens: Array) -> Array:
    """Logits `(B, T, vocabulary)` from tokens `(B, T)`. The output layer is the embedding, transposed."""

    def linear(name: str, x: Array) -> Array:
        y = x @ params[f"{name}.weight"] + params[f"{name}.bias"][None, None]
        return y + (x @ params[f"{name}.down"]) @ params[f"{name}.up"] if f"{name}.up" in params else y

    def norm(name: str, x: Array) -> Array:
        x = jax.nn.standardize(x, epsilon=1e-5, algorithm="stable")
        return x * params[f"{name}.weight"][None, None] + params[f"{name}.bias"][None, None]

    x = params["wte.weight"][tokens] + params["wpe.weight"][None, : tokens.shape[1]]
    for block in (f"h.{index}" for index in range(depth(params))):
        packed = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
        q, k, v = jnp.split(packed.reshape(*tokens.shape, -1, HEAD_WIDTH), 3, axis=2)
        x += linear(
            f"{block}.attn.c_proj", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        )
        x += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x) @ params["wte.weight"].T


def depth(params: Params) -> int:
    return sum(name.endswith("ln_1.weight") for name in params)


def main(options: lab.Options, load: Callable[[], tuple[Params, np.ndarray]] = download) -> lab.Results:
    (params, tokens), (count, length) = load(), options.pick((8, 64), (2, 16))
    loss = jax.jit(functools.partial(jc.risk.nll, gpt2, CATEGORICAL))
    diagonal = functools.partial(jc.fisher.diagonal, gpt2, CATEGORICAL, params, kind="sampled")

    def cut(tokens: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        starts = np.random.default_rng(seed).choice(len(tokens) - length, count, replace=False)
        windows = tokens[starts[:, None] + np.arange(length + 1)]
        return windows[:, :-1], windows[:, 1:]

    def measure(seed: int) -> lab.Results:
        entries = diagonal(cut(tokens, seed), key=jax.random.key(seed)).diagonal()
        return {
            "traces": {name: np.sum(np.asarray(leaf), dtype=float) for name, leaf in entries.items()},
            "loss": loss(params, cut(tokens, seed)),
            "shuffled_loss": loss(params, cut(np.random.default_rng(seed).permutation(tokens), seed)),
        }

    found = lab.sweep("batches", measure, options.seeds(3))

    def layer(part: str, prefix: str = "") -> lab.Results:
        names = [name for name in params if name.startswith(prefix) and part in name]
        size, trace = sum(params[name].size for name in names), sum(found["traces"][name] for name in names)
        share = 100 * trace / sum(found["traces"].values())
        return {"parameters": size, "trace": trace, "%_of_trace": share, "mean_entry": trace / size}

    blocks = {f"block {index}": f"h.{index}." for index in range(depth(params))}
    layers = {"tokens (tied)": "wte.", "positions": "wpe.", **blocks, "final norm": "ln_f."}
    found["layers"] = {name: layer("", prefix) for name, prefix in layers.items()}
    lab.table("layer", found["layers"], "parameters", "trace", "%_of_trace", "mean_entry")

    batch, gradient = cut(tokens, 0), jax.jit(jax.grad(loss))
    calls = {
        "gradient": lambda: gradient(params, batch),
        "diagonal": lambda: diagonal(batch, key=jax.random.key(0)),
    }
    seconds = take_turns(calls, rounds=options.pick(3, 1))
    found |= {"gradients'_worth": seconds["diagonal"] / seconds["gradient"], "peak_GiB": lab.peak_gib()}
    lab.table("tokens", {f"{count}×{length}": found}, "loss", "shuffled_loss", "gradients'_worth", "peak_GiB")
    lab.answer("Did it fit in 8 GiB?", found["peak_GiB"] < 8)

    figure, (traces, means) = lab.panels(
        f"The sampled Fisher diagonal of distilgpt2, on {count}×{length} tokens", 2
    )
    lab.dots(traces, lab.column(found["layers"], "trace"), xlabel="trace, per token", xscale="log")
    curves = {
        name: np.stack([layer(part, prefix)["mean_entry"] for prefix in blocks.values()], axis=1)
        for name, part in PARTS.items()
    }
    lab.bands(means, range(len(blocks)), curves, xlabel="block", ylabel="mean diagonal entry", yscale="log")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

"""The plain JAX GPT-2, on tiny random weights that need no network."""

import jax
import numpy as np

from experiments import distilgpt2, distilgpt2_influence
from experiments._harness import Options

VOCABULARY, WIDTH = 23, 128  # Two heads.


def random_gpt2(blocks):
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (16, WIDTH)}
    layers = {"ln_f": (WIDTH,)}
    for block in range(blocks):
        layers |= {
            f"h.{block}.ln_1": (WIDTH,),
            f"h.{block}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{block}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{block}.ln_2": (WIDTH,),
            f"h.{block}.mlp.c_fc": (WIDTH, 32),
            f"h.{block}.mlp.c_proj": (32, WIDTH),
        }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}


def next_logits(params, tokens, blocks):
    """In float64, a head and a position at a time, each seeing only what came before."""

    def linear(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = np.float64(params["wte.weight"][tokens]) + params["wpe.weight"][: len(tokens)]
    for block in range(blocks):
        q, k, v = np.split(linear(f"h.{block}.attn.c_attn", norm(f"h.{block}.ln_1", x)), 3, axis=1)
        attended = np.empty_like(x)
        for t in range(len(tokens)):
            for head in slice(0, 64), slice(64, 128):
                weights = np.exp(k[: t + 1, head] @ q[t, head] / 8)
                attended[t, head] = weights @ v[: t + 1, head] / weights.sum()
        x = x + linear(f"h.{block}.attn.c_proj", attended)
        h = linear(f"h.{block}.mlp.c_fc", norm(f"h.{block}.ln_2", x))
        x = x + linear(
            f"h.{block}.mlp.c_proj", h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
        )
    return norm("ln_f", x) @ params["wte.weight"].T


def test_the_forward_pass_is_gpt2():
    params, tokens = random_gpt2(2), np.random.default_rng(1).integers(VOCABULARY, size=(3, 7))
    expected = [next_logits(params, row, 2) for row in tokens]
    np.testing.assert_allclose(jax.jit(distilgpt2.gpt2)(params, tokens), expected, atol=2e-4)


def test_an_adapter_acts_as_if_merged_into_its_weight():
    params, rng, name = random_gpt2(1), np.random.default_rng(1), "h.0.attn.c_attn"
    down, up = np.float32(rng.normal(0, 0.3, (WIDTH, 2))), np.float32(rng.normal(0, 0.3, (2, 3 * WIDTH)))
    tokens = rng.integers(VOCABULARY, size=(1, 5))
    expected = next_logits(params | {f"{name}.weight": params[f"{name}.weight"] + down @ up}, tokens[0], 1)
    adapted = params | {f"{name}.down": down, f"{name}.up": up}
    np.testing.assert_allclose(jax.jit(distilgpt2.gpt2)(adapted, tokens)[0], expected, atol=2e-4)


def test_a_padded_query_weighs_its_own_targets_alone():
    inputs, targets, weights = distilgpt2_influence.padded([[5, 6, 7], [1, 2, 3, 4, 5]], 3)
    assert inputs[weights > 0].tolist() == [5, 6, 1, 2, 3]
    assert targets[weights > 0].tolist() == [6, 7, 2, 3, 4]


def test_the_layers_cover_every_parameter_once(tmp_path):
    params, tokens = random_gpt2(1), np.random.default_rng(1).integers(VOCABULARY, size=100)
    layers = distilgpt2.main(Options(quick=True, out=tmp_path), lambda: (params, tokens))["layers"].values()
    assert sum(layer["parameters"] for layer in layers) == sum(leaf.size for leaf in params.values())
    np.testing.assert_allclose(sum(layer["%_of_trace"] for layer in layers), 100)
    assert all(np.all(layer["trace"] > 0) for layer in layers)
    assert (tmp_path / "distilgpt2.png").exists()

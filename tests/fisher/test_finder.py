"""Random compositions: the fast diagonal against the general one, and the proof of independence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from jaxconcepts._network import TracedModel
from tests.fisher.reference import assert_close, normal

WIDTH = 4


def proves_independence(model, leaves, inputs):
    return TracedModel(lambda *args: (model(*args),), leaves, inputs).independent


def convolve(x, w, **options):
    return jax.lax.conv_general_dilated(
        x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options
    )


# Each maps (examples, rows, WIDTH) to the same shape, with a weight of WIDTH² entries.
STEPS = [
    lambda x, w: x @ w,
    lambda x, w: jnp.einsum("oi,bti->bto", w, x),
    lambda x, w: x @ w[::-1].astype(x.dtype),
    lambda x, w: x @ w.reshape(2, 2, 2, 2).transpose(2, 0, 3, 1).reshape(w.shape),
    lambda x, w: x + (x[:, 0] @ w)[:, None],
    lambda x, w: jnp.einsum("bthi,hio->btho", x.reshape(*x.shape[:2], 2, 2), w.reshape(2, 2, 4))[
        ..., :2
    ].reshape(x.shape),
    lambda x, w: convolve(x, w.reshape(2, 2, 4), feature_group_count=2),
    lambda x, w: convolve(x, w.T.reshape(4, 1, 4), feature_group_count=4, rhs_dilation=(2,)),
    lambda x, w: x + w[jnp.argmax(x, -1)],
    lambda x, w: x * jnp.take(w, jnp.argmin(x, -1), axis=1).transpose(1, 2, 0),
    lambda x, w: jax.lax.scan(lambda x, v: (jnp.sin(x + (x @ v)[..., None]), None), x, w)[0],
    lambda x, w: x * w[None, :1],
]
WRAPPERS = [
    lambda step: step,
    jax.jit,
    jax.checkpoint,
    lambda step: lambda x, w: jax.lax.scan(lambda x, _: (jnp.sin(step(x, w)), None), x, length=2)[0],
]


@pytest.mark.parametrize("seed", range(12))
def test_fast_diagonal_equals_the_general_one(seed, x64):
    rng = np.random.default_rng(seed)
    # The step that the seed numbers has a weight to itself. The others share theirs at random.
    chosen = [(seed, 0), *zip(rng.integers(len(STEPS), size=3), rng.integers(1, 3, size=3), strict=True)]
    steps = [(WRAPPERS[rng.integers(4)](STEPS[step]), leaf) for step, leaf in rng.permutation(chosen)]

    def model(params, x):
        for step, leaf in steps:
            x = jnp.sin(step(x, params[leaf]))
        return x

    def hidden(params, x):
        return model([leaf + 0 for leaf in params], x)

    params, batch = [normal(WIDTH, WIDTH, seed=leaf) for leaf in range(3)], (normal(3, 3, WIDTH), None)
    assert set(jc.fisher.explain(hidden, params, batch[0])) == {"diagonal"}
    assert (jc.fisher.explain(model, params, batch[0])[0] == "diagonal") == (seed == len(STEPS) - 1)
    fast, general = (jc.fisher.diagonal(f, jc.likelihoods.gaussian(), params, batch) for f in (model, hidden))
    assert_close(fast.diagonal(), general.diagonal(), 1e-10)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0, keepdims=True),
        lambda x: x / len(x),
        lambda x: x * (np.ones((1, 4)) / len(x)),
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.cumsum(x, 0),
        lambda x: jnp.sort(x, 0),
        lambda x: x.reshape(4, -1).T,
        lambda x: x.T.reshape(x.shape),
        lambda x: x @ x.T @ x,
        lambda x: x + x[:1],
        lambda x: x[jnp.argmax(x, 1)],
        lambda x: x.at[0].set(0),
        lambda x: x + jnp.arange(len(x))[:, None],
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
        lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
        lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (2, 1), (1, 1), "SAME"),
        lambda x: jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(4), x)[1],
        lambda x: convolve(x[None], jnp.ones((3, 4, 4)))[0],
        lambda x: jax.nn.relu(jax.jit(lambda x: jax.nn.softmax(x, 0))(x)),
        lambda x: jnp.fft.fft(x, axis=0).real,
    ],
)
def test_no_interaction_is_proved_independent(mix):
    leaves, inputs = [jnp.ones((4, 4))], jnp.ones((4, 4))
    assert proves_independence(lambda leaves, x: x @ leaves[0], leaves, inputs)
    assert not proves_independence(lambda leaves, x: mix(x @ leaves[0]), leaves, inputs)


def test_squeezed_outputs_are_no_interaction():
    matrix = jc.fisher.diagonal(
        lambda w, x: (x @ w).squeeze(), jc.likelihoods.gaussian(), np.ones((1, 1)), ([[1], [3]], None)
    )
    assert matrix.trace() == 5

"""The natural gradient on batches that never repeat, on any objective and on any form of model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxconcepts as jc
from jaxconcepts.optim._natural._constants import CONSTANTS
from tests.fisher.reference import assert_close, normal

GAUSSIAN, TRUTH = jc.likelihoods.gaussian(), np.array(normal(24, 20)) / 5
START = np.zeros_like(TRUTH)


def linear(w, x):
    return x @ w


def stream(size, steps):
    rng = np.random.default_rng(0)
    inputs = np.float32(rng.normal(size=(steps, size, 24)))
    return inputs, np.float32(inputs @ TRUTH + 0.5 * rng.normal(size=(steps, size, 20)))


def path(optimizer, objective, params, batches):
    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(objective, allow_int=True)(params, batch)
        updates, state = optimizer.update(grads, state, params, batch=batch, value=value, value_fn=objective)
        return (params := optax.apply_updates(params, updates), state), params

    optimizer = optax.with_extra_args_support(optimizer)
    return jax.lax.scan(step, (params, optimizer.init(params)), batches)[1]


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def natural(**options):
    return jc.optim.natural_gradient(linear, GAUSSIAN, (np.zeros((2, 24), "f"), None), **options)


def excess(weights):
    return np.sum((weights - TRUTH[None]) ** 2, (1, 2))


def test_it_keeps_improving_and_a_known_length_ends_near_least_squares():
    inputs, targets = batches = stream(32, 4000)
    endless, known = (
        excess(path(natural(steps=steps), squared_error, START, batches)) for steps in (None, 4000)
    )
    best = excess(np.linalg.lstsq(inputs.reshape(-1, 24), targets.reshape(-1, 20))[0][None])[0]
    assert endless[3500:].mean() < 0.7 * endless[500:1000].mean()
    assert known[-1] < min(endless[-1] / 3, 15 * best)


def test_single_examples_do_no_worse_than_adams_default():
    def model(params, x):
        return jnp.tanh(x @ params[0]) @ params[1]

    categorical, inputs = jc.likelihoods.categorical(), stream(1, 3000)[0]
    batches, start = (inputs, (inputs @ TRUTH[:, :5]).argmax(-1)), [normal(24, 32) / 5, normal(32, 5) / 6]
    objective, held_out = functools.partial(jc.risk.nll, model, categorical), np.array(normal(2000, 24))

    def last_loss(optimizer):
        end = [leaf[-1] for leaf in path(optimizer, objective, start, batches)]
        return objective(end, (held_out, (held_out @ TRUTH[:, :5]).argmax(-1)))

    assert last_loss(jc.optim.natural_gradient(model, categorical, (inputs[0], None))) < last_loss(
        optax.adam(1e-3)
    )


@pytest.mark.parametrize(
    ("structure", "size", "uses"), [("dense", 256, 1), ("dense", 64, 4), ("kfac", 128, 4)]
)
def test_a_small_network_does_not_learn_the_noise_of_batches_that_may_come_several_times(
    structure, size, uses
):
    def model(params, x):
        return jnp.tanh(x @ params[0]) @ params[1]

    def draw(*shape):
        x = np.float32(rng.normal(size=(*shape, 16)))
        return x, np.argmax(6 * model(teacher, x) + rng.gumbel(size=(*shape, 5)), -1)

    rng, categorical = np.random.default_rng(0), jc.likelihoods.categorical()
    teacher, start = [normal(16, 40) / 4, normal(40, 5) / 6], [normal(16, 18) / 4, normal(18, 5) / 4]
    batches = jax.tree.map(lambda part: np.repeat(part, uses, 0), draw(400 // uses, size))
    objective, held_out = functools.partial(jc.risk.nll, model, categorical), draw(4000)
    optimizer = jc.optim.natural_gradient(model, categorical, held_out, structure=structure, steps=400)
    end = [leaf[-1] for leaf in path(optimizer, objective, start, batches)]
    assert objective(end, held_out) < objective([teacher[0], 6 * teacher[1]], held_out) + 0.25


def test_only_the_head_of_a_sequence_model_steps_twice_as_far(monkeypatch):
    def model(params, tokens):
        return jnp.tanh(params["table"][tokens] @ params["hidden"]) @ params["head"]

    categorical, tokens = jc.likelihoods.categorical(), np.arange(60).reshape(1, 6, 10) % 7
    start = {"table": normal(7, 4), "hidden": normal(4, 7), "head": normal(7, 7)}

    def first_step():
        optimizer = jc.optim.natural_gradient(model, categorical, (tokens[0], None), structure="kfac")
        end = path(optimizer, functools.partial(jc.risk.nll, model, categorical), start, (tokens, tokens))
        return {name: end[name][0] - start[name] for name in start}

    usual = first_step()
    monkeypatch.setattr(CONSTANTS, "readout_length", 1.0)
    assert_close(first_step(), usual | {"head": usual["head"] / 2}, 1e-3)


def test_the_objectives_scale_changes_no_step_on_new_or_repeated_batches():
    batches = jax.tree.map(lambda part: part[np.array([0, 1, 2, 2, 2, 2, 2, 2])], stream(64, 4))
    run = jax.jit(
        lambda scale: path(natural(), lambda w, batch: scale * squared_error(w, batch), START, batches)
    )
    assert excess(run(1.0))[-1] < excess(START[None]) / 2
    assert_close([run(1e-5), run(1e5)], [run(1.0)] * 2, 1e-3)


def test_multi_steps_takes_the_mean_gradient_and_an_rbg_key_serves():
    wrapped = optax.MultiSteps(natural(steps=150, key=jax.random.key(0, impl="rbg")), 2)
    weights = path(
        optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update),
        squared_error,
        START,
        stream(32, 300),
    )
    assert np.array_equal(weights[1:-1:2], weights[2::2])
    assert excess(weights)[-1] < excess(START[None]) / 50


def test_multi_steps_over_the_pieces_of_one_batch_reaches_least_squares():
    inputs, targets = stream(32, 4)
    pieces = (inputs := inputs * np.geomspace(1, 0.1, 24, dtype="f")), targets
    wrapped = optax.MultiSteps(natural(), 4)
    batches = jax.tree.map(lambda part: np.tile(part, (150, 1, 1)), pieces)
    weights = path(
        optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update), squared_error, START, batches
    )
    assert_close(weights[-1], np.linalg.lstsq(inputs.reshape(-1, 24), targets.reshape(-1, 20))[0], 1e-4)


@pytest.mark.parametrize("structure", ["dense", "low_rank"])
def test_an_exact_structure_takes_newtons_steps_on_a_few_long_examples(structure):
    batch = tuple(part[0] for part in stream(8, 1))
    batches = jax.tree.map(lambda part: np.stack([part] * 2), batch)
    weights = path(natural(structure=structure, damping=1e-4), squared_error, START, batches)
    assert_close(batch[0] @ weights[-1], batch[1], 1e-4)


def test_an_exact_structure_sees_past_an_accelerators_rounded_products(monkeypatch):
    def model(w, x):
        bits = 23 if jax.default_matmul_precision.value == "highest" else 10
        return jax.lax.reduce_precision(x, 8, bits) @ jax.lax.reduce_precision(w, 8, bits)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    batch = tuple(part[0] for part in stream(64, 1))
    optimizer = jc.optim.natural_gradient(model, GAUSSIAN, batch, structure="dense")
    result = jc.train.fit(functools.partial(jc.risk.nll, model, GAUSSIAN), START, optimizer, batch, steps=40)
    assert_close(result.params, np.linalg.lstsq(*batch)[0], 1e-5)


@pytest.mark.parametrize("optimizer", [natural(), jc.optim.soap(0.1)], ids=["natural_gradient", "soap"])
def test_tree_map_params_finds_the_two_vectors(optimizer):
    marked = optax.tree_map_params(optimizer, lambda _: "marked", optimizer.init(START))
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked)) == 2


def test_a_gradient_that_stays_nan_ends_in_nan_updates():
    weights = path(
        natural(), lambda w, batch: squared_error(w, batch) + jnp.linalg.norm(w), START, stream(4, 20)
    )
    assert not np.any(weights[:15]) and np.isnan(weights[15:]).all()


def test_a_model_with_only_a_backward_pass_learns_a_repeated_batch():
    @jax.custom_vjp
    def fused(x):
        return 2 * x

    fused.defvjp(
        lambda x: (2 * x, None), lambda _, g: (jax.pure_callback(np.add, g, g, g, vmap_method="expand_dims"),)
    )

    def model(w, x):
        return fused(x @ w) / 2

    batch = tuple(part[0] for part in stream(256, 1))
    optimizer = jc.optim.natural_gradient(model, GAUSSIAN, batch, steps=200)
    result = jc.train.fit(functools.partial(jc.risk.nll, model, GAUSSIAN), START, optimizer, batch, steps=200)
    assert_close(result.params, np.linalg.lstsq(*batch)[0], 0.05)


@pytest.mark.parametrize("structure", ["low_rank", "kfac"])
def test_terms_heads_a_mask_and_an_integer_leaf_reach_least_squares(structure):
    def heads(params, x):
        y = x[:, params["order"]] @ (params["w"] + params["frozen"])
        return {"a": y[:, :1], "b": y[:, 1:], "unused": x}

    model = {"heads": heads, "plain": lambda params, x: x @ (params["w"] + params["frozen"])}
    likelihood = {"heads": {"a": GAUSSIAN, "b": GAUSSIAN, "unused": None}, "plain": GAUSSIAN}
    x, y = np.array(normal(12, 3)), np.array(normal(12, 2))
    batch = {
        "heads": (x[:5, ::-1], {"a": y[:5, :1], "b": y[:5, 1:], "unused": None}),
        "plain": (x[5:], y[5:]),
    }
    params = {"w": jnp.zeros((3, 2)), "frozen": jnp.ones((3, 2)), "order": jnp.array([2, 1, 0])}
    mask = {"w": True, "frozen": False, "order": True}
    optimizer = jc.optim.natural_gradient(model, likelihood, batch, structure=structure, mask=mask)
    batches = jax.tree.map(lambda part: np.stack([part] * 25), batch)
    end = jax.tree.map(
        lambda leaf: leaf[-1],
        path(optimizer, functools.partial(jc.risk.nll, model, likelihood), params, batches),
    )
    assert_close(end["w"] + 1, np.linalg.lstsq(x, y)[0], 1e-3)
    assert np.all(end["frozen"] == 1) and end["order"].tolist() == [2, 1, 0]


def test_a_model_in_bfloat16_gets_near_the_error_of_float32():
    def model(dtype, params, x):
        x, first, second = (each.astype(dtype) for each in (x, *params))
        return jnp.float32(jnp.tanh(x @ first) @ second)

    x = np.array(normal(256, 8))
    batch = x, np.tanh(x @ normal(8, 16) / 3) @ normal(16, 2) / 4 + 0.03 * normal(256, 2)

    def error(dtype):
        own = functools.partial(model, dtype)
        optimizer = jc.optim.natural_gradient(own, GAUSSIAN, batch, structure="kfac")
        start, objective = (
            [normal(8, 24) / 3, normal(24, 2) / 5],
            functools.partial(jc.risk.nll, own, GAUSSIAN),
        )
        return np.mean(
            (own(jc.train.fit(objective, start, optimizer, batch, steps=300).params, x) - batch[1]) ** 2
        )

    assert error(jnp.bfloat16) < 1.5 * error(jnp.float32)

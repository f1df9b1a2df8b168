"""Streams, metrics, callbacks, checkpoints and the memory of a step."""

import itertools
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxconcepts as jc
from jaxconcepts.train import _fit, _programs, _step, _task, batches, fit

RNG, KEY, ADAM = np.random.default_rng(0), jax.random.key(0), optax.adam(0.1)
X = np.float32(RNG.normal(size=(22, 4)))
DATA, START = (X, X @ np.float32([1, 2, 3, 4])), np.zeros(4, np.float32)


def noisy(w, batch, count, key):
    errors = batch[0] @ w - batch[1] + 0.1 * jax.random.normal(key)
    return jnp.mean(errors**2), count + 1, {"worst": jnp.abs(errors).max(), "first": (w[:2], count)}


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def run(data, **options):
    return fit(noisy, START, ADAM, data, key=KEY, model_state=0, **options)


def stream(start=0):
    return batches(KEY, DATA, 5, start=start)


def numpy_stream(start=0):
    return map(jax.device_get, stream(start))


def slices(data=DATA):
    return [jax.tree.map(lambda leaf: leaf[i : i + 5], data) for i in range(0, 22, 5)]  # noqa: B023


def test_a_stream_equals_the_arrays_that_it_is_cut_from(monkeypatch):
    got, want = run(stream(), steps=9), run(DATA, steps=9, batch_size=5)
    chex.assert_trees_all_close(got._replace(position=0), want._replace(position=0), rtol=1e-5)
    assert_array_equal(got.metrics["first"][1], np.arange(9))
    monkeypatch.setattr(_fit, "_LARGE_MODEL_BYTES", 0)
    chex.assert_trees_all_close(run(DATA, steps=9, batch_size=5), want, rtol=1e-5)


@pytest.mark.parametrize("steps", [None, 8])
@pytest.mark.parametrize("large", [0, 2**22])
def test_a_loader_that_ends_early_on_a_short_batch_loses_nothing(steps, large, monkeypatch):
    monkeypatch.setattr(_fit, "_LARGE_MODEL_BYTES", large)

    class Loader:
        def __iter__(self):
            x, y = np.empty_like(X), np.empty(22)  # Refilled in place.
            for own_x, own_y in slices():
                x[: len(own_y)], y[: len(own_y)] = own_x, own_y
                yield [x[: len(own_y)], y[: len(own_y)]]

    w, seen = np.float64(START), []
    for x, y in slices():
        seen.append(np.mean((x @ w - y) ** 2))
        w = w - 0.1 * 2 * x.T @ (x @ w - y) / len(y)
    result = fit(squares, START, optax.sgd(0.1), Loader(), steps=steps, progress=True)
    assert_allclose(result.params, w, rtol=1e-5)
    assert_allclose(result.losses, seen + [np.nan] * (3 if steps else 0), rtol=1e-5)
    assert result.steps == 5 and not result.diverged


@pytest.mark.parametrize("large", [0, 2**22])
def test_a_loader_may_refill_the_memory_that_it_has_given_to_jax(large, monkeypatch):
    monkeypatch.setattr(_fit, "_LARGE_MODEL_BYTES", large)
    room = np.zeros(32, np.float32)
    aligned = room[-room.ctypes.data % 64 // 4 :][:4]  # A CPU takes this without a copy.

    def loader():
        for step in range(40):
            aligned[:] = step
            yield jax.device_put(aligned).block_until_ready()

    result = fit(lambda w, batch: w * 0 + batch.mean(), 0.0, ADAM, loader(), steps=None)
    assert_array_equal(result.losses, np.arange(40))


def test_a_run_draws_only_the_batches_that_it_trains_on():
    source, drawn = iter(slices()), []
    assert fit(squares, START, ADAM, source, steps=0).steps == 0
    result = fit(squares, START, ADAM, source, steps=1)

    def stop(_):
        drawn.append(source.__length_hint__())
        raise StopIteration

    options = {"callback": stop, "callback_every": 3}
    result = fit(squares, START, ADAM, source, steps=9, resume=result, **options)
    assert (result.steps, result.position.step, drawn, len(list(source))) == (2, 3, [2], 2)
    assert fit(squares, START, ADAM, source, steps=2).steps == 0


@pytest.mark.parametrize("bad", [0, 2, 3])
def test_a_bad_batch_leaves_the_state_of_the_steps_before_it(bad):
    good = slices()[:4]
    spoilt = [(x, y + np.nan if index == bad else y) for index, (x, y) in enumerate(good)]
    with pytest.warns(RuntimeWarning, match=f"step {bad}, whose batch is bad"):
        result = fit(squares, START, ADAM, iter(spoilt), steps=4)
    assert result.diverged and result.bad_batch and result.steps == bad
    result = fit(squares, START, ADAM, iter(good[bad:]), steps=4, resume=result)
    whole = fit(squares, START, ADAM, iter(good), steps=4)
    chex.assert_trees_all_equal((result.params, result.opt_state), (whole.params, whole.opt_state))


@pytest.mark.parametrize(
    ("xp", "large"), [(np, 2**22), (jnp, 2**22), (jnp, 0)]
)  # Blocks of 32, or single steps.
@pytest.mark.parametrize(("bad", "steps"), [(3, 4), (3, 5), (31, 99), (32, 99), (70, 99)])
def test_the_steps_begun_after_a_failure_change_nothing(xp, large, bad, steps, monkeypatch):
    monkeypatch.setattr(_fit, "_LARGE_MODEL_BYTES", large)
    shifts = (xp.array(np.nan if step == bad else 2 * step, "f") for step in itertools.count())
    with pytest.warns(RuntimeWarning, match=f"step {bad}, whose batch is bad"):
        result = fit(lambda w, shift: w + shift, 0.0, optax.sgd(1.0), shifts, steps=steps)
    assert (result.params, result.steps) == (-bad, bad)
    assert_array_equal(result.losses[:bad], np.arange(bad))


@pytest.mark.parametrize("large", [0, 2**22])
@pytest.mark.parametrize(
    ("cause", "objective", "optimizer"),
    [
        ("a loss", lambda w, _: w + 0 * jnp.log(w), optax.sgd(1.0)),
        ("a gradient", lambda w, _: w + 0 * jnp.sqrt(w - 0.5), optax.sgd(1.0)),
        ("an update", lambda w, _: w, optax.stateless(lambda g, w: jnp.where(w < 1, jnp.inf, -g))),
    ],
)
def test_a_stream_that_diverges_ends_at_the_last_parameters_with_a_finite_loss(
    cause, objective, optimizer, large, monkeypatch
):
    monkeypatch.setattr(_fit, "_LARGE_MODEL_BYTES", large)
    for steps in (6, 7):  # An even and an odd number of steps are begun in vain.
        with pytest.warns(RuntimeWarning, match=f"diverged at step 2, which met or led to {cause}"):
            result = fit(objective, 2.5, optimizer, itertools.repeat(0.0), steps=steps)
        assert (result.params, result.diverged, result.bad_batch) == (0.5, True, False)
        assert_array_equal(result.losses, [2.5, 1.5] + [np.nan] * (steps - 2))


def test_a_batch_may_mix_numpy_s_arrays_with_jax_s_and_with_keys():
    keys = jax.random.split(KEY, 35)  # A full block and a short one.
    source = ((np.float32(i), jnp.float32(2 * i), keys[i]) for i in range(35))
    result = fit(
        lambda w, b: w + b[0] + b[1] + jax.random.normal(b[2]), 0.0, optax.sgd(1.0), source, steps=None
    )
    assert_allclose(result.losses, 2 * np.arange(35) + jax.vmap(jax.random.normal)(keys), atol=1e-5)


@pytest.mark.parametrize("streamed", [None, stream, numpy_stream])
def test_a_killed_run_resumes_from_its_callback_s_checkpoint(streamed, tmp_path):
    def go(start=0, **options):
        return run(streamed(start), **options) if streamed else run(DATA, batch_size=5, **options)

    def save_and_die(so_far):
        kept.append(so_far)
        checkpointer.save(tmp_path / str(so_far.steps), so_far)
        if so_far.steps == 6:
            raise KeyboardInterrupt

    kept, whole = [], go(steps=10)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        with pytest.raises(KeyboardInterrupt):
            go(steps=10, callback=save_and_die, callback_every=3)
        checkpointer.wait_until_finished()
        stored = jc.upgrade(checkpointer.restore(tmp_path / "6"), go(steps=0))
        if not streamed:
            chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "6", go(steps=0)), stored)
    resumed = go(stored.position.step, steps=4, resume=stored)
    assert_array_equal(np.r_[stored.losses[:6], resumed.losses], whole.losses)
    history = {"losses": 0, "metrics": 0, "steps": 0}
    chex.assert_trees_all_equal(resumed._replace(**history), whole._replace(**history))

    # What a callback kept, and what was resumed from, is still there and unchanged.
    chex.assert_trees_all_equal(kept[0].opt_state, go(steps=3).opt_state)
    assert_array_equal(jax.tree.leaves(stored.opt_state)[1], jax.tree.leaves(kept[1].opt_state)[1])


def test_the_caller_s_arrays_stay_valid_even_if_the_optimizer_holds_them():
    params = jnp.ones(4)
    fit(squares, params, jc.optim.proximal_gradient(0.1, lambda w, _: w, accelerate=True), stream(), steps=3)
    assert_array_equal(params, 1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_split_as_the_parameters_are(kind):
    def objective(w, batch):
        errors = jnp.sum(batch[0] * w[None], axis=1) - batch[1]
        return jnp.mean(errors**2), errors

    split = NamedSharding(jax.make_mesh((4,), ("model",), (kind,)), P("model"))
    train = partial(fit, objective, optimizer=ADAM, steps=3, callback=lambda _: True, callback_every=2)
    got = train(params=jax.device_put(START, split), data=iter(slices()))
    assert got.params.sharding == got.opt_state[0].mu.sharding == split
    chex.assert_trees_all_close(*jax.device_get((got, train(params=START, data=iter(slices())))), atol=1e-4)


def test_a_step_of_adam_needs_under_five_times_the_parameters():
    def objective(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x.sum()

    params, count = [jax.ShapeDtypeStruct((256, 256), "f")] * 4, jax.ShapeDtypeStruct((), "i")
    point = _step.Point(params, None, jc.train.Position(count, count, count, None))
    task = _task.Task.of(objective, ADAM, None, None)
    inner = partial(_programs.one_step, task=task, dataset=None, shardings=None)
    step = jax.jit(lambda spent, **rest: inner(spent=spent, **rest), donate_argnums=0)
    spent = point, jax.eval_shape(ADAM.init, params)
    memory = (
        step.lower(spent, current=point, status=count, batch=np.ones((4, 256))).compile().memory_analysis()
    )
    assert memory.alias_size_in_bytes >= 3 * 2**20 and memory.temp_size_in_bytes < 0.6 * 2**20


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(stream(), steps=1, batch_size=2), "batch_size must be None"),
        (lambda: run(stream(), steps=1, target_loss=0), "target_loss must be None"),
        (lambda: run(DATA, steps=None), "steps must be"),
        (lambda: run(iter([(X, "text")]), steps=1), "arrays, got one with a str"),
        (lambda: run(iter([(X, 2**31 + np.arange(22))]), steps=1), "integers that fit 32 bits"),
        (lambda: jax.jit(lambda: run(stream(), steps=1))(), "data must be arrays under `jit`"),
        (lambda: jax.jit(lambda: run(DATA, steps=1, callback=print))(), "callback must be None"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

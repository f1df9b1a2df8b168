from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jaxconcepts import layers, likelihoods, losses, optim, risk
from jaxconcepts.train import batches, fit

DATA = np.float32([[1, 4], [2, 5], [5, 1], [4, 2]]), np.float32([19, 26, 19, 20])
START, KEY, DESCENT = np.float32([2, 5]), np.uint32([0, 1]), optim.gradient_descent(0.005)
MOMENTUM = optim.gradient_descent(optim.multi_step_schedule(0.02, [2], steps_per_epoch=5), momentum=0.9)


def squares(w, batch):
    return risk.empirical(losses.squared_error(batch[0] @ w, batch[1]), *batch[2:])


def noisy(params, batch, state, key):
    w, norm = params
    x, state = layers.batch_norm(batch[0], norm, state, training=True)
    return squares(w, (layers.dropout(key, x, 0.2, training=True), *batch[1:])), state


def fit_noisy(data, **options):
    norm, state = layers.batch_norm_init(2)
    return fit(noisy, (START, norm), MOMENTUM, data, key=KEY, model_state=state, **options)


def regression(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 2))
    return np.float32(x), np.float32(x @ [3, 4] + rng.normal(size=size)), np.float32(np.arange(size) // 9)


@pytest.mark.parametrize("batch_size", [1, 3, None])
def test_reaches_the_target_on_all_the_data(batch_size):
    result = fit(squares, [2, 5], DESCENT, DATA, steps=1000, batch_size=batch_size, key=KEY, target_loss=1e-4)
    assert result.converged and not result.diverged and squares(result.params, DATA) <= 1e-4
    assert_allclose(result.params, [3, 4], atol=0.01)
    assert_array_equal(np.isfinite(result.losses), np.arange(1000) < result.steps)


def test_target_is_checked_before_the_first_step_and_after_the_last():
    run = partial(fit, squares, START, DESCENT, DATA, steps=3, batch_size=1, key=KEY)
    at_once, at_last = run(target_loss=100), run(target_loss=squares(run().params, DATA) + 1e-4)
    assert (at_once.converged, at_once.steps, at_last.converged, at_last.steps) == (True, 0, True, 3)


def test_a_perfect_batch_is_not_convergence():
    data = np.ones((4, 1), np.float32), np.float32([0, 0, 0, 9])
    assert not fit(squares, [0], DESCENT, data, steps=20, batch_size=1, key=KEY, target_loss=1e-2).converged


def test_equals_a_numpy_loop_over_the_same_batches():
    w, seen = np.float64(START), []
    for x, y in jax.device_get(list(batches(KEY, DATA, 3, steps=9))):
        seen.append(np.mean((x @ w - y) ** 2))
        w = w - 0.005 * 2 * x.T @ (x @ w - y) / 3
    result = fit(squares, START, DESCENT, DATA, steps=9, batch_size=3, key=KEY)
    assert_allclose(result.params, w, rtol=1e-5)
    assert_allclose(result.losses, seen, rtol=1e-4)
    assert result.position[:3] == (9, 6, 3)


def test_saved_and_resumed_run_equals_the_unbroken_one():
    run = partial(fit_noisy, regression(23), batch_size=5)
    whole, first = run(steps=14), run(steps=7)
    second = run(steps=7, resume=serialization.from_bytes(run(steps=0), serialization.to_bytes(first)))
    joined = second._replace(losses=jnp.concatenate([first.losses, second.losses]), steps=2 * second.steps)
    chex.assert_trees_all_equal(joined, whole)


@pytest.mark.parametrize("options", [{}, {"batch_size": 3, "key": KEY, "target_loss": 1e-3}])
def test_progress_changes_nothing_and_traces_once(options, capsys):
    chex.clear_trace_counter()
    optimizer = optax.GradientTransformation(DESCENT.init, chex.assert_max_traces(DESCENT.update, n=1))
    objective = chex.assert_max_traces(squares, n=2 if options else 1)  # A batch, and all the data.
    shown = fit(objective, [2, 5], optimizer, DATA, steps=500, progress=True, **options)
    assert f"{shown.steps}/500" in capsys.readouterr().err
    chex.assert_trees_all_equal(shown, fit(squares, [2, 5], DESCENT, DATA, steps=500, **options))


def test_divergence_returns_the_last_parameters_with_a_finite_loss():
    with pytest.warns(RuntimeWarning, match="diverged at step 2,"):
        result = fit(lambda w, _: w + 0 * jnp.log(w), 2.5, optax.sgd(1.0), None, steps=9)
    assert (result.params, result.steps, result.diverged, result.converged) == (0.5, 2, True, False)
    assert_array_equal(result.losses[:3], [2.5, 1.5, np.nan])


@pytest.mark.parametrize(
    "spoil", [lambda w, bad: jnp.where(bad, np.nan, 0), lambda w, bad: jnp.sqrt(0 * w + ~bad)]
)
def test_bad_batch_or_gradient_loses_no_good_step(spoil):
    def objective(w, batch, count, key):
        return w + spoil(w, count == 3), count + 1

    with pytest.warns(RuntimeWarning, match="diverged at step 3,"):
        result = fit(objective, 0.0, optax.sgd(1.0), None, steps=9, model_state=0)
    assert (result.params, result.model_state, result.steps) == (-3, 3, 3)


@pytest.mark.parametrize("spoilt", [0, 1])
def test_a_bad_example_is_told_from_divergence(spoilt):
    data = jax.tree.map(np.copy, DATA)
    data[spoilt][2] = np.nan
    step = next(n for n, batch in enumerate(batches(KEY, data, 1)) if np.isnan(batch[spoilt]).any())
    run = partial(fit, squares, START, batch_size=1, key=KEY)
    with pytest.warns(RuntimeWarning, match=f"step {step}, whose batch is bad"):
        result = run(DESCENT, data, steps=99)
    assert result.diverged and result.bad_batch
    assert_array_equal(result.params, run(DESCENT, DATA, steps=step).params)
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert not run(optim.gradient_descent(0.2), DATA, steps=999).bad_batch


def test_a_nan_gradient_stops_the_run_unless_optax_was_told_to_skip_it():
    run = partial(fit, lambda w, _: jnp.sqrt(w**2), 0.0, data=None, steps=3)
    with pytest.warns(RuntimeWarning, match="step 0"):
        assert run(optax.set_to_zero()).diverged
    assert run(optax.apply_if_finite(DESCENT, 5)).opt_state.total_notfinite == 3


def test_an_update_that_is_not_finite_is_not_taken_but_a_constant_infinity_may_stay():
    run = partial(fit, lambda w, _: w[0] ** 2, np.float32([1, -np.inf]), data=None, steps=3)
    assert not run(DESCENT).diverged
    with pytest.warns(RuntimeWarning, match="step 0, which met or led to an update"):
        assert run(optax.adam(0.1, eps=0)).params[0] == 1


def test_a_call_sees_what_the_objective_closes_over_now():
    def objective(w, _):
        return (w - centre) ** 2

    for centre in (1.0, 2.0, jnp.array(3.0), jnp.array(4.0)):
        assert fit(objective, 0.0, optax.sgd(0.5), None, steps=2000).params == centre


def test_each_term_has_its_own_batches():
    def objective(w, batch):
        return sum(squares(w, own) for own in batch.values()), batch["few"][1]

    data = {"few": DATA, "many": regression(23), "whole": DATA}
    sizes = {"few": 3, "many": 5, "whole": None}
    result = fit(objective, START, DESCENT, data, steps=4, batch_size=sizes, key=KEY, target_loss=0)
    assert_array_equal(result.metrics, [batch["few"][1] for batch in batches(KEY, data, sizes, steps=4)])
    assert_array_equal(np.sort(result.metrics.reshape(3, 4)), [np.sort(DATA[1])] * 3)
    assert result.position[1:3] == (
        {"few": 3, "many": 0, "whole": None},
        {"few": 0, "many": 20, "whole": None},
    )
    with pytest.raises(ValueError, match="a size for each term"):
        batches(KEY, data, 2)


def test_runs_under_jit_and_vmap_stop_on_their_own():
    def run(rate):
        options = {"steps": 400, "batch_size": 3, "key": KEY, "target_loss": 1e-3, "progress": True}
        return fit(squares, START, optim.gradient_descent(rate), DATA, **options)

    together, alone = jax.jit(jax.vmap(run))(jnp.array([1e-5, 0.01, 1])), run(0.01)
    assert_array_equal([together.converged, together.diverged], [[0, 1, 0], [0, 0, 1]])
    assert together.steps[1] == alone.steps and np.isfinite(together.params).all()
    assert_allclose(together.params[1], alone.params, rtol=1e-5)
    assert_allclose(jax.vmap(run)(jnp.array([0.01])).losses[0], alone.losses, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.MultiSteps(optax.polyak_sgd(), 2),
        optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau()),
        optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(0.05), 1),
    ],
)
def test_any_optax_optimizer_works(optimizer):
    assert fit(squares, START, optimizer, DATA, steps=1000, target_loss=1e-4, model_fn=jnp.dot).converged


def test_extras_are_bound_to_the_step_s_batch_state_and_key():
    def model(w, x, count, key):
        return x @ w + count + jax.random.normal(key)

    def objective(w, batch, count, key):
        return jnp.sum(model(w, batch[0], count, key)), count + 1

    def update(grads, state, params, *, value, grad, value_fn, batch, model_fn):
        gaps = [
            value - value_fn(params),
            value - model_fn(params, batch[0]).sum(),
            (grad - batch[0].sum(0)).sum(),
        ]
        return 0 * grads, state + jnp.abs(jnp.array(gaps))

    optimizer = optax.GradientTransformationExtraArgs(lambda params: jnp.zeros(3), update)
    result = fit(
        objective, START, optimizer, DATA, steps=8, batch_size=1, key=KEY, model_state=0, model_fn=model
    )
    assert_allclose(result.opt_state, 0, atol=1e-4)
    assert len(np.unique(np.round(result.losses % 1, 4))) == 8  # A fresh key at each step.


def test_half_precision_parameters_keep_their_type():
    result = fit(squares, jnp.bfloat16(START), optax.adam(0.1), DATA, steps=20)
    assert result.params.dtype == jnp.bfloat16 and result.losses[-1] < result.losses[0] / 4


def test_a_step_s_work_does_not_grow_with_the_data():
    def cost(size):
        data = jax.ShapeDtypeStruct((size, 2), np.float32), jax.ShapeDtypeStruct((size,), np.float32)
        run = (
            jax.jit(partial(fit, squares, START, DESCENT, steps=5, batch_size=8, key=KEY))
            .lower(data)
            .compile()
        )
        return np.array([run.cost_analysis()["flops"], run.memory_analysis().temp_size_in_bytes])

    assert (cost(10**7) < 2 * cost(10**3)).all()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("devices", "batch_size"), [(4, 24), (8, 5)])
def test_sharded_data_equal_one_device_without_gathering(kind, devices, batch_size):
    run, data = partial(fit_noisy, steps=6, batch_size=batch_size, target_loss=0), regression(64)
    mesh = jax.make_mesh((devices,), ("data",), (kind,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put(data, NamedSharding(mesh, P("data")))
        program = jax.jit(run).lower(sharded).compile()
        got = jax.device_get(program(sharded))
    assert "all-gather" not in program.as_text()
    assert batch_size != 24 or "f32[6,2]" in program.as_text()  # Each device works on its share of a batch.
    chex.assert_trees_all_close(got, jax.device_get(run(data)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_data_need_no_mesh_context(kind):
    run, data = partial(fit, squares, START, DESCENT, steps=6, batch_size=8, key=KEY), regression(64)
    sharded = jax.device_put(data, NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), P("data")))
    assert_allclose(run(sharded, progress=True).params, run(data).params, rtol=1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
def test_axis_name_counts_devices_by_their_weight(check_vma):
    run, data = partial(fit, squares, START, MOMENTUM, steps=6), regression(64)
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(
        partial(run, axis_name="data"), mesh=mesh, in_specs=P("data"), out_specs=P(), check_vma=check_vma
    )
    chex.assert_trees_all_close(jax.device_get(jax.jit(mapped)(data)), jax.device_get(run(data)), rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": -1}, "steps must be"),
        ({"batch_size": 2}, "key must be"),
        ({"batch_size": 5, "key": KEY}, "batch_size must be at most"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"target_loss": np.nan}, "target_loss"),
        ({"data": (DATA[0], np.ma.masked_equal(DATA[1], 20))}, "no masked entries"),
        ({"data": (1.7e9 + DATA[0].astype(float), DATA[1])}, "keep its differences"),
        ({"resume": START}, "resume must be"),
        ({"objective": lambda w, batch: w}, r"scalar loss, got shape \(2,\)"),
        ({"objective": lambda w, *_: w.sum(), "model_state": ()}, r"must return \(loss, model_state\)"),
        ({"objective": lambda w, *_: (w.sum(), 0.5), "model_state": 0}, "model_state must start with floats"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit(
            **{"objective": squares, "params": START, "optimizer": DESCENT, "data": DATA, "steps": 1} | change
        )


@pytest.mark.parametrize("is_natural", [False, True], ids=["adamw on a stream", "natural gradient"])
def test_indices_among_the_parameters_stay_fixed(is_natural):
    def model(params, x):
        return x[:, params["columns"]] @ params["w"]

    def objective(params, batch):
        return risk.nll(model, gaussian, params, batch)

    x, gaussian = np.float32(np.random.default_rng(0).normal(size=(20, 3))), likelihoods.gaussian()
    batch, start = (x, 2 * x[:, 2] - x[:, 1]), {"columns": np.array([2, 1]), "w": np.zeros(2)}
    optimizer = optim.natural_gradient(model, gaussian, batch) if is_natural else optax.adamw(0.1)
    result = fit(objective, start, optimizer, batch if is_natural else iter([batch] * 200), steps=200)
    assert result.steps == 200
    np.testing.assert_array_equal(result.params["columns"], np.int32([2, 1]), strict=True)
    np.testing.assert_allclose(result.params["w"], [2, -1], atol=1e-2)
    template = fit(objective, start, optimizer, batch, steps=0)
    assert template.params["columns"].dtype == np.int32
    with pytest.raises(ValueError, match="such as one batch"):
        fit(objective, start, optimizer, iter([batch]), steps=0)

"""The natural gradient: what theory says, what it refuses, and the loops that it runs in."""

import functools

import chex
import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from sklearn import datasets

import jaxconcepts as jc
from experiments.benchmarks import stability
from tests.fisher.reference import assert_close, flat, mlp, mlp_params, normal

CATEGORICAL, GAUSSIAN = jc.likelihoods.categorical(), jc.likelihoods.gaussian()
STRUCTURES = ["dense", "operator", "low_rank", "diagonal", "kfac", "ekfac"]


def linear(w, x):
    return x @ w


def regression():
    inputs = np.asarray(normal(40, 5) @ normal(5, 5))
    return inputs, inputs @ np.asarray(normal(5)) + np.asarray(normal(40))


def classification(seed=0):
    inputs = normal(32, 4, seed=seed)
    return inputs, jnp.argmax(inputs[:, :3], axis=1)


def stepper(optimizer, objective):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(params, state, batch):
        value, grads = jax.value_and_grad(objective)(params, batch)
        updates, state = optimizer.update(
            grads, state, params, batch=batch, value=value, value_fn=objective, x=0
        )
        return optax.apply_updates(params, updates), state

    chex.clear_trace_counter()
    return step


def path(optimizer, objective, params, batches):
    step, points = stepper(optimizer, objective), [(params, optimizer.init(params))]
    for batch in batches:
        points.append(step(*points[-1], batch))
    return points


classifier_loss = functools.partial(jc.risk.nll, mlp, CATEGORICAL)


@functools.cache
def classifier():
    optimizer = jc.optim.natural_gradient(mlp, CATEGORICAL, classification(), structure="kfac")
    step, point = stepper(optimizer, classifier_loss), (mlp_params(), optimizer.init(mlp_params()))
    for seed in range(3):
        point = step(*point, classification(seed))
    return step, point


def test_one_undamped_step_solves_least_squares(x64):
    batch = regression()
    optimizer = jc.optim.natural_gradient(linear, GAUSSIAN, batch, damping=1e-14)
    _, (params, state) = path(
        optimizer, functools.partial(jc.risk.nll, linear, GAUSSIAN), jnp.zeros(5), [batch]
    )
    assert_close(params, np.linalg.lstsq(*batch)[0], 1e-9)
    assert_close(state.step_size, 1, 1e-9)


def test_undamped_path_ignores_a_linear_reparametrisation(x64):
    inputs, basis, bernoulli = regression()[0], normal(5, 5, seed=1), jc.likelihoods.bernoulli()
    batches = [(rows, np.sin(rows @ np.arange(5)) > 0) for rows in (inputs[4:], inputs[:-4]) * 2]
    ends = []
    for change in (jnp.eye(5), basis):

        def model(w, x, change=change):
            return x @ (change @ w)

        optimizer = jc.optim.natural_gradient(model, bernoulli, batches[0], structure="dense", damping=1e-14)
        points = path(optimizer, functools.partial(jc.risk.nll, model, bernoulli), jnp.zeros(5), batches)
        assert points[-1][1].rejected == 0
        ends.append([change @ params for params, _ in points])
    assert_close(*ends, 1e-7)


@pytest.mark.parametrize(("structure", "strength"), [*((name, 0.5) for name in STRUCTURES), ("dense", 500)])
def test_l2_penalty_leads_to_the_ridge_optimum(structure, strength):
    inputs, targets = batch = regression()

    def objective(w, batch):
        return jc.risk.nll(linear, GAUSSIAN, w, batch) + strength * jc.penalties.l2(w)

    optimizer = jc.optim.natural_gradient(linear, GAUSSIAN, batch, structure=structure)
    ridge = np.linalg.solve(inputs.T @ inputs / 40 + 2 * strength * np.eye(5), inputs.T @ targets / 40)
    points = path(optimizer, objective, jnp.zeros(5), [batch] * 150)
    for params, _ in points[80:]:
        assert_close(params, ridge, 1e-4)


@pytest.mark.usefixtures("third_party_broadcasting")
@pytest.mark.parametrize("name", [name for name in stability.PROBLEMS if name not in ("MLP", "transformer")])
def test_defaults_learn_every_kind_of_problem(name):
    first, last, _ = stability.losses(stability.PROBLEMS[name], seeds=2, steps=80)
    assert np.all(last < first / 2)


@pytest.mark.parametrize("fault", ["inputs", "label"])
def test_nan_batch_costs_one_step(fault):
    step, (params, state) = classifier()
    inputs, labels = classification()
    bad = (inputs.at[0, 0].set(jnp.nan), labels) if fault == "inputs" else (inputs, labels.at[0].set(7))
    same, after = step(params, state, bad)
    chex.assert_trees_all_equal(
        (same, after.curvature, after.damping), (params, state.curvature, state.damping)
    )
    assert (after.rejected, after.step_size) == (state.rejected + 1, 0)
    state = state._replace(count=after.count)
    chex.assert_trees_all_equal(
        step(same, after, (inputs, labels))[0], step(params, state, (inputs, labels))[0]
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_singular_dense_matrix_wastes_no_first_steps(dtype):
    batch, start = tuple(part[:8] for part in classification()), jax.tree.map(dtype, mlp_params())
    optimizer = jc.optim.natural_gradient(mlp, CATEGORICAL, batch, structure="dense")
    params, state = path(optimizer, classifier_loss, start, [batch] * 5)[-1]
    assert state.rejected <= 1
    assert classifier_loss(params, batch) < classifier_loss(start, batch) / 3


def test_overflowing_step_is_shortened_and_raises_the_damping():
    batch, poisson = (np.ones((4, 1)), np.full(4, 500.0)), jc.likelihoods.poisson()
    optimizer = jc.optim.natural_gradient(linear, poisson, batch, damping=1e-6)
    objective = functools.partial(jc.risk.nll, linear, poisson, batch=batch)
    points = path(optimizer, lambda w, batch: objective(w), jnp.zeros(1), [batch] * 25)
    params, state = points[1]
    assert objective(params) < objective(points[0][0]) / 2
    assert_close(params, 499 * state.step_size)
    assert state.damping > 1
    assert_close(points[-1][0], np.log(500))

    start, unused = points[0]
    eager, _ = optimizer.update(jax.grad(objective)(start), unused, start, batch=batch, value_fn=objective)
    assert_close(eager, params)


@pytest.mark.parametrize("penalty", [1e3, np.nan, -np.inf])
def test_step_that_is_harmful_at_any_length_is_not_taken(penalty):
    batch = regression()

    def objective(w, batch):
        return jc.risk.nll(linear, GAUSSIAN, w, batch) + jnp.where(jnp.any(w != 0), penalty, 0)

    optimizer = jc.optim.natural_gradient(linear, GAUSSIAN, batch, damping=1e-3)
    params, state = path(optimizer, objective, jnp.zeros(5), [batch])[-1]
    assert not np.any(params)
    assert (state.rejected, state.step_size) == (1, 0)
    assert state.damping > 1e-3


def test_rare_and_confidently_wrong_example_is_learnt():
    bernoulli = jc.likelihoods.bernoulli()
    usual, rare = (np.eye(2)[[0, 0]], np.ones(2)), (np.eye(2), np.ones(2))
    objective = functools.partial(jc.risk.nll, linear, bernoulli)
    optimizer = jc.optim.natural_gradient(linear, bernoulli, usual, damping=1e-6)
    params, _ = path(optimizer, objective, jnp.array([1.0, -30.0]), ([rare] + [usual] * 20) * 3)[-1]
    assert params[1] > 0


@pytest.mark.parametrize(("structure", "size"), [("dense", 4), ("dense", 32), ("kfac", 4)])
def test_small_batches_of_nearly_separable_data_settle(structure, size):
    inputs, labels = datasets.load_breast_cancer(return_X_y=True)
    data = (inputs - inputs.mean(0)) / inputs.std(0), labels
    bernoulli = jc.likelihoods.bernoulli()
    objective = functools.partial(jc.risk.nll, linear, bernoulli)
    optimizer = jc.optim.natural_gradient(linear, bernoulli, data, structure=structure)
    chosen = np.random.default_rng(0).integers(569, size=(2000, size))
    points = path(optimizer, objective, jnp.zeros(30), [(data[0][rows], labels[rows]) for rows in chosen])
    assert np.median([objective(params, data) for params, _ in points[1000::20]]) < 0.12
    assert max(state.damping for _, state in points) < 1e4


def test_steps_shorten_in_noise_and_recover_without_it():
    inputs, targets = batch = regression()
    noisy = [(inputs[rows], targets[rows]) for rows in np.random.default_rng(0).integers(40, size=(150, 40))]
    optimizer = jc.optim.natural_gradient(linear, GAUSSIAN, batch)
    objective = functools.partial(jc.risk.nll, linear, GAUSSIAN)
    points = path(optimizer, objective, jnp.zeros(5), noisy + [batch] * 150)
    assert points[150][1].review.trust < 0.5
    assert_close(points[-1][0], np.linalg.lstsq(*batch)[0], 1e-4)


def test_checkpoints_resume_to_the_same_result(tmp_path):
    step, point = classifier()
    blank = jax.tree.map(jnp.zeros_like, point)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", point)
        checkpointer.wait_until_finished()
        points = [point, checkpointer.restore(tmp_path / "run", blank)]
    points.append(flax.serialization.from_bytes(blank, flax.serialization.to_bytes(point)))
    step = jax.jit(step.__wrapped__.__wrapped__)  # Restored arrays are placed otherwise, which may retrace.
    for seed in range(3, 6):
        points = [step(*point, classification(seed)) for point in points]
    chex.assert_trees_all_equal(*points)


def test_inside_optax_wrappers():
    def make(damping):
        return jc.optim.natural_gradient(
            mlp, CATEGORICAL, classification(), structure="kfac", damping=damping
        )

    wrapped = optax.apply_if_finite(
        optax.chain(optax.inject_hyperparams(make)(damping=0.1), optax.clip(9)), 3
    )
    batches = [classification()] * 4
    plain, inside = (
        path(optimizer, classifier_loss, mlp_params(), batches) for optimizer in (make(0.1), wrapped)
    )
    assert_close(inside[-1][0], plain[-1][0], 1e-4)
    assert classifier_loss(plain[-1][0], batches[0]) < classifier_loss(mlp_params(), batches[0]) / 2


@pytest.mark.usefixtures("third_party_broadcasting")
def test_in_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    module = nnx.Sequential(nnx.Linear(4, 5, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(5, 3, rngs=nnx.Rngs(1)))
    graph, batch = nnx.graphdef(module), classification()

    def model(params, x):
        return nnx.merge(graph, params)(x)

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def step(module, optimizer, batch):
        objective = functools.partial(jc.risk.nll, model, CATEGORICAL, batch=batch)
        value, grads = jax.value_and_grad(objective)(nnx.state(module, nnx.Param))
        optimizer.update(module, grads, batch=batch, value=value, value_fn=objective)
        return value

    transform = jc.optim.natural_gradient(model, CATEGORICAL, batch, structure="kfac")
    optimizer = nnx.Optimizer(module, transform, wrt=nnx.Param)
    losses = [step(module, optimizer, batch) for _ in range(20)]
    assert losses[-1] < losses[0] / 20


def test_equinox_model_with_a_frozen_layer():
    module = eqx.nn.MLP(4, 3, 6, 1, jnp.tanh, key=jax.random.key(0))
    trainable = eqx.tree_at(lambda m: m.layers[0], jax.tree.map(eqx.is_inexact_array, module), False)
    params, frozen = eqx.partition(module, trainable)

    def model(params, x):
        return jax.vmap(eqx.combine(params, frozen))(x)

    objective, batch = functools.partial(jc.risk.nll, model, CATEGORICAL), classification()
    optimizer = jc.optim.natural_gradient(model, CATEGORICAL, batch, structure="ekfac")
    trained = path(optimizer, objective, params, [batch] * 20)[-1][0]
    assert trained.layers[0].weight is None
    assert objective(trained, batch) < objective(params, batch) / 10


@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_stopped_gradient_freezes_a_leaf_and_narrow_types_stay(structure):
    def model(params, x):
        return mlp(params | {"hidden": jax.lax.stop_gradient(params["hidden"])}, x)

    start, batch = jax.tree.map(jnp.bfloat16, mlp_params()), classification()
    objective = functools.partial(jc.risk.nll, model, CATEGORICAL)
    optimizer = jc.optim.natural_gradient(model, CATEGORICAL, batch, structure=structure)
    end = path(optimizer, objective, start, [batch] * 15)[-1][0]
    chex.assert_trees_all_equal_dtypes(start, end)
    assert np.array_equal(flat(end["hidden"]), flat(start["hidden"]))
    assert objective(end, batch) < objective(start, batch) / 3


@pytest.mark.parametrize("structure", STRUCTURES)
def test_scale_by_fisher_solves_with_the_structure(structure):
    params, batch = mlp_params(), classification()
    optimizer = optax.chain(
        jc.optim.scale_by_fisher(
            mlp, CATEGORICAL, batch, structure=structure, damping=lambda step: 0.1 * (1 + step)
        ),
        optax.sgd(2.0),
    )
    state, matrix = optimizer.init(params), getattr(jc.fisher, structure)(mlp, CATEGORICAL, params, batch)
    for damping in (0.1, 0.2):
        updates, state = optimizer.update(params, state, params, batch=batch, value=None)
        dense = np.asarray(matrix.to_dense(), float) + damping * np.eye(40)
        assert_close(updates, -2 * np.linalg.solve(dense, flat(params)), 2e-4)


def test_scale_by_fisher_averages_the_batches_that_are_finite():
    optimizer = jc.optim.scale_by_fisher(jnp.multiply, GAUSSIAN, ([0.0], None), damping=0, decay=0.75)
    state, scaled = optimizer.init(0.0), []
    for x in (2.0, np.nan, 4.0):
        update, state = optimizer.update(1.0, state, 0.0, batch=([x], None))
        scaled.append(update)
    assert_close(scaled, [1 / 4, 1 / 4, 1 / 10])


def test_refusals():
    batch = classification()
    optimizer = jc.optim.natural_gradient(mlp, CATEGORICAL, batch)
    with pytest.raises(ValueError, match=r"hidden by `optax.masked`.*close over them"):
        optax.masked(optimizer, {"hidden": False, "bias": True, "output": True}).init(mlp_params())
    with pytest.raises(ValueError, match="update must be given `value_fn`"):
        optimizer.update(mlp_params(), None, mlp_params(), batch=batch)
    with pytest.raises(ValueError, match="structure must be one of 'auto', 'dense'"):
        jc.optim.natural_gradient(mlp, CATEGORICAL, batch, structure="full")

"""Sharded batches give what one device gives, and are never gathered."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxconcepts as jc
from tests.fisher.reference import assert_close, normal

CATEGORICAL = jc.likelihoods.categorical()
MESHES = {"auto": (AxisType.Auto, 4), "explicit": (AxisType.Explicit, 8), "manual": (AxisType.Explicit, 4)}


def plain(params, ids, axis_name):
    rows = jax.typeof(ids).sharding
    lookup = {"out_sharding": rows.update(spec=P(*rows.spec, None))} if rows.mesh.explicit_axes else {}
    return jnp.tanh(params["table"].at[ids].get(**lookup) @ params["w"] + params["b"][None, None])


def normalised(params, ids, axis_name):
    norm, state = jc.layers.batch_norm_init(3)
    return jc.layers.batch_norm(plain(params, ids, None), norm, state, training=True, axis_name=axis_name)[0]


def estimate(structure, kind):
    def run(model, params, batch, axis_name):
        # Under `shard_map` the chunks are cut from a device's own 8 examples.
        size = 8 if axis_name is None else 3
        options = {"kind": kind, "key": jax.random.key(0), "chunk_size": size, "axis_name": axis_name}
        matrix = getattr(jc.fisher, structure)(model, CATEGORICAL, params, batch, **options)
        return matrix.solve(params, damping=0.5), matrix.num_observations[None] / 100

    return run


def optimise(name, structure):
    def run(model, params, batch, axis_name):
        objective = functools.partial(jc.risk.nll, model, CATEGORICAL, axis_name=axis_name)
        optimizer = getattr(jc.optim, name)(
            model, CATEGORICAL, batch, structure=structure, damping=0.1, axis_name=axis_name
        )

        def step(carry, _):
            params, state = carry
            value, grads = jax.value_and_grad(objective)(params, batch)
            updates, state = optimizer.update(
                grads, state, params, batch=batch, value=value, value_fn=objective
            )
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), length=2)[0][0]

    return run


def fit(_, params, batch, axis_name):
    def model_fn(params, ids, scale, key):
        return scale * jc.layers.dropout(key, normalised(params, ids, None), 0.25, training=True)

    def objective(params, batch, scale, key):
        return jc.risk.nll(
            functools.partial(model_fn, scale=scale, key=key), CATEGORICAL, params, batch
        ), 0.9 * scale

    optimizer = jc.optim.natural_gradient(
        functools.partial(plain, axis_name=None), CATEGORICAL, batch, structure="kfac"
    )
    options = {
        "steps": 2,
        "batch_size": 16,
        "key": jax.random.key(0),
        "model_state": jnp.ones(()),
        "model_fn": model_fn,
    }
    return jc.train.fit(objective, params, optimizer, batch, **options).params


def density(_, params, batch, axis_name):
    def log_prob(b, sample):
        return -jnp.sum(jnp.cosh(b * sample[0]))

    arguments = log_prob, params["b"] / 4, batch[0]
    expected = jc.fisher.expected_information(*arguments, batch[2][:, 0], axis_name=axis_name)
    observed = jc.fisher.observed_information(*arguments, axis_name=axis_name)
    return expected.entries, observed.entries, jc.fisher.score(*arguments, axis_name=axis_name) / 32


CASES = {
    "dense": (plain, estimate("dense", "exact")),
    "operator": (plain, estimate("operator", "empirical")),
    "diagonal": (plain, estimate("diagonal", "sampled")),
    "ekfac": (plain, estimate("ekfac", "exact")),
    "kfac, batch norm": (normalised, estimate("kfac", "sampled")),
    "natural gradient": (plain, optimise("natural_gradient", "kfac")),
    "scale_by_fisher": (plain, optimise("scale_by_fisher", "diagonal")),
    "density": (plain, density),
    "fit": (plain, fit),
}
# Under `shard_map` each device draws its own batches, so `fit` has no one-device twin.
RUNS = [(name, mode) for name in CASES for mode in MESHES if (name, mode) != ("fit", "manual")]


def arguments():
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.5, 1, (32, 2)) * np.arange(-8, 24).clip(0)[:, None]
    params = {"table": normal(5, 4), "w": normal(4, 3) / 2, "b": normal(3)}
    return params, (rng.integers(5, size=(32, 2)), rng.integers(3, size=(32, 2)), weights)


def bound(name, axis_name=None):
    model, run = CASES[name]
    return lambda params, batch: run(functools.partial(model, axis_name=axis_name), params, batch, axis_name)


@functools.cache
def on_one_device(name):
    return jax.jit(bound(name))(*arguments())


@pytest.mark.parametrize(("name", "mode"), RUNS)
def test_sharded_batch_equals_one_device(name, mode):
    (axis_type, devices), (params, batch), function = MESHES[mode], arguments(), bound(name)
    mesh = jax.make_mesh((devices,), ("data",), (axis_type,))
    sharded = (
        jax.device_put(params, NamedSharding(mesh, P())),
        jax.device_put(batch, NamedSharding(mesh, P("data"))),
    )
    if mode == "manual":
        function = jax.shard_map(bound(name, "data"), mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        program = jax.jit(function).lower(*sharded).compile()
    assert_close(program(*sharded), on_one_device(name), 1e-4)
    assert "all-gather" not in program.as_text()


def test_model_closed_over_an_explicit_array_is_told_what_to_do():
    def model(scale, w, x):
        return jax.jit(jnp.multiply)(scale, w) * x

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        scale, arguments = (
            jnp.full((), 2.0),
            (jc.likelihoods.gaussian(), 1.0, (jax.reshard(jnp.ones(4), P("data")), None)),
        )
        assert jc.fisher.diagonal(jax.tree_util.Partial(model, scale), *arguments).trace() == 4
        with pytest.raises(ValueError, match=r"bind them with `jax.tree_util.Partial`"):
            jax.jit(lambda scale: jc.fisher.diagonal(functools.partial(model, scale), *arguments))(scale)

"""With parameters split over devices, states and matrices are split too, and nothing else changes."""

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

GAUSSIAN, SPECS = jc.likelihoods.gaussian(1.0), [P(None, "model"), P("model", None)]


def model(params, x):
    for w in params:
        x = jnp.tanh(jnp.dot(x, w, out_sharding=P() if jax.typeof(w).sharding.mesh.explicit_axes else None))
    return x


def arguments():
    return [normal(8, 8) / 3, normal(8, 8, seed=1) / 3], (
        np.array(normal(16, 8)),
        np.array(normal(16, 8, seed=1)),
    )


def split(params, axis_type):
    mesh = jax.make_mesh((4,), ("model",), (axis_type,))
    return mesh, jax.device_put(params, [NamedSharding(mesh, spec) for spec in SPECS])


def share_of_a_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(leaf.addressable_shards[0].data.size for leaf in leaves) / sum(leaf.size for leaf in leaves)


def assert_split_alike(tree, params):
    assert all(a.sharding.is_equivalent_to(b.sharding, 2) for a, b in zip(tree, params, strict=True))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("structure", ["diagonal", "kfac", "ekfac"])
def test_a_stored_matrix_is_split(structure, axis_type):
    @jax.jit
    def uses(matrix, vector):
        merged = jc.fisher.merge(matrix, matrix)
        return matrix.solve(vector, damping=0.1), matrix.quadratic(vector), merged.logdet(damping=0.1)

    (params, batch), build = arguments(), functools.partial(getattr(jc.fisher, structure), model, GAUSSIAN)
    mesh, parts = split(params, axis_type)
    want = uses(build(params, batch), params)
    with jax.set_mesh(mesh):
        matrix = build(parts, batch)
        got = uses(matrix, parts)
    assert share_of_a_device(matrix) < 0.26
    if structure != "kfac":
        assert_split_alike(matrix.spectrum, parts)
    if axis_type is AxisType.Explicit:
        assert_split_alike(got[0], parts)
    assert_close(jax.device_get(got), want, 1e-3)


@pytest.mark.parametrize("name", ["natural_gradient", "scale_by_fisher", "soap"])
def test_a_state_stays_split_on_explicit_axes(name):
    params, batch = arguments()
    optimizer = optax.with_extra_args_support(
        jc.optim.soap(0.01, eps=1e-3)
        if name == "soap"
        else getattr(jc.optim, name)(model, GAUSSIAN, batch, structure="kfac")
    )
    objective = functools.partial(jc.risk.nll, model, GAUSSIAN, batch=batch)

    def step(params, state):
        return optimizer.update(jax.grad(objective)(params), state, params, batch=batch, value_fn=objective)

    def second_step(params):
        start = optimizer.init(params)
        program = jax.jit(step).lower(params, start).compile()
        return program(params, program(params, start)[1])

    (mesh, parts), want = split(params, AxisType.Explicit), second_step(params)[0]
    assert share_of_a_device(optimizer.init(parts)) < 0.3  # Also while the mesh is not set.
    with jax.set_mesh(mesh):
        updates, state = second_step(parts)
    assert share_of_a_device(state) < 0.3
    assert_split_alike(updates, parts)
    assert_close(jax.device_get(updates), want, 0.03 if name == "soap" else 2e-3)


@pytest.mark.usefixtures("third_party_broadcasting")
def test_the_fsdp_example_matches_one_device():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    from examples import fsdp

    four, one = fsdp.train(devices=4, steps=20), fsdp.train(devices=1, steps=20)
    assert_close(jax.device_get(four.losses), one.losses, 1e-3)
    assert one.losses[-1] < 0.7 * one.losses[0]
    assert share_of_a_device((four.params, four.opt_state)) < 0.3

"""Every risk on several devices equals its value and gradient on one."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxconcepts import information, likelihoods, losses, risk
from tests.exact import assert_close

RNG = np.random.default_rng(0)
KERNEL, FEATURES = np.float32(RNG.normal(size=(3, 16))), np.float32(RNG.normal(size=(8, 5, 3)))
# Devices hold unequal weight, and the first holds none.
WEIGHTS = np.float32(RNG.uniform(size=(8, 5)) * np.maximum(np.arange(8) - 1, 0)[:, None])
BATCH = FEATURES, np.where(WEIGHTS > 0, RNG.integers(0, 16, (8, 5)), -100), WEIGHTS


def means(kernel, batch, **axis):
    logits = batch[0] @ kernel
    soft = losses.softmax_cross_entropy(
        logits, information.softmax(batch[0] @ kernel[::-1]), label_smoothing=0.1
    )
    return (
        risk.nll(lambda w, x: x @ w, likelihoods.categorical(), kernel, batch, **axis)
        + risk.empirical(soft, **axis)
        + risk.structural(information.entropy_from_logits(logits), (kernel**2).sum(), 0.1, batch[2], **axis)
    )


def linear_cross_entropy(kernel, batch, **axis):
    features, labels, weights = batch
    options = {"weights": weights, "bias": kernel[0], "label_smoothing": 0.1, "chunk_size": 2}
    each = losses.linear_cross_entropy(features, kernel, labels, soft_cap=3, z_loss=0.1, chunk_size=2)
    return risk.linear_cross_entropy(features, kernel, labels, **options, **axis) + risk.empirical(
        each, weights, **axis
    )


def linear_kl(kernel, batch, **axis):
    return risk.linear_kl(batch[0], KERNEL[::-1], batch[0], kernel, temperature=2.0, chunk_size=2, **axis)


RISKS = pytest.mark.parametrize("objective", [means, linear_cross_entropy, linear_kl])


def orders(objective):
    """The value, and the gradients in the kernel and in the features."""
    both = jax.value_and_grad(lambda kernel, features, *rest: objective(kernel, (features, *rest)), (0, 1))
    return jax.jit(both)


@functools.cache
def on_one_device(objective):
    return orders(objective)(KERNEL, *BATCH)


def assert_matches(objective, sharded_objective, mesh, kernel_spec):
    kernel = jax.device_put(KERNEL, NamedSharding(mesh, kernel_spec))
    batch = jax.device_put(BATCH, NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        program = orders(sharded_objective).lower(kernel, *batch).compile()
        got = program(kernel, *batch)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(on_one_device(objective)), strict=True):
        assert_close(a, np.asarray(b), 1e-5)
    assert "all-gather" not in program.as_text()


@RISKS
@pytest.mark.parametrize(("axis_type", "devices"), [(AxisType.Auto, 4), (AxisType.Explicit, 8)])
def test_a_sharded_batch_is_never_gathered(objective, axis_type, devices):
    assert_matches(objective, objective, jax.make_mesh((devices,), ("rows",), (axis_type,)), P())


@RISKS
@pytest.mark.parametrize(("axis_type", "shape"), [(AxisType.Auto, (2, 4)), (AxisType.Explicit, (2, 2))])
def test_a_kernel_sharded_over_the_vocabulary_is_never_gathered(objective, axis_type, shape):
    mesh = jax.make_mesh(shape, ("rows", "classes"), (axis_type, axis_type))
    assert_matches(objective, objective, mesh, P(None, "classes"))


@RISKS
def test_axis_name_weighs_devices_by_what_they_hold(objective):
    mesh = jax.make_mesh((4,), ("rows",))
    local = functools.partial(objective, axis_name="rows")
    assert_matches(
        objective, jax.shard_map(local, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P()), mesh, P()
    )


def test_a_mesh_need_not_divide_the_machine():
    mesh = jax.make_mesh((3,), ("rows",), (AxisType.Auto,))
    batch = jax.device_put(jax.tree.map(lambda leaf: leaf[:6], BATCH), NamedSharding(mesh, P("rows")))
    assert "all-gather" not in orders(linear_cross_entropy).lower(KERNEL, *batch).compile().as_text()


def test_replicated_logits_meet_sharded_labels():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))
    labels = jax.device_put(np.arange(4), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        slope = jax.jit(jax.grad(lambda z, y: losses.softmax_cross_entropy(z, y).sum()))(
            np.zeros((4, 4)), labels
        )
    assert_close(slope, 0.25 - np.eye(4), 1e-6)


def test_poisson_samples_and_losses_do_not_depend_on_the_sharding():
    mesh, poisson = jax.make_mesh((4,), ("rows",), (AxisType.Explicit,)), likelihoods.poisson()
    of_samples = jax.jit(lambda outputs: poisson.nll(outputs, poisson.sample(jax.random.key(0), outputs)))
    got = of_samples(jax.device_put(FEATURES, NamedSharding(mesh, P("rows"))))
    assert_close(got, np.asarray(of_samples(FEATURES)), 1e-6)

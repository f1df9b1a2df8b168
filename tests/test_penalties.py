import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxconcepts as jc
from jaxconcepts.penalties import elastic_net, ewc, l1, l2, lp_norm, prox_elastic_net, prox_l1

TREE = {"w": np.float32([[3, -4], [0, 1]]), "b": np.float32([-2])}


def test_penalties_sum_over_all_leaves():
    assert (l1(TREE), l2(TREE), elastic_net(TREE, 0.5)) == (10, 30, 25)
    assert l1({}) == l2(np.zeros(0)) == lp_norm(np.zeros(0), 3) == 0


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, 200, np.inf])
def test_norm_of_a_tree_is_that_of_its_entries(p):
    want = np.linalg.norm([3, -4, 0, 1, -2.0], p)
    assert_allclose(lp_norm(TREE, p), want, rtol=1e-6)
    assert_allclose(lp_norm(TREE, jnp.float32(p)), want, rtol=1e-6)


@jax.jit
def derivatives(x, p):
    return (
        lp_norm(x, p),
        jax.grad(lp_norm)(x, p),
        jax.hessian(lp_norm)(x, p),
        jax.jacrev(jax.grad(lp_norm))(x, p),
    )


@pytest.mark.parametrize("p", [2, 3, 16])
@pytest.mark.parametrize("scale", [1e-28, 1, 1e28])
@pytest.mark.parametrize("entries", [[2, -1, 1.1], [1, -1, 0.7], [1, 0, -0.5]])
def test_norm_has_exact_derivatives_at_any_scale_tie_or_zero(entries, scale, p):
    x = np.float32(scale) * np.float32(entries)
    norm = scale * np.linalg.norm(np.float64(x) / scale, p)
    share = np.abs(np.float64(x)) / norm
    gradient = np.sign(x) * share ** (p - 1)
    hessian = (p - 1) / norm * (np.diag(share ** (p - 2)) - np.outer(gradient, gradient))
    for got, want in zip(derivatives(x, p), (norm, gradient, hessian, hessian), strict=True):
        assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("p", [2, 2.5])
def test_a_dominant_entry_keeps_its_tiny_curvature_with_a_fixed_order(p):
    x = np.float32([1e-4, -2, 2e-4])
    share = np.abs(np.float64(x)) / np.linalg.norm(np.float64(x), p)
    want = (p - 1) / 2 * share[1] ** (p - 2) * np.sum(share[::2] ** p)
    assert_allclose(jax.jit(jax.hessian(lambda x: lp_norm(x, p)))(x)[1, 1], want, rtol=1e-5)


def test_long_vectors_keep_an_exact_gradient_and_their_nan():
    x = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    assert_allclose(jax.grad(lp_norm)(x, 2), x / np.linalg.norm(np.float64(x)), rtol=1e-5)
    x[3] = np.nan
    assert np.isnan(lp_norm(x, np.inf))


def test_norm_reaches_the_largest_float():
    assert_allclose(lp_norm([2e38, -2e38], 2), 2e38 * 2**0.5, rtol=1e-6)
    assert lp_norm([np.inf, 1], 2) == np.inf


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, np.inf])
def test_norm_has_no_slope_at_zero_and_passes_nan_on(p):
    for got in derivatives(np.zeros(3, np.float32), p):
        assert_array_equal(got, 0)
    assert np.isnan(lp_norm([np.nan, 1], p))


def test_kinks_take_the_smallest_subgradient():
    assert_array_equal(jax.grad(l1)(jnp.array([-1.0, 0, 1])), [-1, 0, 1])
    assert_array_equal(jax.hessian(elastic_net)(jnp.zeros(2), 3), 6 * np.eye(2))
    slopes = jax.grad(lp_norm)((jnp.array([2.0, -2, 1]), jnp.array([2.0])), np.inf)
    assert_allclose(np.concatenate(slopes), np.array([1, -1, 0, 1]) / 3)


def test_narrow_types_do_not_overflow():
    assert l2(np.float16([300])) == 90_000
    assert l1(np.int8([-128])) == 128


def test_masks_follow_optax():
    tree = {"layer": TREE, "ignored": np.float32([np.nan])}
    assert l1(tree, mask={"layer": True, "ignored": False}) == 10
    assert l2(tree, mask=lambda tree: jax.tree.map(lambda leaf: leaf.ndim == 2, tree)) == 26
    assert l1([TREE["w"], TREE["b"]], mask=[False, True]) == 2
    assert jax.grad(l2)(tree, mask={"layer": True, "ignored": False})["ignored"] == 0
    module = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    assert l2(module, mask=jax.tree.map(lambda leaf: leaf.ndim == 2, module)) == l2(module.weight)


def test_leaves_may_be_sharded_differently():
    mesh = jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,))
    tree = jax.device_put(np.arange(8.0), NamedSharding(mesh, PartitionSpec("model"))), jnp.ones(3)
    assert_allclose(lp_norm(tree, 3), (784 + 3) ** (1 / 3), rtol=1e-6)


@pytest.mark.parametrize("beta", [0.0, 0.7])
def test_proximal_map_minimises_penalty_plus_distance(beta):
    w, grid = np.float32([-3, -0.5, 0, 0.59, 0.61, 2]), np.linspace(-4, 4, 80_001)[:, None]
    cost = 2 * (np.abs(grid) + beta * grid**2) + (grid - w) ** 2 / (2 * 0.3)
    got = prox_elastic_net(w, 0.3, strength=2, beta=beta) if beta else prox_l1(w, 0.3, strength=2)
    assert_allclose(got, grid[cost.argmin(0), 0], atol=1e-4)
    assert_array_equal(got[1:4], 0)


def test_proximal_map_keeps_types_nan_and_unmasked_leaves():
    tree = jnp.bfloat16([3, np.nan]), jnp.ones(1)
    shrunk, kept = prox_l1(tree, 1, strength=1, mask=(True, False))
    assert shrunk.dtype == jnp.bfloat16 and kept == 1
    assert_array_equal(np.float32(shrunk), [2, np.nan])
    assert np.isnan(prox_l1([1.0], -1.0, strength=1))


@pytest.mark.parametrize("structure", ["dense", "operator"])
def test_ewc_is_the_rise_in_a_linear_task_s_loss(structure):
    rng = np.random.default_rng(0)
    x, anchor, params = rng.normal(size=(9, 3)), rng.normal(size=3), rng.normal(size=3)
    matrix = getattr(jc.fisher, structure)(lambda w, x: x @ w, jc.likelihoods.gaussian(), anchor, (x, None))
    assert_allclose(ewc(params, anchor, matrix), np.mean((x @ (params - anchor)) ** 2) / 2, rtol=1e-5)
    assert_allclose(jax.hessian(ewc)(anchor, anchor, matrix), x.T @ x / 9, rtol=1e-4)
    with pytest.raises(ValueError, match=r"anchor.*\(3,\), got \(3, 1\)"):
        ewc(params, anchor[:, None], matrix)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp_norm(TREE, -1), "p must be in"),
        (lambda: elastic_net(TREE, -1), "beta must be in"),
        (lambda: prox_l1(TREE, 1, strength=-1), "strength must be in"),
        (lambda: l1(TREE, mask={"w": True}), "mask must be a prefix"),
        (lambda: l1(TREE["w"], mask=np.ones(2, bool)), r"mask must hold.*\(2, 2\)"),
        (lambda: l2({"activation": jnp.tanh}), "params must hold only arrays"),
        (lambda: l2({"dropout": jax.random.key(0)}), r"got a random key at \['dropout'\]"),
        (lambda: ewc(TREE, TREE, TREE), "matrix must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jaxconcepts.layers import BatchNormParams, batch_norm, batch_norm_init, local_response_norm

X = np.random.default_rng(0).normal(2, 3, (16, 5, 3)).astype(np.float32)
PARAMS = BatchNormParams(np.float32([1, -2, 3]), np.float32([0.5, 0, -1]))
STATE = np.float32([0, 1, 2]), np.float32([1, 2, 3])
REAL = np.arange(16) % 7 > 2  # The first of 8 devices holds no real example.
PADDED = np.where(REAL[:, None, None], X, np.nan)


def reference(rows):
    rows = np.float64(rows).reshape(-1, 3)
    y = PARAMS.scale * (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5) + PARAMS.shift
    return y, (0.9 * STATE[0] + 0.1 * rows.mean(0), 0.9 * STATE[1] + 0.1 * rows.var(0, ddof=1))


def train(x, where=None, params=PARAMS, **options):
    return batch_norm(x, params, STATE, training=True, where=where, **options)


def with_gradient(x, where, **options):
    gradient = jax.grad(lambda x: jnp.sum(jnp.sin(train(x, where, **options)[0])))(x)
    return *train(x, where, **options), gradient


@pytest.mark.parametrize("offset", [0, 1e6])
def test_training_matches_float64_however_far_from_zero(offset):
    x = X + np.float32(offset)
    (y, state), (want, want_state) = train(x), reference(x)
    assert_allclose(y.reshape(-1, 3), want, atol=1e-5)
    assert_allclose(state, want_state, rtol=1e-5)


def test_constant_feature_gives_the_shift():
    y, _ = train(np.full((1000, 3), 10000.1, np.float32))
    assert_allclose(y, np.tile(PARAMS.shift, (1000, 1)), atol=1e-6)


def test_evaluation_uses_and_keeps_the_running_statistics():
    y, state = batch_norm(X[0, :1], PARAMS, STATE, training=False)
    assert_allclose(y[0], PARAMS.scale * (X[0, 0] - STATE[0]) / np.sqrt(STATE[1] + 1e-5) + PARAMS.shift, 1e-5)
    assert_array_equal(state, STATE)


def test_features_may_come_first():
    y, _ = train(X.transpose(0, 2, 1), feature_axis=1)
    assert_allclose(y.transpose(0, 2, 1), train(X)[0], atol=1e-5)


@pytest.mark.parametrize("shape", [(16,), (16, 5), (16, 1, 1), (16, 5, 3)])
def test_padding_is_as_if_absent(shape):
    where = np.broadcast_to(REAL.reshape(16, *[1] * (len(shape) - 1)), shape)
    (y, state, gradient), (want, want_state) = with_gradient(PADDED, where), reference(X[REAL])
    assert_allclose(y[REAL].reshape(-1, 3), want, atol=1e-5)
    assert_allclose(state, want_state, rtol=1e-5)
    assert np.isfinite(gradient).all() and not gradient[~REAL].any() and not y[~REAL].any()


def test_too_few_values_never_spoil_the_running_statistics():
    for x, where in [(X[:0], None), (X[:, 0], np.zeros(16, bool)), (X[:, 0], np.arange(16) == 0)]:
        y, state = train(x, where)
        assert_array_equal(state, STATE)
        assert np.isnan(y).sum() == (0 if where is None else 3 * where.sum())


def test_half_precision_is_summed_in_float32():
    x = np.float16(300 * X)
    y, state = train(x)
    assert (y.dtype, state.variance.dtype) == (np.float16, np.float32)
    assert_allclose(state, reference(x)[1], rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_equals_one_device_without_gathering(kind):
    mesh = jax.make_mesh((8,), ("data",), (kind,))
    with jax.set_mesh(mesh):
        sharded = jax.device_put((PADDED, REAL), NamedSharding(mesh, P("data")))
        program = jax.jit(with_gradient).lower(*sharded).compile()
        got = program(*sharded)
    assert "all-gather" not in program.as_text()
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), got, with_gradient(PADDED, REAL))


@pytest.mark.parametrize(("x", "where"), [(PADDED, REAL), (X[:8, 0], None)])
def test_axis_name_pools_unequal_shares_and_single_examples(x, where):
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(
        lambda x, where: with_gradient(x, where, axis_name="data"),
        mesh=mesh,
        in_specs=P("data"),
        out_specs=(P("data"), P(), P("data")),
    )
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=2e-5), jax.jit(mapped)(x, where), with_gradient(x, where)
    )


@pytest.mark.parametrize("size", [1, 4, 5, 20])
def test_local_response_norm_sums_neighbouring_channels(size):
    x = np.float64(np.float32([[1e4, 1, -2, 3, 0, 50, 6, -7]]))
    sums = [np.sum(x[0, max(c - size // 2, 0) : c + (size + 1) // 2] ** 2) for c in range(8)]
    assert_allclose(local_response_norm(x, size=size), x / (2 + 1e-4 * np.array(sums)) ** 0.75, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(X[0, :1]), "more than one value per feature"),
        (lambda: train(X, params=batch_norm_init(1)[0]), r"params must be a pair.*\(3,\)"),
        (lambda: train(X, np.ones(3, bool)), r"where must have.*got \(3,\)"),
        (lambda: train(X, feature_axis=3), "feature_axis"),
        (lambda: train(X, decay=1.5), "decay"),
        (lambda: train(X, epsilon=-1), "epsilon"),
        (lambda: batch_norm(X, PARAMS, STATE, training="no"), "training must be a static"),
        (lambda: local_response_norm(X, size=0), "size"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

from jaxconcepts.layers import fractional_max_pool


def starts(key, size, output, window):
    return -fractional_max_pool(key, -jnp.arange(size)[:, None], output, window=window)[:, 0]


@pytest.mark.parametrize(("size", "output", "window"), [(25, 18, 2), (14, 5, 3), (9, 8, 2), (7, 2, 1)])
def test_windows_start_where_the_formula_says(size, output, window):
    keys = jax.random.split(jax.random.key(0), 500)
    got = np.asarray(jax.vmap(lambda key: starts(key, size, output, window))(keys))
    u, alpha = (np.arange(997)[:, None] + 0.5) / 997, (size - window) / (output - 1)
    want = np.floor((np.arange(output) + u) * alpha + 1e-9) - np.floor(u * alpha + 1e-9)
    assert_array_equal(np.unique(got, axis=0), np.unique(want, axis=0))
    assert np.abs(got.mean(0) - want.mean(0)).max() < 0.1


def test_single_window_is_the_last():
    assert starts(jax.random.key(0), 5, 1, 2) == 3


def test_halving_is_ordinary_max_pooling_also_when_sharded():
    x = np.random.default_rng(0).normal(size=(4, 6, 12, 3)).astype(np.float32)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    for placed in (x, jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))):
        y = fractional_max_pool(jax.random.key(0), placed, (3, 4), window=(2, 3))
        assert_array_equal(y, x.reshape(4, 3, 2, 4, 3, 3).max((2, 4)))


def test_nan_spoils_its_window_alone():
    x = np.ones((20_000, 3), np.float32)
    x[3] = np.nan
    assert_array_equal(
        np.isnan(fractional_max_pool(jax.random.key(0), x, 10_000))[:, 0], np.arange(10_000) == 1
    )


def test_ties_share_the_gradient_equally():
    x = jnp.array([[1.0, 1], [1, 0]])[..., None]
    gradient = jax.grad(lambda x: fractional_max_pool(jax.random.key(0), x, (1, 1)).sum())(x)
    assert_array_equal(gradient, x / 3)


@pytest.mark.parametrize("shape", [(5, 2), (0, 2), (2, 2, 2), (2.5, 2)])
def test_impossible_output_shape_is_named(shape):
    with pytest.raises(ValueError, match="output_shape"):
        fractional_max_pool(jax.random.key(0), np.ones((5, 5, 1)), shape)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jaxconcepts.layers import dropout, stochastic_depth

both = pytest.mark.parametrize("layer", [dropout, stochastic_depth])


@both
@pytest.mark.parametrize(("rate", "dtype"), [(0.3, jnp.float32), (0.9, jnp.float32), (0.001, jnp.bfloat16)])
def test_drops_at_its_rate_and_keeps_the_mean(layer, rate, dtype):
    count = 200_000
    y = layer(jax.random.key(0), jnp.ones(count, dtype), rate, training=True)
    assert y.dtype == dtype
    y, spread = np.float64(y), 4 * np.sqrt(rate * (1 - rate) / count)
    assert abs(np.mean(y == 0) - rate) < spread
    assert abs(y.mean() - 1) < spread / (1 - rate) + float(jnp.finfo(dtype).eps)


@both
def test_extreme_rates_and_evaluation(layer):
    key, x = jax.random.key(0), jnp.array([1, np.inf, 3])
    assert_array_equal(layer(key, x, 0, training=True), x)
    assert_array_equal(layer(key, x, 1, training=True), 0)
    assert_array_equal(jax.jacrev(lambda x: layer(key, x, 1, training=True))(x), 0)
    assert_array_equal(layer(None, x, 1, training=False), x)


@both
def test_bad_rate_raises_or_if_traced_gives_nan(layer):
    for rate in (-0.1, 1.5, np.nan):
        with pytest.raises(ValueError, match="rate must be in"):
            layer(jax.random.key(0), [1.0], rate, training=True)
        assert np.isnan(layer(jax.random.key(0), [1.0], jnp.array(rate), training=True))
    with pytest.raises(ValueError, match="key"):
        layer(None, [1.0], 0.5, training=True)


@both
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_mask(layer, kind):
    key, x = jax.random.key(0), np.ones((16, 6), np.float32)
    sharded = jax.device_put(x, NamedSharding(jax.make_mesh((8,), ("data",), (kind,)), P("data")))
    y = layer(key, sharded, 0.5, training=True)
    assert_allclose(y, layer(key, x, 0.5, training=True))
    assert y.sharding.is_equivalent_to(sharded.sharding, 2)


@both
def test_axis_name_gives_each_device_its_own_mask(layer):
    mapped = jax.shard_map(
        lambda x: layer(jax.random.key(0), x, 0.5, training=True, axis_name="data"),
        mesh=jax.make_mesh((4,), ("data",), (AxisType.Auto,)),
        in_specs=P("data"),
        out_specs=P("data"),
    )
    assert len(np.unique(np.reshape(jax.jit(mapped)(np.ones(128)), (4, 32)), axis=0)) == 4

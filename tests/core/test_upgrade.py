from typing import NamedTuple

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from numpy.testing import assert_array_equal

import jaxconcepts as jc


def through_flax(tree):
    return flax.serialization.msgpack_restore(flax.serialization.to_bytes(tree))


def test_wrappers_of_every_library_open_from_orbax(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def state(seed):
        module = nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(seed)), nnx.Dropout(0.1, rngs=nnx.Rngs(seed)))
        descent = optax.chain(optax.clip(1.0), jc.optim.gradient_descent(0.1, momentum=0.9))
        return {
            "nnx": nnx.state(module),
            "chain": descent.init(nnx.state(module, nnx.Param)),
            "equinox": eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(seed)),
            "others": (jax.random.key(seed, impl="rbg"), jnp.full(2, seed, jnp.bfloat16), seed, {3: None}),
        }

    saved = state(1)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", eqx.filter(saved, callable, inverse=True))
        checkpointer.wait_until_finished()
        stored = checkpointer.restore(tmp_path / "state")
    assert eqx.tree_equal(jc.upgrade(stored, state(0)), saved)
    params = nnx.filter_state(saved["nnx"], nnx.Param)
    assert eqx.tree_equal(jc.upgrade(through_flax(nnx.to_pure_dict(params)), params), params)


def test_a_key_opens_from_its_data():
    key = jax.random.key(5, impl="rbg")
    assert jc.upgrade(np.asarray(jax.random.key_data(key)), jax.eval_shape(lambda: key)) == key


def test_the_template_gives_the_sharding():
    mesh, stored = jax.make_mesh((4,), ("data",)), {"w": np.arange(8, dtype="f")}
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    array = jax.device_put(np.zeros(8, "f"), sharding)
    for leaf in array, jax.ShapeDtypeStruct((8,), "f", sharding=sharding):
        assert jc.upgrade(stored, {"w": leaf})["w"].sharding == sharding
    with jax.set_mesh(mesh):
        assert jc.upgrade(stored, {"w": jax.eval_shape(jnp.sin, array)})["w"].sharding == sharding
    assert not jc.upgrade(jax.device_put(stored, jax.devices()[1]), {"w": jnp.zeros(8)})["w"].committed


def test_64_bits_are_kept_or_refused():
    assert jc.upgrade(np.array([0.1]), np.zeros(1))[0] == 0.1
    assert_array_equal(jc.upgrade(np.array([0.5, np.nan]), jnp.zeros(2)), [0.5, np.nan])
    with pytest.raises(ValueError, match="float32 keeps"):
        jc.upgrade(np.array([0.1]), jnp.zeros(1))


@pytest.mark.parametrize(
    ("stored", "template"),
    [
        ({"b": np.ones(2), "c": np.ones(2)}, {"c": np.ones(2)}),
        ({}, {"b": np.ones(2)}),
        ({"b": np.ones(3)}, {"b": np.ones(2)}),
        ({"b": np.ones(2)}, {"b": None}),
        ({"b": {"c": 1}}, {"b": 1}),
        ({"b": -1}, {"b": np.uint32(0)}),
        ({"b": 2**40}, {"b": np.int32(0)}),
        ({"b": {"3x3 3x3 io": None}}, {"b": {"3x3 3x3 oi": None}}),
    ],
)
def test_a_mismatch_names_its_path(stored, template):
    with pytest.raises(ValueError, match="stored/a/b"):
        jc.upgrade({"a": stored}, {"a": template})


def test_a_type_migrates_itself_at_any_depth():
    class Scale(NamedTuple):
        variance: np.ndarray

        def _migrate(self, stored):
            return stored if "variance" in stored else {"variance": stored["std"] ** 2}

    template = [{"scale": Scale(np.zeros(()))}]
    assert jc.upgrade([{"scale": {"std": 3.0}}], template)[0]["scale"].variance == 9
    with pytest.raises(ValueError, match="stored/0/scale must be a Scale"):
        jc.upgrade([{"scale": {"width": 3.0}}], template)

"""What a release stored opens whole. Changing a stored type takes a migration, never a new fixture."""

import re
import shutil

import flax.serialization
import flax.traverse_util
import jax
import numpy as np
import orbax.checkpoint
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxconcepts as jc
from tests.released import states

TRANSFORMED = {
    "natural_gradient .*/history/(gradients|update)": "The flat vectors are cut into the parameters' leaves.",
    "natural_gradient .*/history/unrest": "A checksum now tells whether the batch repeats.",
    "natural_gradient kfac/.*/matrix/0": "A bias is part of its layer's factors, and needs no diagonal.",
    "natural_gradient kfac/.*/(inverse/.*|next_refresh)": "The next step inverts those factors anew.",
}
"""Patterns of stored paths, such as `"natural_gradient .*/damping"`, that a migration changes, and why."""

TEMPLATES = {
    **{name: lambda name=name: states.train(name, 0) for name in states.OPTIMIZERS},
    **{name: lambda name=name: states.matrix(name) for name in states.MATRICES},
    "posterior": lambda: jc.inference.laplace(states.matrix("kfac"), states.PARAMS),
    "estimate": states.estimate,
    "batch_norm": lambda: jc.layers.batch_norm_init(4),
    "fit": lambda: states.train_with_state(0),
}


@pytest.fixture(scope="module")
def stored():
    return flax.serialization.msgpack_restore((states.FOLDER / "0.1.0.msgpack").read_bytes())


@pytest.fixture(scope="module")
def stored_by_orbax(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    shutil.unpack_archive(states.FOLDER / "0.1.0.orbax.zip", folder)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder)


def opened(stored, name):
    return jc.upgrade(stored[name], jax.eval_shape(TEMPLATES[name]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_stored_array_comes_back_from_both_libraries(name, stored, stored_by_orbax):
    template = jax.eval_shape(TEMPLATES[name])
    state = jc.upgrade(stored[name], template)
    assert jax.tree.structure(state) == jax.tree.structure(template)
    jax.tree.map(assert_array_equal, jc.upgrade(stored_by_orbax[name], template), state)

    today = flax.traverse_util.flatten_dict({name: flax.serialization.to_state_dict(state)}, sep="/")
    for path, array in flax.traverse_util.flatten_dict({name: stored[name]}, sep="/").items():
        if array is not None and not any(re.fullmatch(pattern, path) for pattern in TRANSFORMED):
            places = [today[path]] if path in today else jax.tree.leaves(state)
            assert any(np.array_equal(array, leaf, equal_nan=True) for leaf in places), path

    # Today's form passes through the migrations unchanged.
    jax.tree.map(assert_array_equal, jc.upgrade(flax.serialization.to_state_dict(state), template), state)


@pytest.mark.parametrize("name", states.MATRICES)
def test_a_matrix_is_the_same_matrix(name, stored):
    assert_allclose(opened(stored, name).to_dense(), stored["expected"][name], atol=1e-6)


def test_a_posterior_predicts_the_same_variance(stored):
    variance = opened(stored, "posterior").predict(states.model, states.X[:2])[1]
    assert_allclose(variance, stored["expected"]["posterior"], rtol=1e-4)


def test_a_run_goes_on_with_the_same_batches_and_keys(stored):
    result = states.train_with_state(4, resume=opened(stored, "fit"))
    assert_allclose(result.losses, stored["expected"]["fit"], rtol=1e-5)


def test_the_natural_gradient_goes_on_downhill(stored):
    before = opened(stored, "natural_gradient kfac")
    after = states.train("natural_gradient kfac", 4, resume=before)
    assert after.opt_state.count == 8 and after.losses[-1] < after.losses[0] < before.losses[-1]

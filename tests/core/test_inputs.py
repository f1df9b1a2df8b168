"""Data as users bring them give the clean data's result, or a message that names the cause."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxconcepts as jc

GAUSSIAN = jc.likelihoods.gaussian()


def risk(batch, w=(1.0, 2.0)):
    return jc.risk.nll(jnp.inner, GAUSSIAN, np.array(w), batch)


X, Y = np.array([[1, 0], [2, 1], [3, 1], [5, 0]]), np.array([2, 3, 9, 4])


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4]])
def test_masked_entries_remove_their_observations(dtype, weights):
    masked = np.ma.masked_equal(X.astype(dtype), 5), np.ma.masked_equal(Y.astype(dtype), 3), weights
    assert risk(masked) == pytest.approx(risk((X[[0, 2]], Y[[0, 2]], weights and weights[::2])))


def test_masked_label_removes_its_position_alone():
    logits, labels = np.log([[[1, 3], [1, 1]]]), np.ma.masked_equal([[1, -1]], -1)
    got = jc.risk.nll(jnp.multiply, jc.likelihoods.categorical(), 1.0, (logits, labels))
    assert got == pytest.approx(np.log(4 / 3))


def test_masked_entry_outside_a_batch_is_nan():
    assert np.isnan(jc.losses.squared_error(np.ma.masked_equal([1, -99], -99), 0)).tolist() == [False, True]


def test_frame_of_mixed_columns():
    frame = pd.DataFrame({"dose": pd.array(X[:, 0], dtype="Int64"), "treated": X[:, 1] == 1})
    assert risk((frame, pd.Series(Y))) == risk((X, Y))
    frame.loc[0, "dose"] = pd.NA
    assert np.isnan(risk((frame, Y)))
    with pytest.raises(ValueError, match="expected numbers"):
        risk((frame.assign(treated=list("1010")), Y))


def test_misaligned_index_is_refused():
    with pytest.raises(ValueError, match="one index"):
        risk((pd.DataFrame(X), pd.Series(Y).sort_values()))
    with pytest.raises(ValueError, match="one index"):
        jc.losses.squared_error(pd.Series(Y), pd.Series(Y).sort_values())


@pytest.mark.parametrize(
    ("offset", "message"), [(2**31 + 5, "fit 32 bits"), (1.7e9, "subtract their offset")]
)
def test_inputs_that_32_bits_would_destroy_are_refused(offset, message):
    with pytest.raises(ValueError, match=message):
        risk((X + offset, Y))


def test_large_labels_stay_apart():
    with pytest.raises(ValueError, match="fit 32 bits"):
        jc.losses.zero_one(np.array([2**31 + 5]), np.array([2**31 + 6]))

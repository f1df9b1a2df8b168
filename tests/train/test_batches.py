import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from jaxconcepts.train import batches


def stream(size, batch_size, steps, seed=0, **options):
    return np.array(list(batches(jax.random.key(seed), np.arange(size), batch_size, steps=steps, **options)))


@pytest.mark.parametrize(("size", "batch_size"), [(1, 1), (4, 3), (17, 17), (1000, 375)])
def test_every_epoch_is_a_permutation(size, batch_size):
    epochs = stream(size, batch_size, 4 * size // np.gcd(size, batch_size)).reshape(-1, size)
    assert_array_equal(np.sort(epochs), np.tile(np.arange(size), (len(epochs), 1)))


def test_all_orders_are_equally_likely():
    _, counts = np.unique(stream(4, 4, 2400), axis=0, return_counts=True)
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3


def test_neighbours_in_the_stream_are_unrelated():
    order = stream(2**16, 2**16, 1)[0]
    pairs, _, _ = np.histogram2d(order[::2], order[1::2], 16)
    assert stats.chisquare(pairs.ravel()).pvalue > 1e-3
    assert stats.chisquare(np.bincount(np.diff(order) % 64)).pvalue > 1e-3


def test_order_depends_on_the_key_alone():
    assert_array_equal(stream(10, 4, 5).ravel(), stream(10, 5, 4).ravel())
    assert_array_equal(stream(10, 4, 2, start=3), stream(10, 4, 5)[3:])
    assert (stream(10, 4, 5) != stream(10, 4, 5, seed=1)).any()


def test_rows_stay_together_with_any_kind_of_key():
    for key in (jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")):
        batch = next(batches(key, {"x": np.eye(5), "y": [0, 1, 2, 3, 4]}, 3))
        assert_array_equal(batch["x"].argmax(1), batch["y"])


@pytest.mark.parametrize(
    ("data", "batch_size", "message"),
    [
        (np.ones(3), 4, "at most the 3"),
        (2**31 + np.arange(3), 1, "integers that fit 32 bits"),
        (np.ones(3), 0, "batch_size"),
        ((np.ones(3), np.ones(2)), 1, "same number"),
    ],
)
def test_bad_arguments_are_named_at_once(data, batch_size, message):
    with pytest.raises(ValueError, match=message):
        batches(jax.random.key(0), data, batch_size)

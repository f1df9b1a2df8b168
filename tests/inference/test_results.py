"""Tables, names, tests and intervals."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxconcepts as jc
from jaxconcepts.inference import Estimate, maximum_likelihood
from jaxconcepts.likelihoods import gaussian

FRAME = pd.DataFrame({"dose": np.sin(np.arange(30)), "treated": np.arange(30) % 2 == 0})
RESPONSE = 1 + 2 * FRAME["dose"] + 3 * FRAME["treated"] + 0.01 * np.cos(np.arange(30) ** 2)


def rows(table):
    """The estimate in each row, by its name."""
    cells = [line.split() for line in str(table).splitlines()[1:-2]]
    return {name: round(float(value)) for name, value, *_ in cells}


def test_a_summary_holds_wald_s_tests():
    params = {"b": jnp.array(2.0), "w": jnp.array([[-30.0, 1]])}
    fit = Estimate(params, {"b": 1.0, "w": jnp.array([[3, np.inf]])}, None, -1.5, True, 4, 2)
    assert_allclose(fit.p_values()["w"][0], [2 * stats.norm.sf(10), 1], rtol=1e-4)
    assert_allclose([end["b"] for end in fit.intervals(0.9)], stats.norm(2).interval(0.9), rtol=1e-5)
    lines = str(fit).splitlines()
    assert lines[1].split() == ["b", "2", "1", "2", "0.0455", "0.04004", "3.96"]
    assert_array_equal([line.split()[0] for line in lines[2:4]], ["w[0,0]", "w[0,1]"])
    assert "did not converge" in fit._replace(converged=False).summary()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float64, 1e-9)])
def test_student_s_t_is_right_under_jit(dtype, tolerance):
    df, t = (
        dtype(grid.ravel())
        for grid in np.meshgrid([1, 2.5, 9, 39, 41, 900, 3e3, 1e7, np.inf], [1e-3, 0.9, 2, 7])
    )
    fits = Estimate(t, np.ones_like(t), None, None, None, None, None, degrees_of_freedom=df)
    with jax.enable_x64(dtype == np.float64):
        p, (_, high) = jax.device_get(jax.jit(lambda fits: (fits.p_values(), fits.intervals(0.99)))(fits))
    assert_allclose(p, 2 * stats.t.sf(np.float64(t), np.float64(df)), tolerance)
    assert_allclose(high - t, stats.t.ppf(0.995, np.float64(df)), tolerance)


@pytest.mark.parametrize(
    ("model", "start", "want"),
    [
        (lambda p, x: p[0] + x @ p[1:], np.zeros(3), {"params[0]": 1, "dose": 2, "treated": 3}),
        (
            lambda p, x: p["b"] + jnp.sum(x * p["w"][None], 1),
            {"w": [0, 0], "b": 0},
            {"b": 1, "dose": 2, "treated": 3},
        ),
        (
            lambda p, x: p["dose"] + x @ p["w"],
            {"dose": 0, "w": [0, 0]},
            {"dose": 1, "w[dose]": 2, "treated": 3},
        ),
        (lambda p, x: 1 + p[1] * x[:, 0] + p[0] * x[:, 1], np.zeros(2), {"params[0]": 3, "params[1]": 2}),
    ],
)
def test_a_column_names_only_the_parameter_that_multiplies_it(model, start, want):
    assert rows(maximum_likelihood(model, gaussian(), start, (FRAME, RESPONSE))) == want


def test_a_column_names_its_own_axis_of_a_matrix():
    both = np.c_[RESPONSE - 1, 1 - RESPONSE]
    fit = maximum_likelihood(lambda p, x: x @ p["w"].T, gaussian(), {"w": np.zeros((2, 2))}, (FRAME, both))
    assert rows(fit) == {"w[0,dose]": 2, "w[0,treated]": 3, "w[1,dose]": -2, "w[1,treated]": -3}
    with pytest.raises(ValueError, match=r"columns \['site'\]"):
        maximum_likelihood(jnp.inner, gaussian(), np.zeros(3), (FRAME.assign(site="north"), RESPONSE))


def test_names_never_swap_rows():
    def fit(start):
        return maximum_likelihood(
            lambda p, x: p["a"] + x @ p["z"][::-1], gaussian(), start, (FRAME, RESPONSE)
        )

    unsorted = fit({"z": np.zeros(2), "a": 0.0})
    assert rows(unsorted.summary(["z[0]", "z[1]", "a"])) == {"a": 1, "z[0]": 3, "z[1]": 2}
    assert rows(unsorted.summary({"a": "level"})) == {"level": 1, "z[0]": 3, "z[1]": 2}
    with pytest.raises(ValueError, match="names must be a dictionary"):
        unsorted.summary(["treated", "dose", "level"])
    table = fit({"a": 0.0, "z": np.zeros(2)}).summary(["level", "treated", "dose"])
    assert rows(table) == {"level": 1, "treated": 3, "dose": 2}


def test_rows_in_another_order_are_refused():
    shuffled = RESPONSE.sort_values()
    for likelihood, targets, clusters in [
        (gaussian(), shuffled, None),
        (gaussian(abs(shuffled)), RESPONSE, None),
        (gaussian(), RESPONSE, shuffled > 2),
    ]:
        with pytest.raises(ValueError, match="one index"):
            maximum_likelihood(jnp.inner, likelihood, np.zeros(2), (FRAME, targets), clusters=clusters)


def test_a_stored_result_keeps_its_names_and_its_digits():
    fit = maximum_likelihood(jnp.inner, gaussian(), np.zeros(2), (FRAME, RESPONSE))
    template = maximum_likelihood(jnp.inner, gaussian(), np.zeros(2), (FRAME.to_numpy(float), -RESPONSE))
    opened = jc.upgrade(flax.serialization.msgpack_restore(flax.serialization.to_bytes(fit)), template)
    assert str(opened) == str(fit) and "treated" in str(fit)
    assert_array_equal(opened.covariance, fit.covariance)

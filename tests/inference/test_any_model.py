"""Several outputs and terms, frozen leaves, many rows, and examples that interact."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from jaxconcepts.inference import maximum_likelihood
from jaxconcepts.likelihoods import binomial, gaussian, poisson

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = X @ [1, 2, 3] + RNG.normal(size=40)


def linear(w, x):
    return x @ w


def assert_agrees(fit, *peers, rtol=1e-6):
    for got, name in [(fit.params, "params"), (fit.standard_errors, "bse")]:
        want = np.concatenate([getattr(peer, name) for peer in peers])
        assert_allclose(np.concatenate(jax.tree.leaves(got)), want, rtol)


def test_heads_without_a_parameter_in_common_are_separate_fits():
    def model(p, x):
        return {"count": x @ p[0], "mass": x[:, :2] @ p[1], "size": x @ p[2], "features": x}

    counts, start = RNG.poisson(np.exp(X[:, 0] / 2)), (np.zeros(3), np.zeros(2), np.zeros(3))
    likelihood = {"count": poisson(), "mass": gaussian(), "size": gaussian(), "features": None}
    targets = {"count": counts, "mass": 1000 * Y, "size": Y, "features": None}
    weights = {"count": None, "mass": None, "size": np.arange(40) < 25, "features": None}
    fit = maximum_likelihood(model, likelihood, start, (X, targets, weights))
    want = (
        sm.Poisson(counts, X).fit(disp=False),
        sm.OLS(1000 * Y, X[:, :2]).fit(),
        sm.OLS(Y[:25], X[:25]).fit(),
    )
    assert_agrees(fit, *want)
    assert_allclose(jax.tree.leaves(fit.dispersion), [own.scale for own in want], 1e-6)
    assert_allclose(fit.log_likelihood, sum(own.llf for own in want))


def test_terms_pool_their_observations_and_each_likelihood_has_its_own_noise():
    model = {"near": linear, "far": lambda w, x: 2 * x @ w}
    batch = {"far": (X[:15] / 2, Y[:15]), "near": (X[15:], Y[15:])}
    assert_agrees(maximum_likelihood(model, gaussian(), np.zeros(3), batch), sm.OLS(Y, X).fit())

    labels = np.arange(40) % 8
    fit = maximum_likelihood(
        model, gaussian(), np.zeros(3), batch, clusters={"near": labels[15:], "far": labels[:15]}
    )
    assert_agrees(fit, sm.OLS(Y, X).fit(cov_type="cluster", cov_kwds={"groups": labels}))

    fit = maximum_likelihood(model, dict.fromkeys(model, gaussian()), np.zeros(3), batch)
    variances = np.repeat([fit.dispersion["far"], fit.dispersion["near"]], [15, 25])
    assert_agrees(fit, sm.WLS(Y, X, 1 / variances).fit(cov_type="fixed scale"))
    # The equations of restricted maximum likelihood.
    leverages = np.einsum("ij,jk,ik->i", X, fit.covariance, X) / variances
    assert_allclose(np.sum((Y - X @ fit.params)[:15] ** 2), np.sum((variances * (1 - leverages))[:15]), 1e-6)

    batch["near"] = X[15:], np.where(np.arange(25) == 4, np.nan, Y[15:])
    assert "row 4 of 'near'" in maximum_likelihood(model, gaussian(), np.zeros(3), batch).reason


def test_masked_leaves_and_indices_are_not_fitted():
    def model(p, x):
        return x[:, p["columns"]] @ p["w"] + x @ p["frozen"]

    start = {"columns": np.array([2, 0]), "frozen": np.array([0, 2.0, 0]), "w": np.zeros(2)}
    fit = maximum_likelihood(
        model, gaussian(), start, (X, Y), mask={"columns": True, "frozen": False, "w": True}
    )
    want = sm.OLS(Y - 2 * X[:, 1], X[:, [2, 0]]).fit()
    assert fit.params["frozen"] is None and fit.standard_errors["columns"] is None
    assert_allclose([fit.params["w"], fit.p_values()["w"]], [want.params, want.pvalues], 1e-6)
    assert_allclose(fit.derived(lambda p: p["w"][p["columns"][1]]), [want.params[0], want.bse[0]])


@pytest.mark.parametrize("size", [40, 100_000])
def test_examples_that_interact_are_neither_split_nor_replaced(size):
    def model(w, x):
        return (x + jnp.roll(x, 1, 0) - x.mean(0, keepdims=True)) @ w

    rng, kept = np.random.default_rng(1), np.arange(size) % 3 > 0
    x, y = rng.normal(size=(size, 3)), rng.normal(size=size)
    fit = maximum_likelihood(model, gaussian(), np.zeros(3), (x, np.ma.array(y, mask=~kept)), robust=True)
    assert_agrees(fit, sm.OLS(y[kept], (x + np.roll(x, 1, 0) - x.mean(0))[kept]).fit(cov_type="HC0"))


def test_many_rows_go_in_chunks_with_their_trials_weights_and_clusters():
    rng, size = np.random.default_rng(2), 400_003
    x, trials, labels = rng.normal(size=(size, 12)), rng.integers(1, 9, size), rng.integers(0, 300, size)
    x[:, 0], x[:, 1], kept = 1, x[:, 1] + 3e4, np.arange(size) > 50_000  # Too skew for the normal equations.
    y = rng.binomial(trials, 1 / (1 + np.exp(-x[:, 2])))
    x[~kept] = np.nan

    def run():
        return maximum_likelihood(linear, binomial(trials), np.zeros(12), (x, y, kept), clusters=labels)

    run()
    tracemalloc.start()
    fit, peak = run(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes

    z = x[kept] - np.eye(12)[1] * 3e4
    chance = 1 / (1 + np.exp(-x[kept] @ fit.params))
    bread = np.linalg.inv(z.T @ (z * (trials[kept] * chance * (1 - chance))[:, None]))
    scores = np.zeros((300, 12))
    np.add.at(scores, labels[kept], z * (y[kept] - trials[kept] * chance)[:, None])
    errors = np.linalg.norm(scores @ bread, axis=0) * np.sqrt(300 / 299 * (len(z) - 1) / (len(z) - 12))
    assert np.abs(bread @ scores.sum(0) / errors).max() < 1e-6
    assert_allclose(fit.standard_errors[1:], errors[1:], 1e-6)


@pytest.mark.parametrize("unit", [1e-25, 1, 1e25])
def test_float32_rows_in_chunks_hold_a_column_of_years_in_any_units(unit):
    years = 1990 + np.arange(200_000) % 30
    x, y = np.c_[np.ones(len(years)), years], 0.5 * (years - 2000) + np.sin(np.arange(len(years)))
    fit = maximum_likelihood(linear, gaussian(), np.zeros(2, "f"), (np.float32(x * unit), np.float32(y)))
    want = sm.OLS(y, x).fit()
    assert_allclose(np.float64([fit.params, fit.standard_errors]) * unit, [want.params, want.bse], 1e-3)


def test_under_jit_working_memory_does_not_grow_with_the_rows():
    def working_bytes(size):
        batch = jax.ShapeDtypeStruct((size, 50), "f"), jax.ShapeDtypeStruct((size,), "f")
        run = jax.jit(lambda batch: maximum_likelihood(linear, poisson(), jnp.zeros(50), batch))
        return run.lower(batch).compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(30_000_000) < 2 * 30_000_000  # The data take 200 bytes a row.

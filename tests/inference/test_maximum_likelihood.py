import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxconcepts.inference import maximum_likelihood
from jaxconcepts.likelihoods import (
    bernoulli,
    categorical,
    gaussian,
    heteroscedastic_gaussian,
    poisson,
    student_t,
)

YEARS = np.arange(1990, 2020.0)
TREND = np.c_[np.ones(30), YEARS], 0.5 * (YEARS - 2000) + np.sin(YEARS)


def linear(w, x):
    return x @ w


def regress(likelihood, x, *rest, **options):
    return maximum_likelihood(linear, likelihood, np.zeros(x.shape[1]), (x, *rest), **options)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1, 1e-25), (1, 1e25), (1e-25, 1), (1e25, 1)])
def test_float32_holds_a_column_of_years_in_any_units(x_unit, y_unit):
    want = sm.OLS(TREND[1], TREND[0]).fit()
    fit = regress(gaussian(), np.float32(TREND[0] * x_unit), np.float32(TREND[1] * y_unit))
    assert_allclose(fit.params, want.params * y_unit / x_unit, rtol=1e-4)
    assert_allclose(fit.standard_errors, want.bse * y_unit / x_unit, rtol=1e-3)


def test_perfect_fit_converges_and_missing_target_does_not():
    for slope in (0, 2):
        fit = regress(gaussian(), TREND[0], slope * YEARS)
        assert fit.converged and abs(fit.params[1] - slope) < 1e-4 and fit.standard_errors[1] < 1e-4
    fit = regress(gaussian(), TREND[0], np.where(YEARS == 2000, np.nan, YEARS))
    assert not fit.converged and np.isnan(fit.standard_errors).all()


@pytest.mark.parametrize("std", [None, [0.5, 3.0]])
def test_every_output_counts_towards_the_variance(x64, std):
    y = np.random.default_rng(0).normal(size=(12, 2))
    fit = maximum_likelihood(
        lambda mean, x: x * mean[None], gaussian(std), np.zeros(2), (np.ones((12, 2)), y)
    )
    squares = np.sum((y - y.mean(0)) ** 2)
    assert_allclose(fit.standard_errors, np.divide(std or np.sqrt(squares / 22), np.sqrt(12)))
    assert_allclose(fit.log_likelihood, stats.norm.logpdf(y, y.mean(0), std or np.sqrt(squares / 24)).sum())


@pytest.mark.parametrize(("double", "size"), [(True, 40), (True, 100_000), (False, 100_000)])
def test_collinear_columns_alone_get_infinite_errors(double, size):
    rng = np.random.default_rng(0)
    group, free = np.arange(size) % 3 == 0, rng.normal(5, 1, size)
    x, y = np.c_[np.ones(size), group, ~group, np.zeros(size), free], free + rng.normal(size=size)
    fit = regress(gaussian(), *(part.astype("d" if double else "f") for part in (x, y)))
    want = sm.OLS(y, x[:, [0, 1, 4]]).fit()
    assert fit.converged and fit.rank == 3
    assert_allclose(fit.standard_errors, [np.inf] * 4 + [want.bse[2]], rtol=1e-4)
    assert_allclose(fit.params[4], want.params[2], rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_separable_data_does_not_converge_but_nearly_separable_data_does(dtype):
    def logit(column, y, start=0.0):
        batch = dtype(np.c_[np.ones(20), column]), dtype(y)
        return maximum_likelihood(linear, bernoulli(), np.full(2, start, dtype), batch)

    t = np.linspace(-3, 3, 20)
    mixed, step, rare = np.arange(20) % 2, np.float64(t > 0), np.arange(20) % 6 == 1
    for column, y in [(t, step), (t + 2000, step), (rare, mixed), (~rare, mixed), (t, np.ones(20))]:
        fit = logit(column, y)
        assert not fit.converged and np.isnan(fit.standard_errors).all() and fit.steps < 500
    assert "separable" in logit(t, step).reason
    step[[9, 10]] = 1, 0
    want = sm.Logit(step, sm.add_constant(t)).fit(disp=False).bse
    for start in (0.0, 50.0, -1000.0):  # Far out, the curvature underflows.
        assert_allclose(logit(t, step, start).standard_errors, want, 1e-4)


def test_group_without_counts_does_not_converge():
    x = np.c_[np.ones(6), [0, 0, 0, 0, 1, 1]]
    assert not regress(poisson(), x, np.array([1, 2, 3, 4, 0, 0])).converged
    assert_allclose(
        regress(poisson(), x, np.array([1, 2, 3, 4, 10**6, 10**6])).params, np.log([2.5, 4e5]), 1e-5
    )


def test_float32_softmax_regression_finds_its_rank_and_likelihood():
    data = sm.datasets.anes96.load()
    x, y = sm.add_constant(np.float64(data.exog)), np.int32(data.endog)
    fit = maximum_likelihood(linear, categorical(), np.zeros((6, 7), "f"), (np.float32(x), y))
    assert fit.converged and fit.rank == 36
    assert_allclose(fit.log_likelihood, sm.MNLogit(y, x).fit(disp=False).llf, rtol=1e-6)


def test_mean_and_spread_of_a_sample_have_their_textbook_errors(x64):
    def model(params, x):
        return x * jnp.stack([params["mean"], params["log_std"]])[None]

    y = np.random.default_rng(0).normal(300, 0.1, (50, 1))
    fit = maximum_likelihood(
        model, heteroscedastic_gaussian(), {"mean": 0, "log_std": 0}, (np.ones((50, 2)), y)
    )
    assert_allclose(jax.tree.leaves(fit.params), [np.log(y.std()), y.mean()])
    assert_allclose(jax.tree.leaves(fit.standard_errors), [0.1, y.std() / 50**0.5])


class Cauchy:
    def nll(self, outputs, targets):
        return jnp.log(np.pi * (1 + (targets - outputs) ** 2))

    def fisher_sqrt_matvec(self, outputs, vector):
        return vector / 2**0.5


def test_user_s_likelihood_need_not_be_canonical(x64):
    y = 5 + np.random.default_rng(0).standard_cauchy(50)
    fit = regress(Cauchy(), np.ones((50, 1)), y)
    assert_allclose(fit.params, optimize.brentq(lambda m: np.sum((y - m) / (1 + (y - m) ** 2)), 4, 6), 1e-8)
    assert_allclose(fit.standard_errors, 0.2)


@pytest.mark.parametrize("center", [1e3, 1e9])
def test_a_heavy_tailed_loss_is_followed_from_far_away(center):
    y = center + np.random.default_rng(0).standard_t(4, 50)
    fit = regress(student_t(4, 1.0), np.ones((50, 1)), y)
    want = optimize.brentq(lambda m: np.sum((y - center - m) / (4 + (y - center - m) ** 2)), -1, 1)
    assert fit.converged and fit.steps < 200
    assert_allclose([fit.params[0] - center, fit.standard_errors[0]], [want, (7 / 5 / 50) ** 0.5], 1e-4)


def test_timestamps_are_fitted_in_64_bits_and_the_results_keep_them():
    seconds, y = 1_700_000_000 + np.arange(200), np.arange(200) / 2 + np.sin(np.arange(200))
    want = stats.linregress(seconds, y)
    for x in (seconds, seconds.tolist(), np.float64(seconds)):
        fit = maximum_likelihood(jnp.polyval, gaussian(), jnp.zeros(2), (x, np.float32(y)))
        assert_allclose([fit.params[0], fit.standard_errors[0]], [want.slope, want.stderr], 1e-6)
    middle = fit.derived(lambda p: p[0] * seconds.mean() + p[1])
    assert_allclose(middle, [y.mean(), want.stderr * seconds.std()], 1e-6)
    assert not jax.enable_x64.value and fit.intervals()[0].dtype == np.float64


def test_a_model_that_cannot_take_64_bits_keeps_its_own():
    def with_a_float32_carry(w, x):
        return jax.lax.scan(lambda h, xw: (h + xw[0] * xw[1], None), jnp.zeros(len(x), "f"), (x.T, w))[0]

    def with_random_features(w, x):
        return x @ (w + jax.random.normal(jax.random.key(0), (2,)))

    x, y = TREND[0] - [0, 2000], TREND[1]
    for model in (with_a_float32_carry, with_random_features):
        fit = maximum_likelihood(model, gaussian(), np.zeros(2), (x, y))
        assert fit.params.dtype == np.float32
        assert_allclose(model(fit.params, np.float32(x)), sm.OLS(y, x).fit().fittedvalues, atol=1e-4)


def test_a_call_sees_what_its_model_now_closes_over():
    def model(w, x):
        return factor * (x @ w)

    want = sm.OLS(TREND[1], TREND[0]).fit().params
    for factor in (1.0, 2.0, np.full(30, 4.0), np.full(30, 8.0)):
        fit = maximum_likelihood(model, gaussian(), np.zeros(2), TREND)
        assert_allclose(fit.params * np.mean(factor), want)


def test_the_reason_names_the_first_bad_row_or_the_parameter():
    counts = np.where(YEARS >= 2007, -1, 3)
    assert "row 17;" in regress(poisson(), TREND[0], counts).reason
    assert "row 19;" in regress(poisson(), TREND[0], counts, np.abs(YEARS - 2007.5) > 1).reason
    assert "row 2;" in regress(poisson(), TREND[0], abs(counts), np.where(YEARS == 1992, -1, 1)).reason

    def model(p, x):
        return p["a"] * x[:, 1] + jnp.sqrt(p["b"] ** 2) + p["c"]

    fit = maximum_likelihood(model, gaussian(), {"a": 1, "b": 0, "c": 1}, TREND)
    assert not fit.converged and "derivative in b is" in fit.reason and fit.reason in str(fit)


def test_fits_can_be_mapped_and_sharded():
    rng = np.random.default_rng(0)
    x, y = np.float32(TREND[0]), np.float32(TREND[1] * rng.normal(size=(40, 1)) + rng.normal(size=(40, 30)))
    y[7, 3] = np.nan
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    sharded = jax.device_put(y, NamedSharding(mesh, PartitionSpec(None, "data")))
    fits = jax.vmap(lambda y: regress(gaussian(), x, y))(sharded)
    want = [sm.OLS(np.float64(row), TREND[0]).fit() for row in y]
    assert_allclose(fits.standard_errors, [own.bse for own in want], rtol=1e-3)
    assert_allclose(fits.intervals()[0], [own.conf_int()[:, 0] for own in want], rtol=0.01, atol=1e-4)
    assert "row 3;" in jax.tree.map(lambda leaf: np.asarray(leaf)[7], fits).reason
    assert repr(fits).startswith("Estimate(params=")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: regress(gaussian(), TREND[0], TREND[1][:, None]), r"targets.*\(30, 1\)"),
        (lambda: regress(gaussian(), TREND[0], None), "targets"),
        (lambda: regress(gaussian(), *TREND, tolerance=-1), "tolerance"),
        (lambda: regress(gaussian(), *TREND, max_steps=0), "max_steps"),
        (lambda: regress(gaussian(), *TREND, bounds=(1, 0)), "lower ≤ upper"),
        (lambda: regress(gaussian(), *TREND, bounds=([0, 0, 0], None)), r"shape \(2,\), got \(3,\)"),
        (lambda: regress(gaussian(), *TREND, clusters=[1, 2]), "each of the 30 examples"),
        (lambda: regress(gaussian(), *TREND, clusters=[None] + 29 * ["a"]), "none missing"),
        (lambda: regress(gaussian(), *TREND, robust=True, profile=0.9), "profile must be None"),
        (lambda: regress(gaussian(), np.ones((1, 5000)), np.ones(1)), "at most 4,096 params"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

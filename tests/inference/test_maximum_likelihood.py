import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from jaxconcepts.inference import Estimate, maximum_likelihood
from jaxconcepts.likelihoods import bernoulli, categorical, gaussian, heteroscedastic_gaussian, poisson

YEARS = np.arange(1990, 2020.0)
TREND = np.c_[np.ones(30), YEARS], 0.5 * (YEARS - 2000) + np.sin(YEARS)


def linear(w, x):
    return x @ w


def regress(likelihood, x, *rest, **options):
    return maximum_likelihood(linear, likelihood, np.zeros(x.shape[1]), (x, *rest), **options)


def load(name):
    data = getattr(sm.datasets, name).load()
    return sm.add_constant(np.float64(data.exog)), np.float64(data.endog)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(
    ("name", "likelihood", "peer"),
    [("longley", gaussian(), sm.OLS), ("spector", bernoulli(), sm.Logit), ("cpunish", poisson(), sm.Poisson)],
)
def test_matches_statsmodels_and_weights_are_frequencies(x64, name, likelihood, peer, robust):
    x, y = load(name)
    for counts in (np.ones(len(y), int), (np.arange(len(y)) + 1) % 4):
        scale = np.abs(x).max(0)  # Only the peer is spared the raw columns.
        model = peer(np.repeat(y, counts), np.repeat(x / scale, counts, 0))
        options = {} if peer is sm.OLS else {"disp": False, "tol": 1e-12, "maxiter": 200}
        want = model.fit(cov_type="HC0" if robust else "nonrobust", **options)
        padded = np.where(counts[:, None] > 0, x, np.nan), np.where(counts > 0, y, np.nan)
        fit = regress(likelihood, *padded, counts, robust=robust)
        assert fit.converged
        assert_allclose(fit.params, want.params / scale, rtol=1e-7)
        assert_allclose(fit.standard_errors, want.bse / scale, rtol=1e-6)
        assert_allclose(fit.covariance, want.cov_params() / np.outer(scale, scale), rtol=1e-5)
        assert_allclose(fit.log_likelihood, want.llf, rtol=1e-9)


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


@pytest.mark.parametrize(("double", "size"), [(True, 40), (False, 100_000)])
def test_collinear_columns_alone_get_infinite_errors(double, size):
    rng = np.random.default_rng(0)
    group, free = np.arange(size) % 3 == 0, rng.normal(5, 1, size)
    x, y = np.c_[np.ones(size), group, ~group, np.zeros(size), free], free + rng.normal(size=size)
    with jax.enable_x64(double):
        fit = jax.device_get(regress(gaussian(), x, y))
    want = sm.OLS(y, x[:, [0, 1, 4]]).fit()
    assert fit.converged and fit.rank == 3
    assert_allclose(fit.standard_errors, [np.inf] * 4 + [want.bse[2]], rtol=1e-4)
    assert_allclose(fit.params[4], want.params[2], rtol=1e-4)


@pytest.mark.parametrize("double", [False, True])
def test_separable_data_does_not_converge_but_nearly_separable_data_does(double):
    t = np.linspace(-3, 3, 20)
    mixed, step, rare = np.arange(20) % 2, np.float64(t > 0), np.arange(20) % 6 == 1
    with jax.enable_x64(double):
        for column, y in [(t, step), (t + 2000, step), (rare, mixed), (~rare, mixed), (t, np.ones(20))]:
            fit = regress(bernoulli(), np.c_[np.ones(20), column], np.float64(y))
            assert not fit.converged and np.isnan(fit.standard_errors).all() and fit.steps < 500
        step[[9, 10]] = 1, 0
        for start in (0.0, 50.0, -1000.0):  # Far out, the curvature underflows.
            fit = maximum_likelihood(linear, bernoulli(), np.full(2, start), (np.c_[np.ones(20), t], step))
            assert_allclose(fit.standard_errors, sm.Logit(step, sm.add_constant(t)).fit(disp=False).bse, 1e-4)


def test_group_without_counts_does_not_converge():
    x = np.c_[np.ones(6), [0, 0, 0, 0, 1, 1]]
    assert not regress(poisson(), x, np.array([1, 2, 3, 4, 0, 0])).converged
    assert_allclose(
        regress(poisson(), x, np.array([1, 2, 3, 4, 10**6, 10**6])).params, np.log([2.5, 4e5]), 1e-5
    )


def test_multinomial_regression_matches_statsmodels_given_a_reference_class(x64):
    x, y = load("anes96")
    batch, want = (x, y.astype(int)), sm.MNLogit(y, x).fit(disp=False)
    fit = maximum_likelihood(
        lambda w, x: jnp.pad(x @ w, ((0, 0), (1, 0))), categorical(), np.zeros((6, 6)), batch
    )
    assert_allclose([fit.params, fit.standard_errors], [want.params, want.bse], rtol=1e-6)
    fit = maximum_likelihood(linear, categorical(), np.zeros((6, 7)), batch)
    assert fit.converged and fit.rank == 36 and np.isinf(fit.standard_errors).all()
    assert_allclose(fit.log_likelihood, want.llf)


def test_float32_softmax_regression_finds_its_rank_and_likelihood():
    x, y = load("anes96")
    fit = maximum_likelihood(linear, categorical(), np.zeros((6, 7)), (x, y.astype(int)))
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


def test_fits_can_be_mapped_and_sharded():
    x, y = np.float32(TREND[0]), np.float32([TREND[1], -2 * TREND[1]])
    sharding = NamedSharding(
        jax.make_mesh((2,), ("data",), (AxisType.Explicit,)), PartitionSpec(None, "data")
    )
    fits = jax.vmap(lambda y: regress(gaussian(), x, y))(jax.device_put(y, sharding))
    assert_allclose(fits.standard_errors, np.outer([1, 2], sm.OLS(TREND[1], TREND[0]).fit().bse), rtol=1e-3)


def test_summary_names_its_rows_and_holds_wald_s_tests():
    params, errors = (
        {"b": jnp.array(2.0), "w": jnp.array([[-30.0, 1]])},
        {"b": 1.0, "w": jnp.array([[3, np.inf]])},
    )
    fit = Estimate(params, errors, None, -1.5, True, 4, 2)
    assert_allclose(fit.p_values()["w"][0], [2 * stats.norm.sf(10), 1], rtol=1e-4)
    assert_allclose([end["b"] for end in fit.intervals(0.9)], stats.norm(2).interval(0.9), rtol=1e-5)
    lines = fit.summary().splitlines()
    assert lines[1].split() == ["b", "2", "1", "2", "0.0455", "0.04004", "3.96"]
    assert_array_equal([line.split()[0] for line in lines[2:4]], ["w[0,0]", "w[0,1]"])
    assert fit.summary(["a", "year", "c"]).splitlines()[2].startswith("year")
    assert "did not converge" in fit._replace(converged=False).summary()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: regress(gaussian(), TREND[0], TREND[1][:, None]), r"targets.*\(30, 1\)"),
        (lambda: regress(gaussian(), TREND[0], None), "targets"),
        (lambda: regress(gaussian(), *TREND, tolerance=-1), "tolerance"),
        (lambda: regress(gaussian(), *TREND, max_steps=0), "max_steps"),
        (lambda: regress(gaussian(), np.ones((1, 5000)), np.ones(1)), "at most 4,096 params"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

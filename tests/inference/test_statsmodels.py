"""Each family against statsmodels, on the data that it ships, from zeros and with JAX's default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from jaxconcepts import likelihoods
from jaxconcepts.inference import maximum_likelihood

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")


def linear(w, x):
    return x @ w


def load(name, rows=None):
    data = getattr(sm.datasets, name).load()
    return sm.add_constant(np.float64(data.exog))[:rows], np.float64(data.endog)[:rows]


def glm(family, **options):
    return lambda y, x, **errors: sm.GLM(y, x, family).fit(
        tol=1e-14, tol_criterion="params", **options, **errors
    )


def discrete(model):
    def fit(y, x, **errors):
        start = model(y, x).fit(disp=False, maxiter=1000).params
        return model(y, x).fit(start, method="newton", tol=1e-13, disp=False, **errors)

    return fit


FAMILIES = {
    "gaussian": (
        ("longley",),
        lambda y: likelihoods.gaussian(),
        lambda y, x, **o: sm.OLS(y, x).fit(use_t=True, **o),
    ),
    "bernoulli": (("spector",), lambda y: likelihoods.bernoulli(), discrete(sm.Logit)),
    "poisson": (("cpunish",), lambda y: likelihoods.poisson(), discrete(sm.Poisson)),
    "binomial": (("star98",), lambda y: likelihoods.binomial(y.sum(1)), glm(sm.families.Binomial())),
    "gamma": (
        ("scotland",),
        lambda y: likelihoods.gamma(),
        glm(sm.families.Gamma(sm.families.links.Log()), use_t=True),
    ),
    "negative binomial": (
        ("randhie", 3000),
        lambda y: likelihoods.negative_binomial(),
        discrete(sm.NegativeBinomial),
    ),
    "known dispersion": (
        ("cpunish",),
        lambda y: likelihoods.negative_binomial(0.5),
        glm(sm.families.NegativeBinomial(alpha=0.5)),
    ),
}


@pytest.mark.parametrize("errors", ["nonrobust", "HC0", "cluster"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_and_weights_are_frequencies(family, errors):
    data, make, peer = FAMILIES[family]
    x, y = load(*data)
    scale, size, labels = (
        np.abs(x).max(0),
        x.shape[1],
        np.arange(len(y)) % 11,
    )  # Only the peer is spared raw columns.
    counts = (np.arange(len(y)) + 1) % 4
    groups = {"cov_kwds": {"groups": np.repeat(labels, counts)}} if errors == "cluster" else {}
    want = peer(np.repeat(y, counts, 0), np.repeat(x / scale, counts, 0), cov_type=errors, **groups)

    targets = np.where(counts > 0, y[:, 0] if y.ndim == 2 else y, np.nan)
    batch = np.where(counts[:, None] > 0, x, np.nan), targets, counts
    options = {"clusters": [f"school {label}" for label in labels]} if groups else {"robust": errors == "HC0"}
    fit = maximum_likelihood(linear, make(y), np.zeros(size), batch, **options)
    assert fit.reason == "converged"
    assert_allclose(fit.params, want.params[:size] / scale, rtol=1e-6)
    assert_allclose(fit.standard_errors, want.bse[:size] / scale, rtol=1e-6)
    units = np.outer(want.bse, want.bse)[:size, :size]
    assert_allclose(
        fit.covariance * np.outer(scale, scale) / units, want.cov_params()[:size, :size] / units, atol=1e-6
    )
    assert_allclose(fit.p_values(), want.pvalues[:size], rtol=1e-5)
    assert_allclose(fit.intervals(0.9), want.conf_int(0.1)[:size].T / scale, rtol=1e-5)
    bic = want.bic_llf if hasattr(want, "bic_llf") else want.bic
    assert_allclose([fit.log_likelihood, fit.aic, fit.bic], [want.llf, want.aic, bic], rtol=1e-9)
    if family == "negative binomial":
        assert_allclose([fit.dispersion, fit.dispersion_error], [want.params[-1], want.bse[-1]], rtol=1e-6)
    else:
        assert_allclose(fit.dispersion, 0.5 if family == "known dispersion" else want.scale, rtol=1e-6)


def test_multinomial_regression_agrees_given_a_reference_class():
    x, y = load("anes96")
    batch, want = (x, y.astype(int)), sm.MNLogit(y, x).fit(disp=False, cov_type="HC0")
    fit = maximum_likelihood(
        lambda w, x: jnp.pad(x @ w, ((0, 0), (1, 0))),
        likelihoods.categorical(),
        np.zeros((6, 6)),
        batch,
        robust=True,
    )
    assert_allclose([fit.params, fit.standard_errors], [want.params, want.bse], rtol=1e-6)
    fit = maximum_likelihood(linear, likelihoods.categorical(), np.zeros((6, 7)), batch)
    assert fit.converged and fit.rank == 36 and np.isinf(fit.standard_errors).all()
    assert_allclose(fit.log_likelihood, want.llf)
    odds = fit.derived(lambda w: w[:, 1:] - w[:, :1])
    assert_allclose(odds, [want.params, sm.MNLogit(y, x).fit(disp=False).bse], rtol=1e-6)
    assert fit.derived(lambda w: w[0, 1]).standard_error == np.inf


def test_counts_that_vary_less_than_poisson_s_have_a_dispersion_of_0():
    x, y = load("cpunish")
    y = np.round(np.exp(1 + x[:, 2] / 10))
    fit = maximum_likelihood(linear, likelihoods.negative_binomial(), np.zeros(7), (x, y))
    want = glm(sm.families.Poisson())(y, x)
    assert fit.converged and fit.dispersion == 0 and np.isnan(fit.dispersion_error) and fit.rank == 7
    assert_allclose([fit.params, fit.standard_errors], [want.params, want.bse], rtol=1e-6)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_log_link_finds_targets_of_any_size(size):
    x, y = load("scotland")
    fit = maximum_likelihood(linear, likelihoods.gamma(), np.zeros(8), (x, size * y))
    assert fit.steps < 100
    assert_allclose(fit.standard_errors, FAMILIES["gamma"][2](y, x).bse, rtol=1e-6)


def test_a_std_for_each_point_is_weighted_least_squares_with_a_known_scale():
    x, y = load("stackloss")
    std = 1 + np.arange(21) / 5
    fit = maximum_likelihood(linear, likelihoods.gaussian(std), np.zeros(4), (x, y))
    want = sm.WLS(y, x, std**-2).fit(cov_type="fixed scale")
    assert_allclose(
        [fit.params, fit.standard_errors, fit.p_values()], [want.params, want.bse, want.pvalues], 1e-6
    )
    assert_allclose(fit.log_likelihood, stats.norm.logpdf(y, want.fittedvalues, std).sum())


@pytest.mark.parametrize(("dtype", "unit", "rtol"), [(np.float64, 1, 1e-6), (np.float32, 1e-22, 1e-3)])
def test_a_relative_std_is_weighted_least_squares(dtype, unit, rtol):
    x, y = load("stackloss")
    std, kept = unit * (1 + np.arange(21) / 5), np.arange(21) != 3
    likelihood = likelihoods.gaussian(dtype(np.where(kept, std, 1e3 * unit)), relative=True)
    fit = maximum_likelihood(linear, likelihood, np.zeros(4, dtype), (dtype(x), dtype(unit * y), kept))
    want = sm.WLS(unit * y[kept], x[kept], std[kept] ** -2).fit()
    assert_allclose([fit.params, fit.standard_errors], [want.params, want.bse], rtol)
    assert_allclose(fit.p_values(), want.pvalues, 10 * rtol)
    assert_allclose([fit.dispersion, fit.log_likelihood, fit.aic], [want.scale, want.llf, want.aic], rtol)
    assert_allclose(likelihood.with_dispersion(fit.dispersion).std[kept], std[kept] * want.scale**0.5, rtol)


def test_a_traced_fit_agrees_too(x64):
    x, y = load("randhie", 3000)
    labels = 7 * (np.arange(3000) % 50)

    @jax.jit
    def run(batch, labels):
        fit = maximum_likelihood(
            linear, likelihoods.negative_binomial(), np.zeros(10), batch, clusters=labels
        )
        return fit.params, fit.standard_errors, fit.p_values()

    want = discrete(sm.NegativeBinomial)(y, x, cov_type="cluster", cov_kwds={"groups": labels})
    assert_allclose(run((x, y), labels), [want.params[:-1], want.bse[:-1], want.pvalues[:-1]], rtol=1e-5)

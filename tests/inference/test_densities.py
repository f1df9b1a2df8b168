"""Plain densities, and likelihoods with only a loss, against iminuit and closed forms."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import statsmodels.api as sm
from iminuit import Minuit
from numpy.testing import assert_allclose

from jaxconcepts.inference import fit_density, maximum_likelihood
from jaxconcepts.likelihoods import from_distribution

RNG = np.random.default_rng(0)
LIVES = 2 * RNG.weibull(1.5, 80)
PEAKS = np.r_[RNG.normal(-1, 0.5, 60), RNG.normal(2, 0.5, 140)]


def gamma(p, x, library=jax.scipy):
    return library.stats.gamma.logpdf(x, p[0], scale=p[1])


def weibull(p, sample, library=jax.scipy):
    (time, failed), xp = sample, jnp if library is jax.scipy else np
    hazard = (time / p[1]) ** p[0]
    return xp.where(failed, xp.log(p[0] * hazard / time), 0) - hazard


def censored_gamma(p, sample, library=jax.scipy):
    (time, failed), xp = sample, jnp if library is jax.scipy else np
    return xp.where(failed, gamma(p, time, library), xp.log(library.special.gammaincc(p[0], time / p[1])))


def mixture(p, x, library=jax.scipy):
    pdf, xp = library.stats.norm.pdf, jnp if library is jax.scipy else np
    return xp.log(p[0] * pdf(x, p[1], p[3]) + (1 - p[0]) * pdf(x, p[2], p[3]))


CASES = {
    "gamma": (gamma, [1, 1], RNG.gamma(3, 20, 40), None),
    "weibull": (weibull, [1, 1], (np.minimum(LIVES, 2.5), LIVES < 2.5), (0, None)),
    "censored gamma": (censored_gamma, [1, 1], (np.minimum(LIVES, 2.5), LIVES < 2.5), None),
    "mixture": (mixture, [0.5, 0, 1, 1], PEAKS, ([0, None, None, 0], [1, None, None, None])),
}


@pytest.mark.parametrize("name", CASES)
def test_estimates_errors_and_profile_intervals_agree_with_iminuit(name):
    log_prob, start, samples, bounds = CASES[name]
    fit = fit_density(log_prob, start, samples, bounds=bounds, profile=0.95)
    peer = Minuit(lambda p: -log_prob(p, samples, scipy).sum(), 1.02 * fit.params)
    peer.errordef, peer.strategy, peer.tol = Minuit.LIKELIHOOD, 2, 1e-8
    peer.migrad().hesse()
    assert_allclose([*fit.params, fit.log_likelihood], [*peer.values, -peer.fval], 1e-5)
    assert_allclose(fit.standard_errors, peer.errors, 2e-3)
    ends = [[error.lower, error.upper] for error in peer.minos(cl=0.95).merrors.values()]
    assert_allclose(np.transpose(fit.profile_intervals - fit.params), ends, 3e-3)
    assert_allclose(fit.aic, 2 * len(start) + 2 * peer.fval)


def test_a_mixture_leaves_the_saddle_of_equal_components():
    def halves(p, x):
        return mixture([0.5, *p, 0.5], x)

    fit, want = fit_density(halves, [0.0, 0.0], PEAKS), fit_density(halves, [-1.0, 2.0], PEAKS)
    assert fit.converged
    assert_allclose(np.sort(fit.params), want.params)


def test_weights_padding_and_the_sandwich_have_their_closed_forms():
    def exponential(rate, t):
        return jnp.log(rate) - rate * jnp.sqrt(t) ** 2

    counts = np.arange(80) % 3
    lives, padded = np.repeat(LIVES, counts), np.where(counts > 0, LIVES, np.nan)
    rate, root = 1 / lives.mean(), len(lives) ** 0.5
    assert_allclose(fit_density(exponential, 30.0, padded, weights=counts)[:2], [rate, rate / root])
    robust = jax.jit(lambda t: fit_density(exponential, 30.0, t, weights=counts, robust=True)[:2])(padded)
    assert_allclose(robust, [rate, rate**2 * lives.std() / root], 1e-4)


def test_a_density_says_what_the_data_do_not_settle():
    def product(p, x):
        return jax.scipy.stats.norm.logpdf(x, p[0] * p[1], p[2])

    for start in ([1, 1, 1], [3, -0.2, 5], [0.1, 9, 0.3]):
        fit = fit_density(product, start, PEAKS)
        assert fit.rank == 2
        assert_allclose(fit.standard_errors, [np.inf, np.inf, PEAKS.std() / 20], 1e-6)
    assert "row 0;" in fit_density(product, [1, 1, 0], PEAKS).reason
    assert not fit_density(product, [1, 1, 1], np.ones(200)).converged
    assert not fit_density(lambda z, x: -jnp.logaddexp(0, -z * x), 0.0, LIVES).converged


class Probit:
    def nll(self, outputs, targets):
        return -jax.scipy.stats.norm.logcdf((2 * targets - 1) * outputs)


def test_a_likelihood_with_only_a_loss_gets_the_observed_information():
    data = sm.datasets.spector.load()
    x, y = sm.add_constant(np.float64(data.exog)), np.float64(data.endog)
    logistic = from_distribution(lambda logits: distrax.Bernoulli(logits))
    for likelihood, peer in [(Probit(), sm.Probit), (logistic, sm.Logit)]:
        fit = maximum_likelihood(lambda w, x: x @ w, likelihood, np.zeros(4), (x, y))
        want = peer(y, x).fit(disp=False)
        assert_allclose([fit.params, fit.standard_errors], [want.params, want.bse], 1e-6)
    assert not maximum_likelihood(lambda w, x: x @ w, Probit(), np.zeros(4), (x, x[:, 1] > 3)).converged

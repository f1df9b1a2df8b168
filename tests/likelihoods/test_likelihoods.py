import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxconcepts import likelihoods
from tests import exact
from tests.exact import assert_close, assert_exact, assert_spoils_its_row_alone

INF, NAN, UNDERFLOW = np.inf, np.nan, np.finfo(np.float32).tiny
STD = np.array([0.5, 1, 2, 3])
# Each likelihood with SciPy's log density of one observation.
GIVEN = {
    "categorical": (likelihoods.categorical(), lambda z, y: scipy.special.log_softmax(z)[y]),
    "bernoulli": (
        likelihoods.bernoulli(),
        lambda z, y: stats.bernoulli.logpmf(y, scipy.special.expit(z)).sum(),
    ),
    "poisson": (likelihoods.poisson(), lambda z, y: stats.poisson.logpmf(y, np.exp(z)).sum()),
    "gaussian": (likelihoods.gaussian(), lambda z, y: stats.norm.logpdf(y, z).sum()),
    "scaled": (likelihoods.gaussian(STD), lambda z, y: stats.norm.logpdf(y, z, STD).sum()),
    "binomial": (
        likelihoods.binomial([1, 5, 40, 300]),
        lambda z, y: stats.binom.logpmf(y, [1, 5, 40, 300], scipy.special.expit(z)).sum(),
    ),
    "gamma": (likelihoods.gamma(0.4), lambda z, y: stats.gamma.logpdf(y, 2.5, scale=0.4 * np.exp(z)).sum()),
    "negative binomial": (
        likelihoods.negative_binomial(0.4),
        lambda z, y: stats.nbinom.logpmf(y, 2.5, 1 / (1 + 0.4 * np.exp(z))).sum(),
    ),
    "student": (likelihoods.student_t(3, STD), lambda z, y: stats.t.logpdf(y, 3, z, STD).sum()),
    "heteroscedastic": (
        likelihoods.heteroscedastic_gaussian(),
        lambda z, y: stats.norm.logpdf(y, z[:2], np.exp(z[2:])).sum(),
    ),
}
OUTPUTS, OTHERS = np.float32([[[0.3, -1.2, 1.5, 0.1]], [[0.8, -0.5, 0.9, 0.4]]])


@pytest.fixture(params=GIVEN)
def name(request):
    return request.param


def matrix(matvec, outputs):
    """The matrix of one observation, a column at a time."""
    size = outputs.shape[-1]
    return np.float64(matvec(np.broadcast_to(outputs, (size, size)), np.eye(size))).T


@functools.cache
def draws(name):
    """Targets for `OUTPUTS`, drawn once since samplers are slow to compile."""
    return np.asarray(GIVEN[name][0].sample(jax.random.key(1), np.repeat(OUTPUTS, 40_000, 0)))


def test_nll_is_minus_the_log_density_of_each_observation(name):
    likelihood, log_density = GIVEN[name]
    outputs = np.random.default_rng(0).normal(size=(2, 3, 4))
    targets = draws(name)[:6].reshape(2, 3, *draws(name).shape[1:])
    want = [[-log_density(outputs[b, t], targets[b, t]) for t in range(3)] for b in range(2)]
    assert isinstance(likelihood, likelihoods.Likelihood)
    assert_allclose(likelihood.nll(outputs, targets), want, rtol=1e-5)


def test_the_fisher_is_the_hessian_of_the_kl_its_root_s_square_and_the_covariance_of_the_scores(name):
    likelihood, targets = GIVEN[name][0], draws(name)

    @jax.jit
    def run(p, q, targets):
        rows, kl = jnp.repeat(p, 4, 0), lambda q: likelihood.kl(p, q[None])[0]
        products = likelihood.fisher_matvec(rows, np.eye(4)), likelihood.fisher_sqrt_matvec(rows, np.eye(4))
        many_p, many_q = jnp.repeat(p, len(targets), 0), jnp.repeat(q, len(targets), 0)
        losses, pull_back = jax.vjp(lambda z: likelihood.nll(z, targets), many_p)
        gains = likelihood.nll(many_q, targets) - losses
        return *products, jax.hessian(kl)(p[0]), kl(q[0]), *pull_back(jnp.ones_like(losses)), gains

    fisher, root, hessian, kl, scores, gains = map(np.float64, run(OUTPUTS, OTHERS, targets))
    assert_close(hessian, fisher, 1e-5)
    assert_close(hessian, root.T @ root, 1e-5)
    for values, want in [(scores, 0), (scores[:, :, None] * scores[:, None, :], fisher), (gains, kl)]:
        assert np.all(np.abs(values.mean(0) - want) < 4.5 * values.std(0) / len(targets) ** 0.5)


@pytest.mark.parametrize("gap", [0, 15, 30, 45])
def test_a_confident_classifier_keeps_every_entry_of_its_curvature(gap):
    logits = np.float32([0.5, gap, -1, -INF])
    with mp.workdps(60):
        p = exact.softmax([mp.mpf(float(z)) for z in logits])
        want = np.float64((mp.diag(p) - mp.matrix(p) * mp.matrix(p).T).tolist())
    root = matrix(likelihoods.categorical().fisher_sqrt_matvec, logits)
    assert_allclose(matrix(likelihoods.categorical().fisher_matvec, logits), want, rtol=1e-5, atol=UNDERFLOW)
    assert_allclose(root @ root.T, want, rtol=1e-5, atol=UNDERFLOW)


def test_a_saturated_sigmoid_keeps_its_curvature():
    logits = np.array([-INF, -45, -15, 0, 15, 45, INF])
    want = scipy.special.expit(logits) * scipy.special.expit(-logits)
    assert_allclose(likelihoods.bernoulli().fisher_matvec(logits, np.ones(7)), want, rtol=1e-5)
    assert_allclose(likelihoods.bernoulli().fisher_sqrt_matvec(logits, np.ones(7)) ** 2, want, rtol=1e-5)


def test_bernoulli_kl_is_exact():
    assert_exact(
        lambda x: likelihoods.bernoulli().kl(x[:1], x[1:])[0],
        lambda x: exact.kl(*(exact.softmax([mp.mpf(0), z]) for z in x)),
        {"ordinary": [0, 1], "close": [0.7, 0.7001], "saturated": [30, 30.01], "opposed": [-40, 40]},
    )


def test_poisson_kl_is_exact():
    assert_exact(
        lambda x: likelihoods.poisson().kl(x[:1], x[1:])[0],
        lambda x: mp.exp(x[1]) - mp.exp(x[0]) * (1 + x[1] - x[0]) if x[0] > -INF else mp.exp(x[1]),
        {"ordinary": [0, 1], "close": [9, 9.0001], "far": [-100, 1], "back": [1, -100], "zero": [-INF, 1]},
    )


def test_poisson_nll_is_exact_for_counts_of_any_size():
    counts = np.float32([0, 0, 0.5, 1, 2, 3, 7, 100, 1e4, 1e6, 1e6, 1e9])
    log_rates = np.float32(np.log(counts + 1e-9) + np.array([0, 21, 0, 0, 1, 0, -30, 0.1, 0.01, 0, 1e-3, 0]))
    with mp.workdps(40):
        pairs = zip(map(mp.mpf, log_rates.tolist()), counts.tolist(), strict=True)
        want = [float(mp.exp(z) - y * z + mp.loggamma(y + 1)) for z, y in pairs]
    assert_allclose(likelihoods.poisson().nll(log_rates, counts), want, rtol=2e-5)
    assert_array_equal(
        likelihoods.poisson().nll([-INF, -INF, -INF, INF, 100], [0, 1, 9, 1, 1]), [0] + 4 * [INF]
    )


@pytest.mark.parametrize("rate", [9e3, 2e4, 1e8, 1e11])
def test_poisson_samples_keep_their_mean_and_variance_at_any_rate(rate):
    log_rates = np.full(100_000, np.log(rate), np.float32)
    rate = np.exp(np.float64(log_rates[0]))
    z = (np.float64(likelihoods.poisson().sample(jax.random.key(2), log_rates)) - rate) / rate**0.5
    assert abs(z.mean()) < 0.05 and abs(z.var() - 1) < 0.02


@pytest.mark.parametrize(("trials", "chance"), [(5e4, 0.3), (1e7, 1e-6), (1e7, 1e-4), (1e7, 0.9)])
def test_binomial_samples_keep_their_mean_and_variance_for_any_number_of_trials(trials, chance):
    logits = np.full(40_000, scipy.special.logit(chance), np.float32)
    draws = np.float64(likelihoods.binomial(trials).sample(jax.random.key(2), logits))
    z = (draws - trials * chance) / (trials * chance * (1 - chance)) ** 0.5
    assert abs(z.mean()) < 0.03 and abs(z.var() - 1) < 0.03


def binomial_nll(z, y, n):
    return y * mp.log1p(mp.exp(-z)) + (n - y) * mp.log1p(mp.exp(z)) - mp.log(mp.binomial(n, y))


def gamma_nll(z, y, dispersion):
    k, ratio = 1 / dispersion, y / mp.exp(z)
    return k * ratio - k * mp.log(k * ratio) + mp.log(y) + mp.loggamma(k)


def negative_binomial_nll(z, y, dispersion):
    r, t = 1 / dispersion, dispersion * mp.exp(z)
    return (y + r) * mp.log1p(t) - y * mp.log(t) - mp.loggamma(y + r) + mp.loggamma(r) + mp.loggamma(y + 1)


def student_nll(z, y, df):
    return (df + 1) / 2 * mp.log1p((y - z) ** 2 / df) + mp.log(mp.sqrt(df) * mp.beta(0.5, df / 2))


# The output, the target and the likelihood's own number.
HARD = {
    "binomial": (
        likelihoods.binomial,
        binomial_nll,
        [(0, 3, 10), (30, 7, 7), (-40, 0, 9), (40, 2, 9), (0.01, 5e5, 1e6), (-14, 3, 1e7), (3, 1, 2)],
    ),
    "gamma": (likelihoods.gamma, gamma_nll, [(0, 1, 1), (0.01, 1, 1e-6), (30, 1e-9, 0.3), (-9, 5, 40)]),
    "negative binomial": (
        likelihoods.negative_binomial,
        negative_binomial_nll,
        [(0, 2, 1), (-40, 0, 2), (60, 0, 2), (1, 4, 1e-9), (14, 1e6, 0.5), (9.2, 1e4, 1e-6), (-9, 3, 30)],
    ),
    "student": (
        lambda df: likelihoods.student_t(df, 1.0),
        student_nll,
        [(0, 0, 4), (1, 3, 1), (1, 3, 1e7), (0, 1e9, 2), (0, 0.4, 0.2)],
    ),
}


@pytest.mark.parametrize("family", HARD)
def test_losses_are_exact_where_the_plain_formula_cancels(family):
    make, formula, cases = HARD[family]
    z, y, own = np.float32(cases).T

    def orders(z):
        def slopes(z):
            return jax.grad(lambda z: make(own).nll(z, y).sum())(z)

        return make(own).nll(z, y), *jax.jvp(slopes, (z,), (jnp.ones_like(z),))

    for case, *got in zip(np.float32(cases).tolist(), *exact.optimised(orders)(z), strict=True):
        want = exact.derivatives(lambda x, case=case: formula(x[0], *map(mp.mpf, case[1:])), case[:1])
        for order, tolerance in enumerate(exact.TOLERANCES.values()):
            assert_close(got[order], want[order], tolerance, f"order {order} at {case}")


def test_the_negative_binomial_is_smooth_in_its_dispersion_down_to_poisson():
    z, y = np.float32([0.5, 2, -1]), np.float32([0, 9, 2])
    total = jax.jit(jax.value_and_grad(lambda phi: likelihoods.negative_binomial(phi).nll(z, y).sum()))
    poisson = -stats.poisson.logpmf(y, np.exp(z)).sum(), -np.sum((y - np.exp(z)) ** 2 - y) / 2
    assert_allclose(total(0.0), poisson, rtol=1e-5)
    for phi in (1e-6, 0.01, 0.3, 20.0):
        pairs = list(zip(z.tolist(), y.tolist(), strict=True))
        want = exact.derivatives(lambda x, p=pairs: sum(negative_binomial_nll(*a, x[0]) for a in p), [phi])
        assert_allclose(total(phi), [want[0], want[1][0]], rtol=1e-4)


def test_negative_binomial_kl_is_exact():
    def formula(x):
        p, q = mp.exp(x[0]), mp.exp(x[1])
        return p * (x[0] - x[1]) - (p + 4) * mp.log((p + 4) / (q + 4))

    assert_exact(
        lambda x: likelihoods.negative_binomial(0.25).kl(x[:1], x[1:])[0],
        formula,
        {"ordinary": [0, 1.5], "close": [1, 1.0001], "large": [14, 17], "far": [-100, 1], "back": [3, -60]},
    )


@pytest.mark.parametrize(("double", "tolerance"), [(False, 2e-5), (True, 1e-11)])
def test_the_quadrature_of_student_s_kl_meets_cauchy_s_closed_form_and_adaptive_quadrature(double, tolerance):
    def integral(df, gap):
        def integrand(t):
            return mp.exp(-student_nll(0, t, df)) * (student_nll(gap, t, df) - student_nll(0, t, df))

        return float(mp.quad(integrand, sorted([-mp.inf, -9, 0, 3, gap, 2 * gap + 9, mp.inf])))

    gaps, others = np.array([1e-6, 0.5, -3, 40, 1e5]), [(4, 2), (2.5, 30), (1e4, 0.25), (30, 12)]
    with jax.enable_x64(double):
        df, gap = np.r_[np.c_[np.ones(5), gaps], others].T
        got = np.asarray(likelihoods.student_t(df, 1).kl(np.zeros(9), gap))
    with mp.workdps(20):
        want = [*np.log1p(gaps**2 / 4), *(integral(*map(mp.mpf, pair)) for pair in others)]
    assert_allclose(got, want, rtol=tolerance)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2), (2,)])
def test_a_std_may_belong_to_examples_columns_or_entries(shape):
    std, y = 1 + np.arange(np.prod(shape)).reshape(shape), np.arange(6.0).reshape(3, 2)
    likelihood = likelihoods.gaussian(std)
    want = -stats.norm.logpdf(y, 0, std[:, None] if shape == (3,) else std).sum(1)
    assert_allclose(likelihood.nll(0 * y, y), want, rtol=1e-6)
    sliced = {name: array[1:] for name, array in likelihood.per_example((3, 2)).items()}
    assert_allclose(dataclasses.replace(likelihood, **sliced).nll(0 * y[1:], y[1:]), want[1:], rtol=1e-6)


def test_a_column_of_stds_must_share_the_targets_index():
    std, y = pd.Series([1.0, 2, 4]), pd.Series([1.0, 2, 4])
    assert_allclose(jax.jit(lambda own: own.deviance(np.zeros(3), y))(likelihoods.gaussian(std)), 1)
    with pytest.raises(ValueError, match="one index"):
        likelihoods.gaussian(std[::-1]).nll(np.zeros(3), y)


def test_a_dispersion_can_be_filled_in():
    for make, fisher in [
        (likelihoods.gaussian, 1 / 4),
        (likelihoods.gamma, 1 / 4),
        (likelihoods.negative_binomial, 1 / 5),
    ]:
        known = make().with_dispersion(4.0)
        assert make().unknown_dispersion and not known.unknown_dispersion
        assert_allclose(known.fisher_matvec([0.0], [1.0]), fisher, rtol=1e-6)


def test_masked_and_certain_outcomes_are_sampled_as_such():
    key = jax.random.key(3)
    logits = [[-INF, 0, -INF], [0, 0, INF], [NAN, 0, 0], [-INF, -INF, -INF]]
    assert_array_equal(likelihoods.categorical().sample(key, logits), [1, 2, -1, -1])
    assert_array_equal(likelihoods.bernoulli().sample(key, [INF, -INF, NAN]), [1, 0, NAN])
    assert_array_equal(likelihoods.poisson().sample(key, [-INF, NAN]), [0, NAN])


def test_nan_outputs_spoil_their_observation_alone(name):
    likelihood, _ = GIVEN[name]
    targets = draws(name)[:2]
    bad = [0, NAN, 0, NAN]
    assert_spoils_its_row_alone(lambda z: likelihood.nll(z, targets), OUTPUTS, [bad])
    assert_spoils_its_row_alone(likelihood.kl, [OUTPUTS[0], OTHERS[0]], [OUTPUTS[0], bad])


def test_a_missing_target_leaves_the_slope_in_std_clean():
    slope = jax.grad(lambda std: likelihoods.gaussian(std).nll([0.0, 0.0], [4.0, NAN])[0])(2.0)
    assert_allclose(slope, 1 / 2 - 4**2 / 2**3, rtol=1e-6)


def test_equal_likelihoods_and_other_stds_do_not_retrace():
    @jax.jit
    @chex.assert_max_traces(2)
    def kl(likelihood):
        return likelihood.kl(OUTPUTS, OTHERS)

    assert kl(likelihoods.categorical()) == kl(likelihoods.categorical())
    assert_allclose(kl(likelihoods.gaussian(1.0)), 4 * kl(likelihoods.gaussian(2.0)), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: likelihoods.gaussian(0.0), "std must be positive and finite, got 0.0"),
        (
            lambda: likelihoods.gaussian([1, 2]).kl(OUTPUTS, OTHERS),
            r"std must have the outputs' shape \(1, 4\)",
        ),
        (lambda: likelihoods.binomial(-1), "trials must be finite and at least 0, got -1"),
        (lambda: likelihoods.student_t(4, None), "scale must be positive and finite, got None"),
        (lambda: likelihoods.gaussian().nll(np.ones((3, 1)), np.ones(3)), r"outputs, \(3, 1\), got \(3,\)"),
        (lambda: likelihoods.poisson().fisher_matvec(OUTPUTS, STD), "vector must have the shape of outputs"),
        (lambda: likelihoods.heteroscedastic_gaussian().nll(np.ones((2, 3)), STD), r"\(..., 2D\).*\(2, 3\)"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

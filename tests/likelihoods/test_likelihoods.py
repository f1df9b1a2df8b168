import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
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


def test_nll_is_minus_the_log_density_of_each_observation(name):
    likelihood, log_density = GIVEN[name]
    outputs = np.random.default_rng(0).normal(size=(2, 3, 4))
    targets = np.asarray(likelihood.sample(jax.random.key(0), outputs))
    want = [[-log_density(outputs[b, t], targets[b, t]) for t in range(3)] for b in range(2)]
    assert isinstance(likelihood, likelihoods.Likelihood)
    assert_allclose(likelihood.nll(outputs, targets), want, rtol=1e-5)


def test_the_fisher_is_the_hessian_of_the_kl_and_the_square_of_its_root(name):
    likelihood, _ = GIVEN[name]
    hessian = jax.jit(jax.hessian(lambda q: likelihood.kl(OUTPUTS, q[None])[0]))(OUTPUTS[0])
    root = matrix(likelihood.fisher_sqrt_matvec, OUTPUTS)
    assert_close(hessian, matrix(likelihood.fisher_matvec, OUTPUTS), 1e-5)
    assert_close(hessian, root @ root.T, 1e-5)


def test_samples_give_a_zero_mean_score_the_fisher_and_the_kl(name):
    likelihood, _ = GIVEN[name]
    count = 100_000
    p, q = np.repeat(OUTPUTS, count, 0), np.repeat(OTHERS, count, 0)
    targets = likelihood.sample(jax.random.key(1), p)
    losses, pull_back = jax.vjp(lambda z: likelihood.nll(z, targets), p)
    scores = np.float64(pull_back(jnp.ones(count))[0])
    for draws, want in [
        (scores, 0),
        (scores[:, :, None] * scores[:, None, :], matrix(likelihood.fisher_matvec, OUTPUTS)),
        (np.float64(likelihood.nll(q, targets) - losses), likelihood.kl(OUTPUTS, OTHERS)[0]),
    ]:
        assert np.all(np.abs(draws.mean(0) - want) < 4.5 * draws.std(0) / count**0.5)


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


def test_masked_and_certain_outcomes_are_sampled_as_such():
    key = jax.random.key(3)
    logits = [[-INF, 0, -INF], [0, 0, INF], [NAN, 0, 0], [-INF, -INF, -INF]]
    assert_array_equal(likelihoods.categorical().sample(key, logits), [1, 2, -1, -1])
    assert_array_equal(likelihoods.bernoulli().sample(key, [INF, -INF, NAN]), [1, 0, NAN])
    assert_array_equal(likelihoods.poisson().sample(key, [-INF, NAN]), [0, NAN])


def test_nan_outputs_spoil_their_observation_alone(name):
    likelihood, _ = GIVEN[name]
    targets = likelihood.sample(jax.random.key(0), np.zeros((2, 4)))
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
        (lambda: likelihoods.gaussian([1, 2]).kl(OUTPUTS, OTHERS), r"std must broadcast to the shape \(4,\)"),
        (lambda: likelihoods.gaussian().nll(np.ones((3, 1)), np.ones(3)), r"outputs, \(3, 1\), got \(3,\)"),
        (lambda: likelihoods.poisson().fisher_matvec(OUTPUTS, STD), "vector must have the shape of outputs"),
        (lambda: likelihoods.heteroscedastic_gaussian().nll(np.ones((2, 3)), STD), r"\(..., 2D\).*\(2, 3\)"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""`posterior` against Bayesian linear regression, and its probabilities against many draws in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxconcepts as jc
from jaxconcepts.inference import laplace, posterior
from tests.fisher.reference import jacobian, mlp, mlp_params, softmax

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW, W = RNG.normal(size=(40, 3)), RNG.normal(size=(5, 3)), np.array([1.0, -2, 0.5])
Y = X @ W + 0.1 * RNG.normal(size=40)
CATEGORICAL, GAUSSIAN = jc.likelihoods.categorical(), jc.likelihoods.gaussian()


def linear(w, x):
    return x @ w


def occam(w, information, precision):
    return (precision * w @ w + np.linalg.slogdet(np.eye(len(w)) + information / precision)[1]) / 2


@pytest.mark.parametrize("precision", [None, 3.0])
def test_is_bayesian_linear_regression_at_the_noise_that_maximises_the_evidence(precision):
    def minus_log_evidence(logs):
        variance, prior = np.exp(logs[0]), precision or np.exp(logs[1])
        return occam(W, X.T @ X / variance, prior) - stats.norm(X @ W, variance**0.5).logpdf(Y).sum()

    got = posterior(
        linear,
        GAUSSIAN,
        W,
        ((X[:25], Y[:25]) if i else (X[25:], Y[25:]) for i in range(2)),
        prior_precision=precision,
    )
    best = np.exp(optimize.minimize(minus_log_evidence, [-4, 0], method="BFGS", tol=1e-9).x)
    assert_allclose([got.dispersion, got.prior_precision], [best[0], precision or best[1]], rtol=1e-5)
    covariance = np.linalg.inv(X.T @ X / got.dispersion + got.prior_precision * np.eye(3))
    assert_allclose(got.predict(linear, NEW), [NEW @ W, np.diag(NEW @ covariance @ NEW.T)], rtol=1e-10)
    assert not jax.config.jax_enable_x64


def test_a_column_of_years_is_right_in_64_bits_and_refused_in_32():
    x, new = np.c_[np.ones(1000), np.linspace(2023, 2025, 1000)], np.array([[1.0, 2030]])
    arguments, want = (
        (linear, jc.likelihoods.gaussian(1.0), np.zeros(2)),
        new @ np.linalg.inv(x.T @ x + 1e-6 * np.eye(2)) @ new.T,
    )
    assert_allclose(
        posterior(*arguments, (x, None), prior_precision=1e-6).predict(linear, new)[1], want[0], rtol=1e-6
    )
    for structure in "dense", "kfac":
        with pytest.raises(ValueError, match="rounding has destroyed"):
            posterior(*arguments, (np.float32(x), None), structure=structure, prior_precision=1e-6).predict(
                linear, new
            )


def test_each_head_gets_the_noise_that_maximises_the_evidence():
    amounts = RNG.gamma(5, np.exp(X @ W) / 5)

    def minus_log_evidence(logs):
        variance, dispersion = np.exp(logs)
        fit = stats.norm(X @ W, variance**0.5).logpdf(Y).sum()
        fit += stats.gamma(1 / dispersion, scale=dispersion * np.exp(X @ W)).logpdf(amounts)[:30].sum()
        return occam(W, X.T @ X / variance + X[:30].T @ X[:30] / dispersion, 1.0) - fit

    def model(w, x):
        return x @ w, x @ w

    batch = X, (Y, amounts), (None, np.arange(40) < 30)
    got = posterior(model, (GAUSSIAN, jc.likelihoods.gamma()), W, batch, prior_precision=1.0)
    assert_allclose(got.dispersion, np.exp(optimize.minimize(minus_log_evidence, [-4, -2]).x), rtol=5e-3)


def test_validation_chooses_the_prior_that_predicts_it_best():
    held_out = 10 * RNG.normal(size=(30, 3))
    targets = held_out @ (W + 0.1)

    def loss(log_precision):
        covariance = np.linalg.inv(X[:2].T @ X[:2] / 0.01 + np.exp(log_precision) * np.eye(3))
        variances = 0.01 + np.diag(held_out @ covariance @ held_out.T)
        return -stats.norm(held_out @ W, variances**0.5).logpdf(targets).sum()

    got = posterior(linear, jc.likelihoods.gaussian(0.1), W, (X[:2], None), validation=(held_out, targets))
    assert loss(np.log(got.prior_precision)) < optimize.minimize_scalar(loss, bounds=(-5, 15)).fun + 0.05


@pytest.mark.parametrize(("structure", "passes"), [("dense", 100), ("kfac", 100), ("kfac", 0)])
def test_probabilities_are_the_mean_over_the_linearised_model(structure, passes, monkeypatch):
    monkeypatch.setattr("jaxconcepts.inference._posterior._linearised._MAX_PASSES", passes)
    params, inputs = mlp_params(), np.float32(RNG.normal(size=(6, 4)))
    matrix = getattr(jc.fisher, structure)(
        mlp, CATEGORICAL, params, (inputs, None), mask={"hidden": False, "bias": True, "output": True}
    )
    logits, derivatives = jacobian(
        lambda free, x: mlp(params | free, x), {k: params[k] for k in ("bias", "output")}, inputs
    )
    covariance = np.linalg.inv(6 * np.float64(matrix.to_dense()) + 0.3 * np.eye(20))
    draws = RNG.multivariate_normal(np.zeros(20), covariance, 20_000)
    want = softmax(logits + np.einsum("ncp,sp->snc", derivatives, draws)).mean(0)
    assert np.abs(want - softmax(logits)).max() > 0.1
    got = jax.jit(lambda own: own.probabilities(KEY, mlp, inputs))(laplace(matrix, params, 0.3))
    assert_allclose(got, want, atol=0.02 if passes else 0.04)


def test_independent_labels_get_a_sigmoid_each():
    w, x = np.float32(RNG.normal(size=(3, 2))), np.float32(X)
    got = posterior(linear, jc.likelihoods.bernoulli(), w, (x, None), prior_precision=1e8)
    assert_allclose(got.probabilities(KEY, linear, x), special.expit(x @ w), atol=1e-4)


def test_a_classifier_needs_validation_unless_it_makes_enough_mistakes():
    x = np.float32(RNG.normal(size=(400, 3)))
    labels, arguments = x @ W > RNG.logistic(size=400), (linear, jc.likelihoods.bernoulli())
    assert 0.1 < posterior(*arguments, np.float32(W), (x, labels)).prior_precision < 10
    with pytest.raises(ValueError, match="validation must be given"):
        posterior(*arguments, np.float32(9 * W), (x, x @ W > 0))

    # Trained on few separable points it is far too sure, and held-out data mend that.
    few, sure = (x[:10], x[:10] @ W > 0), np.float32(9 * W)
    p = posterior(*arguments, sure, few, validation=(x[200:], labels[200:])).probabilities(
        KEY, linear, x[:200]
    )
    assert (
        -stats.bernoulli(np.float64(p)).logpmf(labels[:200]).mean()
        < 1.15 * -stats.bernoulli(special.expit(x[:200] @ W)).logpmf(labels[:200]).mean()
    )


def test_examples_that_interact_have_draws_but_no_variances():
    def model(w, x):
        return x @ w + jnp.arange(5.0)

    result = laplace(jc.fisher.dense(model, jc.likelihoods.poisson(), W, (NEW, None)), W, 1.0)
    assert_allclose(result.sample_outputs(KEY, model, NEW), model(result.sample(KEY), NEW), rtol=1e-4)
    with pytest.raises(ValueError, match="examples interact"):
        result.predict(model, NEW)

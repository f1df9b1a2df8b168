import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from experiments.benchmarks.timing import working_memory
from jaxconcepts import fisher, likelihoods
from jaxconcepts.inference import laplace

RNG = np.random.default_rng(0)
X, W, NEW = RNG.normal(size=(15, 3)) + 1, RNG.normal(size=(3, 2)), RNG.normal(size=(4, 3))


def linear(w, x):
    return x @ w


def test_is_exact_for_bayesian_linear_regression(x64):
    y = X @ W[:, 0] + np.sin(np.arange(15))
    covariance = np.linalg.inv(X.T @ X / 0.25 + 3 * np.eye(3))
    mode = covariance @ X.T @ y / 0.25
    posterior = laplace(fisher.dense(linear, likelihoods.gaussian(0.5), mode, (X, None)), mode, 3)
    evidence = stats.multivariate_normal(cov=X @ X.T / 3 + 0.25 * np.eye(15)).logpdf(y)
    assert_allclose(posterior.log_evidence(stats.norm(X @ mode, 0.5).logpdf(y).sum()), evidence, rtol=1e-10)
    assert_allclose(
        posterior.predict(linear, NEW), [NEW @ mode, np.diag(NEW @ covariance @ NEW.T)], rtol=1e-10
    )


@pytest.mark.parametrize("structure", ["dense", "diagonal", "kfac", "ekfac", "low_rank"])
def test_every_structure_gives_the_posterior_of_its_matrix(structure):
    matrix = getattr(fisher, structure)(linear, likelihoods.gaussian([1, 2]), W, (X, None))
    information, posterior = 15 * np.float64(matrix.to_dense()), laplace(matrix, W)

    def occam(precision):
        return (precision * np.sum(W**2) + np.linalg.slogdet(np.eye(6) + information / precision)[1]) / 2

    best = optimize.minimize_scalar(occam, bounds=(1e-3, 1e3), options={"xatol": 1e-8})
    assert_allclose([posterior.prior_precision, posterior.log_evidence(0)], [best.x, -best.fun], rtol=1e-4)

    covariance, jacobian = np.linalg.inv(information + best.x * np.eye(6)), np.kron(NEW, np.eye(2))
    variance = np.diag(jacobian @ covariance @ jacobian.T).reshape(4, 2)
    assert_allclose(posterior.predict(linear, NEW), [NEW @ W, variance], rtol=1e-4)

    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = np.asarray(jax.vmap(posterior.sample)(keys))
    assert_allclose(posterior.sample_outputs(keys[0], linear, NEW), NEW @ draws[0], atol=1e-4)
    white = (draws - W).reshape(-1, 6) @ np.linalg.cholesky(np.linalg.inv(covariance))
    assert_allclose(white.T @ white / len(white), np.eye(6), atol=0.04)


def test_without_data_the_posterior_is_the_prior():
    matrix = fisher.Dense(jnp.zeros((3, 3)), jnp.zeros(3), jnp.zeros(()))
    assert_allclose(laplace(matrix, W[:, 0], 2).predict(linear, NEW)[1], np.sum(NEW**2, 1) / 2, rtol=1e-5)
    assert laplace(matrix, np.zeros(3)).prior_precision == 1


def test_prediction_holds_no_jacobian():
    posterior = laplace(fisher.Dense(jnp.eye(500), jnp.zeros(500), jnp.ones(())), jnp.ones(500), 1)
    small, large = (
        working_memory(lambda x: posterior.predict(linear, x), jax.ShapeDtypeStruct((size, 500), np.float32))
        for size in (1024, 102_400)
    )
    assert large < 1.5 * small


def test_bad_arguments_are_named():
    matrix = fisher.Dense(jnp.eye(3), jnp.zeros(3), jnp.ones(()))
    with pytest.raises(ValueError, match="prior_precision must be positive"):
        laplace(matrix, W[:, 0], 0)
    with pytest.raises(ValueError, match=r"params.*\(3,\), got \(3, 2\)"):
        laplace(matrix, W)
    with pytest.raises(ValueError, match="stored Fisher"):
        laplace(fisher.operator(linear, likelihoods.gaussian(), W, (X, None)), W)
    with pytest.raises(ValueError, match="log_likelihood must be a scalar"):
        laplace(matrix, W[:, 0], 1).log_evidence(np.ones(3))

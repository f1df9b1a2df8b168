import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxconcepts import fisher, likelihoods
from jaxconcepts.inference import covariance, laplace, standard_errors

X = np.random.default_rng(0).normal(size=(20, 3)) * [1e-6, 1, 1e6]


def dense(entries, count=1):
    return fisher.Dense(jnp.asarray(entries), jnp.zeros(len(entries)), jnp.float32(count))


def test_bound_of_linear_regression_is_the_least_squares_covariance():
    def model(params, x):
        return x[:, 0] * params["a"] + x[:, 1:] @ params["b"]

    matrix = fisher.dense(model, likelihoods.gaussian(2), {"a": 0.0, "b": np.zeros(2)}, (X, None))
    want = 4 * np.linalg.inv(X.T @ X)
    assert_allclose(covariance(matrix), want, rtol=1e-4)
    assert_allclose(
        standard_errors(matrix, num_observations=80)["b"], np.sqrt(np.diag(want))[1:] / 2, rtol=1e-5
    )


def test_collinear_parameters_alone_are_unbounded(x64):
    x = np.c_[X, 3 * X[:, 2], np.zeros(20)]
    want = np.sqrt(np.diag(np.linalg.inv(X.T @ X)))
    assert_allclose(standard_errors(dense(x.T @ x)), [*want[:2], np.inf, np.inf, np.inf], rtol=1e-4)


def test_float32_does_not_call_a_column_of_years_unidentified():
    years = np.c_[np.ones(99), np.linspace(2023, 2025, 99)]
    with pytest.raises(ValueError, match="rounding has lost"):
        standard_errors(dense(years.T @ years))
    assert np.isnan(jax.jit(standard_errors)(dense(years.T @ years))).all()
    assert_allclose(standard_errors(dense(np.diag([4.0, 0]))), [0.5, np.inf])


@pytest.mark.parametrize("use", [covariance, standard_errors, lambda matrix: laplace(matrix, 1.0, 1.0)])
def test_an_open_noise_is_never_taken_to_be_one(use):
    known, unknown = (
        fisher.dense(jnp.multiply, likelihoods.gaussian(s), 1.0, (X[:, 1], None)) for s in (2.0, None)
    )
    for matrix in unknown, fisher.merge(known, unknown):
        with pytest.raises(ValueError, match="knows its noise"):
            jax.jit(use)(matrix)


def test_no_data_bound_nothing_and_a_saddle_is_no_information():
    assert np.isinf(standard_errors(dense(np.zeros((2, 2)), 0))).all()
    assert np.isnan(covariance(dense([[1.0, 2], [2, 1]]))).all()


def test_bound_is_differentiable_at_repeated_eigenvalues():
    assert_allclose(jax.grad(lambda a: covariance(dense(a * jnp.eye(2))).trace())(2.0), -0.5, rtol=1e-6)


def test_other_structures_are_refused():
    with pytest.raises(ValueError, match="dense Fisher, got Diagonal"):
        covariance(fisher.diagonal(jnp.multiply, likelihoods.gaussian(), 1.0, (X[:, 1], None)))

"""The score and the two informations against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy.stats import poisson

import jaxconcepts as jc
from tests.fisher.reference import assert_close, flat


def normal_log_prob(params, x):
    return stats.norm.logpdf(x, params["mean"], params["std"])


def bernoulli_case(rng):
    p = rng.uniform(0.1, 0.9)
    return lambda p, x: stats.bernoulli.logpmf(x, p), p, np.arange(2), [1 - p, p], [[1 / (p * (1 - p))]]


def poisson_case(rng):
    rate, counts = rng.uniform(0.5, 8), np.arange(60)
    return (
        lambda rate, x: stats.poisson.logpmf(x, rate),
        rate,
        counts,
        poisson.pmf(counts, rate),
        [[1 / rate]],
    )


def gaussian_case(rng):
    (nodes, weights), mean, std = np.polynomial.hermite_e.hermegauss(8), rng.normal(), rng.uniform(0.5, 3)
    information = np.diag([1, 2]) / std**2
    return (
        normal_log_prob,
        {"mean": mean, "std": std},
        mean + std * nodes,
        weights / weights.sum(),
        information,
    )


@pytest.mark.parametrize("case", [bernoulli_case, poisson_case, gaussian_case])
@pytest.mark.parametrize("seed", range(2))
def test_score_has_mean_zero_and_the_information_as_variance(case, seed):
    log_prob, params, support, probabilities, information = case(np.random.default_rng(seed))
    scores = np.stack(jax.tree.leaves(jc.fisher.per_sample_scores(log_prob, params, support)))
    np.testing.assert_allclose(scores @ probabilities, 0, atol=1e-5)
    assert_close(np.cov(scores, aweights=probabilities, ddof=0), information)
    assert_close(jc.fisher.score(log_prob, params, support), scores.sum(1))
    for estimate in (jc.fisher.expected_information, jc.fisher.observed_information):
        assert_close(estimate(log_prob, params, support, probabilities).to_dense(), information)


def test_draws_from_the_model_estimate_the_information():
    draws = np.random.default_rng(0).normal(1, 2, 2_000_001)
    matrix = jc.fisher.expected_information(normal_log_prob, {"mean": 1, "std": 2}, draws)
    assert_close(matrix.to_dense(), np.diag([0.25, 0.5]), 0.01)
    assert matrix.num_observations == len(draws)


@pytest.mark.parametrize("estimate", [jc.fisher.expected_information, jc.fisher.observed_information])
def test_impossible_sample_counts_only_with_weight(estimate):
    def log_prob(rate, x):
        return jnp.log(rate) - rate * x + jnp.log(x) * 0

    assert_close(estimate(log_prob, 0.5, [-1.0, 0.0, 4.0], [0, 0, 1]).to_dense(), [[4]])
    assert np.isnan(flat(estimate(log_prob, 0.5, [-1.0, 4.0]).to_dense())).all()


def test_log_prob_must_be_a_scalar():
    with pytest.raises(ValueError, match=r"log_prob must return a scalar for one sample, got shape \(2,\)"):
        jc.fisher.score(jnp.multiply, 1.0, np.ones((3, 2)))

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxconcepts import information, likelihoods, losses, risk

INF, NAN = np.inf, np.nan
LOSSES = np.array([[1.0, 2, 3], [4, 5, 9]])


@pytest.mark.parametrize(
    ("weights", "want"),
    [(None, 4), (7, 4), ([3, 1], 3), (LOSSES > 4, 7), ([0, 0], 0), ([2, -1], NAN)],
    ids=str,
)
def test_empirical_is_the_weighted_mean(weights, want):
    assert_allclose(risk.empirical(LOSSES, weights), want, rtol=1e-6)
    assert_allclose(risk.structural(LOSSES, 3.0, 0.5, weights), want + 1.5, rtol=1e-6)


def test_only_a_zero_weight_removes_a_loss():
    losses = jnp.array([2, NAN, INF])
    value, slope = jax.value_and_grad(risk.empirical)(losses, jnp.array([3.0, 0, 0]))
    assert_allclose([value, *slope], [2, 1, 0, 0], rtol=1e-6)
    assert np.isnan(risk.empirical(losses, [1, 1e-30, 0]))


WRONG = {
    "softmax_cross_entropy": (losses.softmax_cross_entropy, [1, 1], [3, 3]),
    "soft targets": (losses.softmax_cross_entropy, np.eye(3)[:2], -np.eye(3)[:2]),
    "log_loss": (losses.log_loss, [1, 1], [3, 3]),
    "hinge": (losses.hinge, 1, 0),
    "binary_log_loss": (losses.binary_log_loss, 1, 2),
    "sigmoid_binary_cross_entropy": (losses.sigmoid_binary_cross_entropy, 1, 2),
    "huber": (losses.huber, 1, NAN),
    "kl_divergence": (information.kl_divergence, LOSSES, -LOSSES),
    "js_divergence": (information.js_divergence, LOSSES, -LOSSES),
    "kl_from_logits": (information.kl_from_logits, LOSSES, NAN * LOSSES),
    "js_from_logits": (information.js_from_logits, LOSSES, NAN * LOSSES),
    "entropy": (lambda p, factor: information.entropy(p * factor), 1, -1),
    "entropy_from_logits": (lambda z, shift: information.entropy_from_logits(z + shift), 0, NAN),
    "gaussian_kl": (lambda mean, other: information.gaussian_kl(mean, 0, other, 0), 0, INF),
    "gaussian": (likelihoods.gaussian().nll, LOSSES, NAN * LOSSES),
    "poisson": (likelihoods.poisson().nll, LOSSES, -LOSSES),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_nan_risk_has_a_nan_gradient_even_if_every_example_is_wrong(name):
    loss, right, wrong = WRONG[name]
    orders = jax.jit(jax.value_and_grad(lambda f, y, weight: risk.empirical(loss(f, y), weight)))
    for predictions, targets in (LOSSES / 10, wrong), (NAN * LOSSES, right):
        value, slope = orders(
            predictions, np.asarray(targets, np.result_type(np.array(wrong), np.array(right))), 1
        )
        assert np.isnan(value) and np.isnan(slope).any(axis=1).all()
    assert_array_equal(orders(LOSSES / 10, np.asarray(wrong), 0)[1], 0)


def test_the_other_risks_pass_a_nan_on_to_their_gradients():
    assert np.isnan(jax.grad(lambda w: risk.structural(w, NAN, 1.0))(1.0))
    assert np.isnan(jax.grad(lambda w: risk.structural(w, 1.0, jnp.array(-1.0)))(1.0))
    assert np.isnan(jax.grad(lambda w: risk.empirical(w * LOSSES, [1, -1]))(1.0))

    def sampled(w):
        return risk.expected(jax.random.key(0), lambda y: losses.hinge(w, y), jax.random.bernoulli, 9).mean

    assert np.isnan(jax.grad(sampled)(0.0))


def test_the_slope_in_a_weight_is_right_at_zero():
    assert_allclose(jax.grad(risk.empirical, 1)(jnp.array([2.0, 5]), jnp.array([2.0, 0])), [0, 1.5])


def test_half_precision_is_summed_in_float32():
    assert risk.empirical(np.full(4096, 100, np.float16)) == 100


def test_expected_is_within_its_standard_error_of_the_truth():
    mean, error = risk.expected(jax.random.key(0), jnp.square, jax.random.normal, 40_000)
    assert_allclose(error, np.sqrt(2 / 40_000), rtol=0.05)
    assert abs(mean - 1) < 4 * error


def test_nll_ignores_the_inputs_of_an_example_without_weight():
    def objective(params, batch):
        return risk.nll(lambda w, x: w * jnp.log(x["size"]), likelihoods.gaussian(), params, batch)

    batch = {"size": np.array([NAN, np.e, 0])}, np.array([1, 5, NAN]), np.array([0, 2, 0])
    assert_allclose(jax.value_and_grad(objective)(2.0, batch), [4.5 + np.log(2 * np.pi) / 2, -3], rtol=1e-6)


def test_nll_ignores_a_padded_observation_under_any_likelihood():
    class Careless:
        def nll(self, outputs, targets):
            return jnp.sum((outputs - targets) ** 2, axis=-1)

    batch = np.ones((1, 2, 1)), np.array([[[3], [NAN]]]), np.array([[1, 0]])
    assert_array_equal(jax.value_and_grad(risk.nll, 2)(jnp.multiply, Careless(), 1.0, batch), [4, -4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: risk.empirical(LOSSES, [1, 1, 1]), r"weights must have the losses' shape \(2, 3\).*\(3,\)"),
        (lambda: risk.structural(LOSSES, [1, 2], 1.0), r"penalty must be a scalar, got shape \(2,\)"),
        (lambda: risk.structural(LOSSES, 1.0, -1.0), "strength must be at least 0, got -1.0"),
        (lambda: risk.expected(jax.random.key(0), abs, jax.random.normal, 1), "num_samples .* at least 2"),
        (lambda: risk.expected(jax.random.key(0), jnp.atleast_1d, jax.random.normal, 2), "return a scalar"),
        (lambda: risk.nll(jnp.multiply, likelihoods.poisson(), 1.0, (LOSSES, None)), "must hold targets"),
        (lambda: risk.nll(lambda *both: both, likelihoods.poisson(), 1.0, (LOSSES, LOSSES)), "got tuple"),
        (lambda: risk.nll(jnp.multiply, likelihoods.poisson, 1.0, (LOSSES, LOSSES)), "likelihood must"),
        (lambda: risk.nll(jnp.multiply, likelihoods.categorical(), 1.0, ([1, 2], [0, 1])), "one loss an obs"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

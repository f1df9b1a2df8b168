"""Float32 values, gradients and Hessians against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from jaxconcepts import information
from tests import exact
from tests.exact import assert_close, assert_exact, halves, logit_regimes

OF_LOGITS = {"kl": (information.kl_from_logits, exact.kl), "js": (information.js_from_logits, exact.js)}
OF_COUNTS = {
    "kl": (information.kl_divergence, exact.kl),
    "js": (information.js_divergence, exact.js),
    "cross_entropy": (information.cross_entropy, exact.cross_entropy),
}


def logit_pairs(seed):
    z, noise = np.random.default_rng(seed).normal(size=(2, 4))
    regimes = logit_regimes(seed).items()
    return {
        f"{name}, {step} apart": np.r_[p, p + step * noise] for name, p in regimes for step in (1, 1e-4)
    } | {
        "identical": np.r_[z, z],
        "close but for an offset": np.r_[z, z + 7.3 + 1e-4 * noise],
        "far apart": np.r_[z, z + np.array([110, 0, 0, 0])],
        "sure of different classes": np.r_[z + np.array([35, 0, 0, 0]), z + np.array([0, 30, 0, 0])],
        "masked in p": np.r_[z[:3], -np.inf, noise],
    }


def count_pairs(seed):
    rng = np.random.default_rng(seed)
    p, q = rng.uniform(0.2, 1, (2, 4))
    close, rare = 1 + 1e-5 * rng.normal(size=4), np.array([1, 1e-9, 1e-8, 1e-9])
    return {
        "ordinary": np.r_[p, q],
        "identical": np.r_[p, p],
        "close": np.r_[p, p * close],
        "close, at different scales": np.r_[p, 37 * p * close],
        "confident": np.r_[p * rare, q * rare],
        "confident and close": np.r_[p * rare, 3 * p * rare * close],
        "confident in p": np.r_[p * rare, q],
        "confident in q": np.r_[p, q * rare],
        "sure of different classes": np.r_[p * rare, q * rare[::-1]],
    }


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_entropy_of_logits_is_exact(temperature):
    assert_exact(
        lambda z: information.entropy_from_logits(z, temperature=temperature),
        lambda z: exact.entropy(exact.softmax(z, temperature)),
        logit_regimes(0) | {"nearly uniform": [1e-4, 0, -2e-4, 5e-5]},
    )


@pytest.mark.parametrize("index", [0, 1])
def test_softmax_and_its_logarithm_are_exact(index):
    points = logit_regimes(1)
    assert_exact(lambda z: information.softmax(z)[index], lambda z: exact.softmax(z)[index], points)
    assert_exact(
        lambda z: information.log_softmax(z)[index], lambda z: mp.log(exact.softmax(z)[index]), points
    )


@pytest.mark.parametrize("temperature", [1.0, 3.0])
@pytest.mark.parametrize("name", OF_LOGITS)
def test_divergence_of_logits_is_exact(name, temperature):
    function, formula = OF_LOGITS[name]
    assert_exact(
        lambda x: function(*halves(x), temperature=temperature),
        lambda x: formula(*(exact.softmax(z, temperature) for z in halves(x))),
        logit_pairs(int(temperature)),
    )


def test_kl_has_an_exact_gradient_in_p_where_that_in_q_dwarfs_it():
    q = np.float32([5, 0, 1])
    formula = lambda p: exact.kl(exact.softmax(p), exact.softmax([mp.mpf(float(z)) for z in q]))  # noqa: E731
    assert_exact(lambda p: information.kl_from_logits(p, q), formula, {"confident": [40, 0.5, 2]})


def test_temperature_is_differentiable_beside_a_masked_class():
    assert_exact(
        lambda x: information.kl_from_logits(*halves(x[1:]), temperature=x[0]),
        lambda x: exact.kl(*(exact.softmax(z, x[0]) for z in halves(x[1:]))),
        {"masked": [1.7, 0.3, -1, -np.inf, 2, 0.5, -np.inf]},
    )


def test_entropy_of_counts_is_exact():
    points = {name: pair[:4] for name, pair in count_pairs(2).items()}
    points |= {"uniform": [3, 3, 3, 3], "nearly uniform": [3, 3.0001, 2.9998, 3]}
    assert_exact(information.entropy, lambda p: exact.entropy(exact.normalized(p)), points)


@pytest.mark.parametrize("name", OF_COUNTS)
def test_divergence_of_counts_is_exact(name):
    function, formula = OF_COUNTS[name]
    assert_exact(
        lambda x: function(*halves(x)), lambda x: formula(*map(exact.normalized, halves(x))), count_pairs(3)
    )


def test_mutual_information_is_exact_near_independence_and_near_certainty():
    def formula(counts):
        p = exact.normalized(counts)
        rows, columns = [mp.fsum(p[:3]), mp.fsum(p[3:])], [a + b for a, b in zip(*halves(p), strict=True)]
        return exact.entropy(rows) + exact.entropy(columns) - exact.entropy(p)

    rng = np.random.default_rng(4)
    independent, noise = np.outer([0.3, 0.7], [0.2, 0.45, 0.35]).ravel(), rng.normal(size=6)
    points = {f"{step} from independence": independent * np.exp(step * noise) for step in (1, 1e-3, 1e-6)}
    points |= {"one sure cell": [1, 1e-9, 2e-9, 3e-9, 1e-7, 1e-8], "a sure row": [3, 2, 1, 1e-8, 5e-8, 2e-8]}
    assert_exact(lambda x: information.mutual_information(x.reshape(2, 3)), formula, points)


def test_gaussian_kl_is_exact():
    def formula(x):
        return x[3] - x[1] + (mp.exp(2 * x[1]) + (x[0] - x[2]) ** 2) / (2 * mp.exp(2 * x[3])) - 0.5

    p, noise = np.random.default_rng(5).normal(size=(2, 2))
    points = {f"{step} apart": np.r_[p, p + step * noise] for step in (0, 1e-4, 1e-2, 0.24, 1, 5)}
    points |= {"tiny scales": [0, -30, 0, -29.3], "narrow p": [0, -40, 1, 0]}
    assert_exact(lambda x: information.gaussian_kl(*x), formula, points)


@pytest.mark.parametrize("step", [1.0, 1e-3])
def test_fifty_thousand_classes_lose_no_digits(step):
    z, noise = np.random.default_rng(6).normal(size=(2, 50_000))
    logits = np.float32([z, z + step * noise])
    p, q = (weights / weights.sum() for weights in np.exp(np.float64(logits)))
    kl, (p_slope, q_slope) = jax.value_and_grad(information.kl_from_logits, (0, 1))(*logits)
    assert_close(kl, p @ np.log(p / q), 1e-5)
    assert_close(p_slope, p * (np.log(p / q) - p @ np.log(p / q)), 1e-5)
    assert_close(q_slope, q - p, 1e-5)
    middle = (p + q) / 2
    assert_close(
        information.js_from_logits(*logits), (p @ np.log(p / middle) + q @ np.log(q / middle)) / 2, 1e-5
    )


@pytest.mark.parametrize("name", OF_LOGITS)
def test_float64_gets_all_its_digits(name, x64):
    function, formula = OF_LOGITS[name]
    for point in ([0.0, 1.0, 0.1, 1.58], [0.0, 1.0, 1e-9, 1.0], [40.0, 0.0, 38.0, 1.0]):
        with mp.workdps(80):
            want = float(formula(*map(exact.softmax, halves([mp.mpf(z) for z in point]))))
        assert_close(function(*halves(jnp.array(point))), want, 1e-13)


@pytest.mark.parametrize("scale", [1e-36, 1e38])
def test_counts_of_any_size_give_the_same_divergence(scale):
    p, q = np.float32([1, 2, 3]), np.float32([3, 1, 1])
    assert_close(information.kl_divergence(scale * p, q), information.kl_divergence(p, q), 1e-6)
    assert_close(information.entropy(scale * p), information.entropy(p), 1e-6)

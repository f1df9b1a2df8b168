"""Synthetic data in the forms, and with the far starts, of NIST's hardest least-squares problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import exp
from numpy.testing import assert_allclose

from jaxconcepts import inference, likelihoods

# The model, its inputs, the true parameters, the noise and a far start.
PROBLEMS = {
    "MGH10": (
        lambda b, x: b[0] * exp(b[1] / (x + b[2])),
        np.linspace(50, 125, 16),
        [0.0056, 6181, 345],
        2.6,
        [2, 4e5, 25e3],
    ),
    "Bennett5": (
        lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
        np.linspace(7.5, 12.3, 154),
        [-2523, 46.7, 0.93],
        0.002,
        [-2000, 50, 0.8],
    ),
    "BoxBOD": (lambda b, x: b[0] * (1 - exp(-b[1] * x)), np.arange(1.0, 11), [214, 0.55], 10, [1, 1]),
    "Lanczos": (
        lambda b, x: exp(-jnp.outer(x, b[1::2])) @ b[::2],
        np.linspace(0, 1.15, 24),
        [0.095, 1, 0.86, 3, 1.56, 5],
        1e-10,
        [1.2, 0.3, 5.6, 5.5, 6.5, 7.6],
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_defaults_find_a_known_optimum_from_far_away(x64, name):
    model, x, truth, noise, start = PROBLEMS[name]
    truth, rng = np.float64(truth), np.random.default_rng(0)
    mean, jacobian = jax.jit(lambda b: (model(b, x), jax.jacfwd(model)(b, x)))(truth)
    q, r = np.linalg.qr(np.asarray(jacobian) * truth)
    for _ in range(5):
        # Residuals orthogonal to the Jacobian make the true parameters the optimum.
        residuals = noise * rng.normal(size=len(x))
        residuals -= q @ (q.T @ residuals)
        std = np.sqrt(residuals @ residuals / (len(x) - len(truth)))
        begin = start * np.exp(0.01 * rng.normal(size=len(truth)))
        fit = inference.maximum_likelihood(
            model, likelihoods.gaussian(), begin, (x, np.asarray(mean) + residuals)
        )
        assert fit.converged
        assert_allclose(fit.params, truth, rtol=1e-7)
        assert_allclose(
            fit.standard_errors, std * np.abs(truth) * np.linalg.norm(np.linalg.inv(r), axis=1), 1e-5
        )


def test_running_out_of_steps_is_reported(x64):
    model, x, truth, _, start = PROBLEMS["MGH10"]
    batch = x, model(truth, x)
    fit = inference.maximum_likelihood(model, likelihoods.gaussian(), start, batch, max_steps=5)
    assert not fit.converged and fit.steps == 5 and np.isnan(fit.standard_errors).all()

from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet

from jaxconcepts import penalties, train
from jaxconcepts.optim import proximal_gradient, proximal_params

X, Y = load_diabetes(return_X_y=True)
Y = Y - Y.mean()
RATE = len(X) / np.linalg.norm(X, 2) ** 2
LASSO = partial(penalties.prox_l1, strength=0.1)


def solve(optimizer, steps):
    return train.fit(
        lambda w, b: jnp.mean((b[0] @ w - b[1]) ** 2) / 2, np.zeros(10), optimizer, (X, Y), steps=steps
    )


def scikit_learn(alpha, ratio):
    return ElasticNet(alpha, l1_ratio=ratio, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(X, Y).coef_


@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize(("alpha", "ratio"), [(0.1, 1.0), (0.5, 0.99)])
def test_matches_scikit_learn_with_the_same_zeros(x64, accelerate, alpha, ratio):
    prox = partial(penalties.prox_elastic_net, strength=alpha * ratio, beta=(1 - ratio) / (2 * ratio))
    result, want = (
        solve(proximal_gradient(RATE, prox, accelerate=accelerate), 1000),
        scikit_learn(alpha, ratio),
    )
    got = proximal_params(result.opt_state) if accelerate else result.params
    assert_allclose(got, want, atol=1e-6)
    assert_array_equal(got == 0, want == 0)
    assert (want == 0).any()


def test_restarted_acceleration_converges_in_far_fewer_steps(x64):
    def error(accelerate):
        state = solve(proximal_gradient(RATE, LASSO, accelerate=accelerate), 100).opt_state
        return np.abs(proximal_params(state) - scikit_learn(0.1, 1.0)).max()

    assert error(True) < error(False) / 1000


def test_works_injected_at_the_end_of_a_chain():
    injected = optax.inject_hyperparams(proximal_gradient, static_args="prox")
    optimizer = optax.chain(optax.clip(1e6), injected(optax.constant_schedule(RATE), LASSO, accelerate=True))
    assert_allclose(proximal_params(solve(optimizer, 200).opt_state), scikit_learn(0.1, 1.0), rtol=1e-4)


def test_misuse_is_named():
    optimizer = proximal_gradient(0.1, LASSO)
    with pytest.raises(ValueError, match="params must be passed"):
        optimizer.update(X[0], optimizer.init(X[0]))
    with pytest.raises(ValueError, match="one state of `proximal_gradient`, got 0"):
        proximal_params(optax.adam(0.1).init(X[0]))

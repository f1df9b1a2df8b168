"""SOAP is Adam in a basis that turns with the problem."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxconcepts as jc
from tests.fisher.reference import assert_close, normal


def updates_of(optimizer, gradients, params):
    def step(state, gradient):
        return optimizer.update(gradient, state, params)[::-1]

    return jax.lax.scan(step, optimizer.init(params), gradients)[1]


@pytest.mark.parametrize(("shape", "max_factor"), [((5,), 512), ((3, 2, 4), 0)])
def test_without_a_rotation_it_is_adamw(shape, max_factor):
    soap = jc.optim.soap(0.1, weight_decay=0.2, max_factor=max_factor)
    adamw = optax.adamw(0.1, b2=0.95, eps=1e-10, weight_decay=0.2)
    assert_close(*(updates_of(own, normal(6, *shape), normal(*shape)) for own in (soap, adamw)), 1e-4)


def test_rotating_the_gradients_rotates_the_updates(x64):
    left, right = (np.linalg.qr(np.float64(normal(4, 4, seed=seed)))[0] for seed in (0, 1))
    gradients, soap = np.float64(normal(12, 4, 4)), jc.optim.soap(0.1, eps=1e-6, refresh_every=3)
    plain, turned = (updates_of(soap, own, np.zeros((4, 4))) for own in (gradients, left @ gradients @ right))
    assert_close(turned, left @ np.array(plain) @ right, 1e-5)


def test_a_large_early_gradient_does_not_hold_the_basis(x64):
    soap, gradients = jc.optim.soap(0.1, refresh_every=3), np.float64(normal(12, 4, 4))

    def factors(gradients):
        def step(state, gradient):
            return soap.update(gradient, state)[1], None

        (sides,) = jax.lax.scan(step, soap.init(gradients[0]), gradients)[0][0].sides
        return [side.basis @ side.factor @ side.basis.mT for side in sides]

    assert_close(factors(gradients * np.geomspace(1e3, 1, 12)[:, None, None]), factors(gradients), 1e-6)


def test_it_solves_a_badly_conditioned_problem_that_adam_does_not():
    mixing = (
        np.linalg.qr(normal(16, 16))[0]
        @ np.diag(np.logspace(0, -2.5, 16))
        @ np.linalg.qr(normal(16, 16, seed=1))[0]
    )

    def objective(w, target):
        return jnp.sum((mixing @ (w - target) @ mixing.T) ** 2)

    def last_loss(make):
        optimizer = make(optax.cosine_decay_schedule(0.1, 300))
        return jc.train.fit(
            objective, np.zeros((16, 16), "f"), optimizer, normal(16, 16, seed=2), steps=300
        ).losses[-1]

    assert last_loss(jc.optim.soap) < last_loss(optax.adam) / 10

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxconcepts import penalties
from jaxconcepts.optim import gradient_descent

START = np.float32([1, -2, 3])


def descend(optimizer, params=START, loss=lambda w: jnp.sum(jnp.sin(w))):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params, unknown_extra=1)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(6):
        params, state = step(params, state)
    return params


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("inject", [False, True])
def test_follows_its_formula_with_the_rate_inside_the_velocity(nesterov, inject):
    w, v = np.float64(START), 0
    for step in range(6):
        d = -0.3 / (1 + step) * (np.cos(w) + 0.1 * w)
        v = 0.9 * v + d
        w = w + (0.9 * v + d if nesterov else v)
    make = optax.inject_hyperparams(gradient_descent) if inject else gradient_descent
    optimizer = make(lambda step: 0.3 / (1 + step), momentum=0.9, nesterov=nesterov, weight_decay=0.1)
    assert_allclose(descend(optimizer), w, rtol=1e-5)


def test_at_a_constant_rate_it_is_optax_s_sgd():
    ours, theirs = (
        optax.chain(optax.clip(0.5), make(0.1, momentum=0.9)) for make in (gradient_descent, optax.sgd)
    )
    assert_allclose(descend(ours), descend(theirs), rtol=1e-6)


def test_weight_decay_is_l2_at_half_the_strength():
    params, mask = {"w": START, "b": START}, {"w": True, "b": False}
    decayed = descend(gradient_descent(0.1, weight_decay=0.4, mask=mask), params, penalties.l1)
    penalised = descend(gradient_descent(0.1), params, lambda p: penalties.l1(p) + 0.2 * penalties.l2(p["w"]))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), decayed, penalised)


def test_half_precision_velocity_reaches_its_limit():
    optimizer, gradient = gradient_descent(1.0, momentum=0.999), jnp.ones((), jnp.bfloat16)
    _, updates = jax.lax.scan(
        lambda s, _: optimizer.update(gradient, s)[::-1], optimizer.init(gradient), length=9000
    )
    assert updates.dtype == jnp.bfloat16 and updates[-1] == -1000


def test_params_are_needed_only_for_decay():
    def update(optimizer):
        return optimizer.update(START, optimizer.init(START))[0]

    injected = optax.inject_hyperparams(gradient_descent)
    assert_allclose(update(injected(0.5)), -START / 2)
    assert np.isnan(update(injected(0.5, weight_decay=0.1))).all()
    with pytest.raises(ValueError, match="params must be passed"):
        update(gradient_descent(0.5, weight_decay=0.1))


@pytest.mark.parametrize("name", ["learning_rate", "momentum", "weight_decay", "nesterov"])
def test_bad_option_is_named(name):
    with pytest.raises(ValueError, match=name):
        gradient_descent(**{"learning_rate": 0.1, name: -1})

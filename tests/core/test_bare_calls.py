"""A call outside `jit` sees a function as it is now, compiles only what is new, and keeps little."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from jaxconcepts._core import _programs, compiled

GAUSSIAN = jc.likelihoods.gaussian()
X = np.arange(6.0).reshape(3, 2)


@compiled("function")
def in_a_loop(function, x):
    return jax.lax.scan(jax.jit(lambda total, row: (total + function(row), None)), jnp.zeros(2), x)[0]


def compilations(call, caplog):
    caplog.clear()
    with jax.log_compiles():
        call()
    return sum("Compiling" in record.message for record in caplog.records)


@pytest.mark.parametrize("make", [float, np.float32, lambda v: np.full(2, v), lambda v: jnp.full(2, v)])
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit, jax.checkpoint])
def test_closed_over_value_is_read_at_each_call(make, wrap):
    for value in (2.0, 3.0, 2.0):
        scale = make(value)
        assert in_a_loop(wrap(lambda row: scale * row), X).tolist() == [6 * value, 9 * value]  # noqa: B023


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_array_changed_in_place_is_seen(dtype):
    scale = np.ones(2, dtype)

    def function(row):
        return row * scale

    in_a_loop(function, X).block_until_ready()
    scale *= 2
    assert in_a_loop(function, X).tolist() == [12, 18]


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_new_function_on_new_arrays_compiles_nothing(wrap, caplog):
    def call(scale):
        return in_a_loop(wrap(lambda row: jax.nn.relu(scale * row)), X)

    first, second = jnp.ones(2), 2 * jnp.ones(2)
    call(first)
    assert compilations(lambda: call(second), caplog) == 0


def test_closed_over_tracer_is_differentiated_and_mapped():
    def total(scale):
        return in_a_loop(lambda row: scale**2 * row, X).sum()

    assert jax.vmap(jax.grad(total))(jnp.array([1.0, 2.0])).tolist() == [30, 60]


def test_value_that_only_a_derivative_rule_reads_is_seen():
    def model(w, x):
        reverse = jax.custom_vjp(lambda w: w)
        reverse.defvjp(lambda w: (w, None), lambda _, cotangent: (-strength * cotangent,))
        return x @ reverse(w)

    for strength in (1.0, 3.0):
        matrix = jc.fisher.diagonal(model, GAUSSIAN, np.ones(2), (X, None))
        np.testing.assert_allclose(matrix.diagonal(), strength**2 * np.mean(X**2, 0), rtol=1e-6)


def test_attribute_of_a_users_likelihood_is_seen(caplog):
    likelihood = types.SimpleNamespace(
        nll=lambda outputs, targets: likelihood.scale * (outputs - targets) ** 2
    )

    def risk():
        return jc.risk.nll(jnp.multiply, likelihood, 1.0, ([1.0, 3.0], [0.0, 0.0]))

    for likelihood.scale in (1.0, 2.0):
        assert risk() == 5 * likelihood.scale
    assert compilations(risk, caplog) == 0


def test_mask_function_is_seen():
    for name, want in (("a", 1), ("b", 4)):
        assert jc.penalties.l2({"a": 1.0, "b": 2.0}, mask=lambda p: {k: k == name for k in p}) == want  # noqa: B023


def test_arrays_of_a_dropped_function_are_freed():
    def call():
        frozen = jnp.ones((2, 2))
        in_a_loop(lambda row: jax.nn.relu(row @ frozen), X)
        return weakref.ref(frozen)

    reference = call()
    gc.collect()
    assert reference() is None


def test_oldest_program_is_dropped(monkeypatch, caplog):
    monkeypatch.setattr(_programs, "_programs", _programs.Cache(2))

    def call(power):
        return compilations(lambda: in_a_loop(lambda row: row**power, X), caplog)

    assert [call(power) for power in (2, 3, 2, 4, 2, 3)] == [1, 1, 0, 1, 0, 1]

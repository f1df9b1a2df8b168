"""The natural gradient's parts by themselves, since a line search can hide a broken one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._natural import _lengths
from jaxconcepts.optim._natural._constants import CONSTANTS
from jaxconcepts.optim._natural._kronecker import Deflation
from jaxconcepts.optim._natural._preconditioner import Block, Damping, Role
from jaxconcepts.optim._natural._structures import PRECONDITIONERS
from jaxconcepts.optim._setup import Setup
from tests.fisher.reference import assert_close, normal

GAUSSIAN = jc.likelihoods.gaussian(1.0)


def linear(w, x):
    return x @ w


def direction(structure, model, params, inputs, vector, damping, refreshes=1):
    """With the exact kind of matrix, and the inverse that gave it."""

    @jax.jit
    def refreshed(params, inputs, old):
        setup, own = Setup(model, GAUSSIAN, structure, None).bound(params, None), PRECONDITIONERS[structure]
        problem = setup.problem(params, (inputs, None), jax.random.key(0))
        matrix = own.updated(problem, None, 0.0)
        curvature = Curvature(matrix, own.inverted(problem, matrix, damping, old), 0, 0, 0)
        blocks = own.blocks(problem, curvature, tuple(vector), damping)
        return own.assembled(problem, curvature, [block.direction for block in blocks]), curvature.inverse

    inverse = None
    for _ in range(refreshes):
        found, inverse = refreshed(params, inputs, inverse)
    return found, inverse


def moments(rows):
    return np.float64(rows).T @ np.float64(rows) / len(rows)


def floored(factor, floor):
    return factor + floor * np.mean(np.diag(factor)) * np.eye(len(factor))


@pytest.mark.parametrize("structure", ["dense", "operator", "low_rank"])
def test_an_exact_structure_solves_the_damped_system(structure):
    inputs, vector = normal(4, 6), normal(6)
    found, _ = direction(structure, jnp.inner, normal(6), inputs, [vector], Damping(0.3))
    assert_close(found, np.linalg.solve(moments(inputs) + 0.3 * np.eye(6), vector), 1e-4)


def test_kfac_inverts_both_floored_factors_and_its_bias_undoes_the_mean_input():
    inputs, mixing = normal(30, 4) + 3, np.float64(normal(3, 3))
    params, vector = [normal(4, 3), normal(3)], [normal(4, 3, seed=1), normal(3, seed=1)]
    (weights, bias), _ = direction(
        "kfac", lambda p, x: (x @ p[0] + p[1][None]) @ mixing, params, inputs, vector, Damping(0.0)
    )
    mean, right = (
        np.float64(inputs).mean(0),
        np.linalg.inv(floored(mixing @ mixing.T, CONSTANTS.repeated_outputs_floor)),
    )
    covariance = floored(moments(inputs), CONSTANTS.repeated_floor) - np.outer(mean, mean)
    want = np.linalg.solve(covariance, vector[0] - np.outer(mean, vector[1])) @ right
    assert_close((weights, bias), (want, vector[1] @ right - mean @ want), 1e-3)


def test_a_wide_factor_of_low_rank_is_inverted_exactly_and_others_are_approached():
    vector, floor = normal(600, 1), CONSTANTS.repeated_floor + CONSTANTS.tail_floor
    few, decaying = normal(20, 600), normal(300, 600) / np.arange(1, 601, dtype="f")[None]
    for inputs, refreshes, tolerance in [(few, 2, 2e-3), (decaying, 2, 0.08)]:
        found, inverse = direction("kfac", linear, vector, inputs, [vector], Damping(0.0), refreshes)
        want = np.linalg.solve(floored(moments(inputs), floor), vector) / (
            1 + CONSTANTS.repeated_outputs_floor
        )
        assert isinstance(inverse[0].inputs, Deflation)
        assert np.linalg.norm(found[0] - want) < tolerance * np.linalg.norm(want)


def test_the_ekfac_spectrum_is_carried_over_into_the_new_eigenbasis():
    first, second = normal(9, 3) * np.float32([[3, 1, 0.3]]), normal(9, 3, seed=1) @ normal(3, 3)
    optimizer = jc.optim.scale_by_fisher(linear, GAUSSIAN, (first, None), structure="ekfac", damping=0)
    vector, update = normal(3, 1), jax.jit(optimizer.update)
    _, state = update(vector, optimizer.init(vector), vector, batch=(first, None))
    found, _ = update(vector, state, vector, batch=(second, None))
    # With one output the carried spectrum is the old matrix's diagonal in the new basis.
    assert_close(found, np.linalg.solve((moments(first) + moments(second)) / 2, vector), 1e-3)


def test_a_step_has_its_nats_and_no_singular_value_takes_it_over():
    left, right = (floored(moments(normal(80, 64, seed=seed)), 0.1) for seed in (0, 1))
    roots = [np.linalg.cholesky(factor) for factor in (left, right)]
    whitened = np.diag([10.0] + [2.0] * 63)
    gradient = roots[0] @ whitened @ roots[1].T
    natural = np.linalg.solve(left, gradient) @ np.linalg.inv(right)
    block = Block(
        jnp.float32(gradient[None]), jnp.float32(natural[None]), 0, Role(64, is_layer=True), is_matrix=True
    )
    step = _lengths.limited(block, jnp.full((64, 64), 1e3), jnp.array(4.0), jnp.array(0.5))[0][0]
    values = np.linalg.svd(roots[0].T @ step @ roots[1], compute_uv=False)
    assert_close(np.sum(values**2) / 2, 4 * 0.5**2 * CONSTANTS.nats, 1e-3)
    assert values[0] < 2 * values[-1]

"""The matrix interface against NumPy on each matrix's own dense form, and merging."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest

import jaxconcepts as jc
from tests.fisher.reference import assert_close, flat, normal, random_like

CATEGORICAL, GAUSSIAN = jc.likelihoods.categorical(), jc.likelihoods.gaussian()
STORED = ["dense", "diagonal", "kfac", "ekfac"]
IDS = np.random.default_rng(0).integers(4, size=(8, 2))
WEIGHTS = np.random.default_rng(1).uniform(0, 2, (8, 2))


def tied(params, ids):
    return jnp.tanh(params["table"][ids] @ params["mix"] + params["bias"][None, None]) @ params["table"].T


def linear(w, x):
    return x @ w


def tied_params():
    return {"table": normal(4, 3), "mix": normal(3, 3), "bias": normal(3)}


@functools.cache
def example(structure):
    matrix = getattr(jc.fisher, structure)(tied, CATEGORICAL, tied_params(), (IDS, None, WEIGHTS))
    return matrix, np.asarray(matrix.to_dense(), float)


@pytest.mark.parametrize("structure", [*STORED, "operator"])
def test_products_solves_and_eigenpairs(structure):
    (matrix, dense), vector = example(structure), random_like(tied_params())
    assert isinstance(matrix, jc.fisher.Matrix)
    assert_close(matrix.matvec(vector), dense @ flat(vector))
    assert_close(matrix.quadratic(vector), flat(vector) @ dense @ flat(vector))
    solution = jax.jit(lambda matrix: matrix.solve(vector, damping=0.1))(matrix)
    assert_close(solution, np.linalg.solve(dense + 0.1 * np.eye(24), flat(vector)), 1e-4)

    values, vectors = jc.fisher.eigenpairs(jax.random.key(0), matrix, 3)
    vectors = np.concatenate([leaf.reshape(3, -1) for leaf in jax.tree.leaves(vectors)], axis=1)
    assert_close(values, np.linalg.eigvalsh(dense)[:-4:-1])
    assert_close(vectors @ dense, values[:, None] * vectors, 1e-4)
    assert_close(vectors @ vectors.T, np.eye(3))


@pytest.mark.parametrize("structure", STORED)
def test_stored_interface(structure):
    matrix, dense = example(structure)
    damped = dense + 0.1 * np.eye(24)
    assert isinstance(matrix, jc.fisher.StoredMatrix)
    assert_close(matrix.diagonal(), np.diag(dense))
    assert_close(matrix.trace(), np.trace(dense))
    assert_close(np.sort(matrix.eigenvalues()), np.linalg.eigvalsh(dense))
    assert_close(matrix.logdet(damping=0.1), np.linalg.slogdet(damped)[1])
    draws = jax.vmap(lambda key: matrix.sample(key, damping=0.1))(jax.random.split(jax.random.key(0), 20_000))
    draws = np.concatenate([leaf.reshape(20_000, -1) for leaf in jax.tree.leaves(draws)], axis=1)
    assert_close(draws.T @ draws / 20_000, np.linalg.inv(damped), 0.04)


@pytest.mark.parametrize("structure", STORED)
def test_checkpoints_keep_a_matrix_whole(structure, tmp_path):
    matrix, dense = example(structure)
    blank = jax.tree.map(jnp.zeros_like, matrix)
    assert_close(
        flax.serialization.from_bytes(blank, flax.serialization.to_bytes(matrix)).to_dense(), dense, 0
    )
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "matrix", matrix)
        checkpointer.wait_until_finished()
        assert_close(checkpointer.restore(tmp_path / "matrix", blank).to_dense(), dense, 0)


@pytest.mark.parametrize("structure", [*STORED, "operator"])
def test_unequal_weighted_batches_merge_into_the_big_one(structure):
    batches = ((IDS[part], None, WEIGHTS[part]) for part in (slice(0, 3), slice(3, 6), slice(6, 8)))
    merged = jc.fisher.accumulate(structure, tied, CATEGORICAL, tied_params(), batches)
    assert_close(merged.to_dense(), example(structure)[1], 1e-4)
    assert_close(merged.num_observations, WEIGHTS.sum())


def test_accumulated_batches_get_draws_of_their_own():
    arguments = jc.fisher.diagonal, jnp.multiply, GAUSSIAN, 0.0, [(np.ones(1), None)] * 400
    assert_close(jc.fisher.accumulate(*arguments, kind="sampled", key=jax.random.key(0)).trace(), 1, 0.25)


def test_merge_refuses_what_does_not_belong_together():
    with pytest.raises(ValueError, match="one structure, got Dense and Diagonal"):
        jc.fisher.merge(example("dense")[0], example("diagonal")[0])
    a, b = example("ekfac")[0], jc.fisher.ekfac(tied, CATEGORICAL, tied_params(), (IDS[::-1], None, WEIGHTS))
    with pytest.raises(ValueError, match="same `basis=`"):
        jc.fisher.merge(a, b)
    assert np.isnan(jax.jit(jc.fisher.merge)(a, b).trace())
    with pytest.raises(ValueError, match="basis must come from the same model"):
        jc.fisher.ekfac(linear, GAUSSIAN, np.ones((2, 2)), (np.ones((3, 2)), None), basis=a)


def test_wrong_vectors_and_damping_are_refused():
    matrix = example("kfac")[0]
    with pytest.raises(ValueError, match=r"vector\['bias'\] must have the shape it has in params, \(3,\)"):
        matrix.matvec(tied_params() | {"bias": np.ones((3, 1))})
    with pytest.raises(ValueError, match="damping must be in"):
        matrix.solve(tied_params(), damping=-1.0)


@pytest.mark.parametrize("scale", [0, 1e-25, 1e25])
def test_conjugate_gradients_at_any_scale(scale):
    matrix = jc.fisher.operator(linear, GAUSSIAN, np.zeros(2), ([[2, 0], [0, 4]], None))
    assert_close(matrix.solve(scale * np.array([2.0, 8]), damping=0), [scale, scale])


def test_unconverged_solve_is_nan():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        solution = example("operator")[0].solve(tied_params(), damping=1e-3, max_steps=2)
    assert np.isnan(flat(solution)).all()


def test_singular_dense_matrix_takes_any_positive_damping():
    matrix, dense = example("dense")
    assert np.isfinite(matrix.logdet(damping=1e-12))
    solution = matrix.solve(matrix.matvec(tied_params()), damping=1e-12)
    assert np.isfinite(flat(solution)).all()
    assert np.linalg.eigvalsh(dense).min() < 1e-6


@pytest.mark.parametrize(("inputs", "want"), [(np.eye(30), [1 / 30] * 4), (np.eye(30)[:1], [1, 1, 0, 0])])
def test_lanczos_finds_repeated_and_zero_eigenvalues(inputs, want):
    matrix = jc.fisher.operator(linear, GAUSSIAN, np.zeros((30, 2)), (inputs, None))
    values, vectors = jc.fisher.eigenpairs(jax.random.key(0), matrix, 4)
    assert_close(values, want)
    assert_close(np.einsum("aij,bij->ab", vectors, vectors), np.eye(4))

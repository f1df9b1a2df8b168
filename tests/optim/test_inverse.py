"""The inverse roots of the natural gradient's factors are as good as Cholesky's."""

import jax
import numpy as np
import pytest

from jaxconcepts.matrices import inverse_roots
from jaxconcepts.matrices._inverse import root_of


def test_ill_conditioned_factors_of_mixed_sizes():
    rng, factors = np.random.default_rng(0), []
    for blocks, size in [(1, 1), (3, 7), (2, 33), (1, 300)]:
        rows = rng.normal(size=(blocks, 4, size)) + 3
        factors.append(np.float32(rows.mT @ rows / 40 + 0.02 * np.eye(size)))
    *inverses, reciprocals = jax.jit(inverse_roots)([*factors, np.float32([[4, 16]])])

    np.testing.assert_allclose(reciprocals, [[0.5, 0.25]])
    for factor, inverse in zip(factors, inverses, strict=True):
        # Whitened, so that the stiff directions count as much as the soft ones.
        root = np.linalg.cholesky(np.float64(factor))
        whitened = root.mT @ np.float64(inverse).mT @ np.float64(inverse) @ root
        np.testing.assert_allclose(np.linalg.eigvalsh(whitened), 1, atol=2e-3)


@pytest.mark.parametrize("size", [5, 131])
def test_a_root_is_backward_stable_and_nan_if_there_is_none(size):
    """Woodbury's identity needs that of a matrix whose condition is near what float32 can hold."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    matrix = np.float32(basis * np.geomspace(1, 1e-6, size) @ basis.T)
    root = np.float64(root_of(matrix))
    assert not np.triu(root, 1).any()
    np.testing.assert_allclose(root @ root.T, matrix, atol=1e-6 * matrix.max(), rtol=0)
    assert np.isnan(root_of(matrix - np.eye(size, dtype="f") / 100)).any()


def test_an_accelerator_gets_cholesky_and_no_sequential_loop(monkeypatch):
    factors = [np.float32([[[4, 2], [2, 5]]])]
    monkeypatch.setattr("jaxconcepts.matrices._inverse.on_cpu", lambda: False)
    program = str(jax.make_jaxpr(lambda factors: inverse_roots(factors))(factors))
    assert "cholesky" in program and "scan" not in program and "while" not in program
    np.testing.assert_allclose(inverse_roots(factors)[0], [[[0.5, 0], [-0.25, 0.5]]], atol=1e-6)

"""The natural gradient's own inverse is as good as a Cholesky solve."""

import jax
import numpy as np

from jaxconcepts.matrices import invert_all


def test_ill_conditioned_factors_of_mixed_sizes():
    rng, factors = np.random.default_rng(0), []
    for blocks, size in [(1, 1), (3, 7), (2, 33), (1, 300)]:
        rows = rng.normal(size=(blocks, 4, size)) + 3
        factors.append(np.float32(rows.mT @ rows / 40 + 0.02 * np.eye(size)))
    *inverses, reciprocals = jax.jit(invert_all)([*factors, np.float32([[2, 4]])])

    np.testing.assert_allclose(reciprocals, [[0.5, 0.25]])
    for factor, inverse in zip(factors, inverses, strict=True):
        # Whitened, so that the stiff directions count as much as the soft ones.
        root = np.linalg.cholesky(np.float64(factor))
        whitened = root.mT @ np.float64(inverse) @ root
        np.testing.assert_allclose(np.linalg.eigvalsh(whitened), 1, atol=2e-3)

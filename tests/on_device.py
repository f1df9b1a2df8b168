"""Every public function gives on an accelerator what it gives on the CPU. `make accelerator` runs this.

Without an accelerator, the CPU runs the chunk sizes and factorisations that one would get.
"""

import jax
import pytest

from tests.test_public_functions import TABLE, X, assert_close


@pytest.mark.parametrize("name", TABLE)
def test_the_accelerator_agrees_with_the_cpu(name, monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(TABLE[name])(X)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_close(jax.jit(TABLE[name])(X), want, 1e-3)

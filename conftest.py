"""Settings and fixtures for the tests and the doctests."""

import gc
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.compiler import OPTIONS

os.environ.setdefault(
    "XLA_FLAGS", " ".join(f"--{name}={str(quick).lower()}" for name, (quick, _) in OPTIONS.items())
)
gc.set_threshold(50_000)  # Tracing makes many objects and few cycles.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_traceback_in_locations_limit", 0)  # They only serve profilers, and slow lowering.
jax.config.update("jax_enable_compilation_cache", False)  # Even without a folder, it hashes every program.
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 8)))


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jc=jc)


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of live programs would exhaust the 65,530 memory maps that Linux allows a process."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if not maps.exists() or maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def third_party_broadcasting():
    """Flax's and Equinox's layers promote ranks, as users' models and the manual's examples may."""
    with jax.numpy_rank_promotion("allow"):
        yield

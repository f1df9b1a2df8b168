import jax
import pytest


@pytest.fixture
def third_party_broadcasting():
    """Flax and Equinox promote ranks inside their layers."""
    with jax.numpy_rank_promotion("allow"):
        yield

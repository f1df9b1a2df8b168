"""One public function beside its peer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Case(NamedTuple):
    """Two functions of the same arrays."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    args: tuple[Any, ...]
    peer_name: str = "formula"
    agree: bool = True
    """Whether both give the same numbers, which is then checked."""
    gradient: bool = False
    """Whether to time the gradient in the first argument too."""
    jits: bool = True


def normal(*shape: int, seed: int = 0) -> jax.Array:
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape).astype("f"))


def labels(size: int, classes: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(0, classes, size, "i"))

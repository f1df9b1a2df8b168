"""The matrix of more data than one batch, and what a matrix knows of the data behind it."""

import functools
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, check_like, compiled, divide, refuse_if

M = TypeVar("M")

Assumptions: TypeAlias = dict[str, None] | None
"""What was assumed to make a matrix, as keys, which `jit` holds fixed and every checkpoint format keeps."""

UNIT_DISPERSION = "unit dispersion"
"""The likelihood left its noise open, as `gaussian()` does, and 1 was used."""


def merge(a: M, b: M) -> M:
    """The matrix that the batches behind `a` and `b` would give together.

    Both must have one structure, with a method `merged`, and results of `ekfac` one `basis=`.

    Examples:
        >>> def of(inputs):
        ...     return jc.fisher.diagonal(jnp.multiply, jc.likelihoods.gaussian(), 0.0, (inputs, None))
        >>> merged = jc.matrices.merge(of([1.0, 1.0, 1.0]), of([3.0]))
        >>> print(merged.diagonal(), merged.num_observations)
        3.0 4.0
    """
    if type(a) is not type(b):
        raise ValueError(
            f"a and b must be matrices of one structure, got {type(a).__name__} and {type(b).__name__}"
        )
    if not hasattr(a, "merged"):
        raise ValueError(f"a and b must have a method `merged`, got {type(a).__name__}")
    observations_of(a), observations_of(b)
    return a.merged(b)


def observations_of(matrix: Any) -> Array:
    """`num_observations`, for a use that needs there to be one number."""
    refuse_if(
        jnp.isnan(matrix.num_observations),
        "matrix must have one number of observations, got NaN: either its heads' total weights differ, and "
        "`pool_heads=True` adds their total information instead of their means, or a weight is negative or "
        "NaN",
    )
    return matrix.num_observations


def shares(a: Any, b: Any) -> tuple[Array, Array, Array]:
    """Each matrix's share of their observations, and the number of those."""
    total = a.num_observations + b.num_observations
    return *divide((a.num_observations, b.num_observations), total), total


def joint_assumptions(a: Any, b: Any) -> Assumptions:
    return ((a.assumed or {}) | (b.assumed or {})) or None


def weighted_mean(a: Any, b: Any) -> Any:
    """`merged` for a structure whose every array is a mean over the observations."""
    a, b = (each._replace(assumed=joint_assumptions(a, b)) for each in (a, b))
    check_like("b", b, "a", a)
    return _weighted_mean(a, b)


def with_stored_assumptions(template: Any, stored: dict[str, Any]) -> Any:
    """For `upgrade`: a template that assumes whatever the checkpoint or the template itself does."""
    return template._replace(
        assumed=joint_assumptions(template, template._replace(assumed=stored.get("assumed")))
    )


@compiled()
def differ(a: Any, b: Any) -> Array:
    unequal = jax.tree.map(lambda x, y: ~jnp.array_equal(x, y, equal_nan=True), a, b)
    return functools.reduce(jnp.logical_or, jax.tree.leaves(unequal), jnp.array(False))


@compiled()
def _weighted_mean(a: Any, b: Any) -> Any:
    first, second, total = shares(a, b)
    return jax.tree.map(lambda x, y: first * x + second * y, a, b)._replace(num_observations=total)

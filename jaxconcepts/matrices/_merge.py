"""The matrix of more data than one batch, and what a matrix knows of the data behind it."""

import functools
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import Array, check_like, compiled, divide, is_concrete, refuse_if

M = TypeVar("M")

Assumptions: TypeAlias = dict[str, None] | None
"""What was assumed to make a matrix, as keys, which `jit` holds fixed and every checkpoint format keeps."""

UNIT_DISPERSION = "unit dispersion"
"""The likelihood left its noise open, as `gaussian()` does, and 1 was used."""
CLASSES = "classes"
"""The outputs of a head are the logits of one label."""
INDEPENDENT_LABELS = "independent labels"
"""Each output of a head is the logit of a yes or no."""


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
    _check_count(a)
    _check_count(b)
    return a.merged(b)


def total_count(matrix: Any, count: Any = None) -> Array:
    """The n, by default `num_observations`, that makes `nF` the information in the data."""
    if UNIT_DISPERSION in (getattr(matrix, "assumed", None) or {}):
        raise ValueError(
            "matrix must come from a likelihood that knows its noise, got one that took it to be 1; give "
            "it, as in `gaussian(std)`, or let `inference.maximum_likelihood` or `inference.posterior` "
            "estimate it"
        )
    _check_count(matrix)
    return matrix.num_observations if count is None else count + 0 * matrix.num_observations


def _check_count(matrix: Any) -> None:
    refuse_if(
        is_concrete(count := matrix.num_observations) and np.isnan(np.asarray(count)),
        "matrix must have one number of observations, got NaN: either its heads' total weights differ, and "
        "`pool_heads=True` adds their total information instead of their means, or a weight is negative or "
        "NaN",
    )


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

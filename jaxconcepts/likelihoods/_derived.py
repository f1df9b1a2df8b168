"""What the library needs of any likelihood, from whichever methods it has."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxconcepts._core import Array, PyTree, Shape, align, observation_shape
from jaxconcepts._core.numerics import nonzero

_PARTS = "since it may be given any part of a batch, it cannot hold an array with a row for each example"


def is_likelihood(node: Any) -> bool:
    return hasattr(node, "nll") and not isinstance(node, type)


def has_unknown_dispersion(likelihood: Any) -> bool:
    return getattr(likelihood, "unknown_dispersion", False)


def fields_per_example(likelihood: Any, outputs_shape: Shape) -> dict[str, Array]:
    """Its arrays with a row for each example, which must be cut into chunks along with the batch."""
    return likelihood.per_example(outputs_shape) if hasattr(likelihood, "per_example") else {}


def with_fields(likelihood: Any, fields: dict[str, Any]) -> Any:
    """The likelihood with a chunk's part of `fields_per_example`."""
    return dataclasses.replace(likelihood, **fields) if fields else likelihood


def losses_of(likelihood: Any, outputs: Array, targets: PyTree) -> Array:
    """`nll`, checked to give one loss an observation."""
    losses, shape = likelihood.nll(outputs, targets), observation_shape(outputs.shape)
    if losses.shape != shape:
        raise ValueError(
            f"likelihood.nll must give one loss an observation, {shape} for outputs of shape "
            f"{outputs.shape}, got {losses.shape}; {_PARTS}"
        )
    return losses


def loss_gradient(likelihood: Any, outputs: Array, targets: PyTree) -> Array:
    """Each observation's gradient in its outputs."""
    losses, pullback = jax.vjp(lambda outputs: losses_of(likelihood, outputs, targets), outputs)
    (gradient,) = pullback(jnp.ones_like(losses))
    # A wrong target has a NaN loss but a clean gradient, which must not pass for a result.
    return jnp.where(align(jnp.isnan(losses), gradient.ndim), jnp.nan, gradient)


def sample_of(likelihood: Any, key: Array, outputs: Array) -> PyTree:
    """Targets that are data: they have no slope in the outputs."""
    sample = _method(likelihood, "sample", "to draw targets for kind='sampled' and the optimizers")
    return jax.lax.stop_gradient(sample(key, jax.lax.stop_gradient(outputs)))


def has_exact_fisher(likelihood: Any) -> bool:
    return hasattr(likelihood, "fisher_matvec") or hasattr(likelihood, "kl")


def fisher_matvec_of(likelihood: Any, outputs: Array, vector: Array) -> Array:
    """`F·vector` in closed form, or as the curvature of `kl` where its arguments meet."""
    if hasattr(likelihood, "fisher_matvec"):
        return _shaped(outputs.shape, likelihood.fisher_matvec(outputs, vector))
    kl = _method(likelihood, "kl", "for the exact Fisher; with only `sample`, use kind='sampled'")

    def divergence(other: Array) -> Array:
        return _shaped(observation_shape(outputs.shape), kl(outputs, other)).sum()

    return jax.jvp(jax.grad(divergence), (outputs,), (vector + jnp.zeros_like(outputs),))[1]


def fisher_sqrt_matvec_of(likelihood: Any, outputs: Array, vector: Array) -> Array:
    """`S·vector`, where `S Sᵀ = F`, in closed form or from each observation's own small matrix."""
    if hasattr(likelihood, "fisher_sqrt_matvec"):
        return _shaped(outputs.shape, likelihood.fisher_sqrt_matvec(outputs, vector))
    width = outputs.shape[-1] if outputs.ndim > 1 else 1

    def column(unit: Array) -> Array:
        return fisher_matvec_of(likelihood, outputs, jnp.broadcast_to(unit, outputs.shape)).reshape(-1, width)

    matrices = jax.vmap(column, out_axes=2)(jnp.eye(width, dtype=outputs.dtype))
    return jnp.einsum("nij,nj->ni", jax.vmap(_root)(matrices), vector.reshape(-1, width)).reshape(
        outputs.shape
    )


def _root(matrix: Array) -> Array:
    """A square root of a semidefinite matrix, as `F V (VᵀF V)^-½` for a basis `V` of its range.

    Holding `V` fixed keeps the derivative finite at repeated eigenvalues.
    """
    scale = jnp.sqrt(nonzero(jnp.abs(jnp.diag(jax.lax.stop_gradient(matrix)))))
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(matrix) / jnp.outer(scale, scale))
    null = values <= 8 * jnp.finfo(values.dtype).eps * values[-1]
    basis = jnp.where(null[None], 0, vectors) / scale[:, None]
    lower = jnp.linalg.cholesky(basis.T @ matrix @ basis + jnp.diag(null.astype(values.dtype)))
    return solve_triangular(lower, basis.T @ matrix, lower=True).T


def _shaped(shape: Shape, result: Array) -> Array:
    if result.shape != shape:
        raise ValueError(f"likelihood must give results of shape {shape}, got {result.shape}; {_PARTS}")
    return result


def _method(likelihood: Any, name: str, purpose: str) -> Callable[..., Any]:
    if not hasattr(likelihood, name):
        raise ValueError(
            f"likelihood must have a method `{name}` {purpose}, got a {type(likelihood).__name__}"
        )
    return getattr(likelihood, name)

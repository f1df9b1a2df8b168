"""The likelihood of a class label."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxconcepts import information, losses
from jaxconcepts._core import (
    Array,
    ArrayLike,
    as_float,
    classes_last,
    compiled,
    nan_unless,
    same_shape,
    simplex,
)
from jaxconcepts.likelihoods._parameters import Family


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical(Family):
    """The `Likelihood` that `categorical` returns."""

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        return losses.softmax_cross_entropy(outputs, targets)

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        shifted = _shift(as_float("outputs", outputs))
        # The default mode's noise is too short-tailed to draw a class rarer than 1e-7.
        labels = jax.random.categorical(key, shifted.logits, mode="high")
        return jnp.where((shifted.valid & ~shifted.empty)[..., 0], labels, -1)

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        return information.kl_from_logits(*same_shape(outputs_p=outputs_p, outputs_q=outputs_q))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        p, _, vector = _operands(outputs, vector)
        return p * simplex.centered(p, vector)

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        p, log_p, vector = _operands(outputs, vector)
        return simplex.balanced(p, jnp.exp(log_p / 2) * vector)  # S = diag(√p) − p √pᵀ

    def past_null_direction(self, outputs: Array, vector: Array) -> Array:
        """From C − 1 coordinates to C, so that `S` of the C − 1 unit vectors is a square root too.

        It is the reflection that takes the last axis to `√p`, less the part along `√p`, which `S` removes.
        """
        roots = jnp.exp(simplex.softmax(_shift(outputs).logits)[1] / 2)
        last = -jnp.sum(roots[..., :-1] * vector, -1, keepdims=True) / (1 + roots[..., -1:])
        return jnp.concatenate([vector, last], -1)


def categorical() -> Categorical:
    """One of C classes, from logits of shape `(..., C)`.

    Targets are integer labels of shape `(...)`, or probabilities shaped like the logits. With
    `p = softmax(logits)` the loss is `−log p[y]`, and the Fisher is `diag(p) − p pᵀ`.

    Examples:
        >>> print(jc.likelihoods.categorical().fisher_matvec([[0.0, 0.0]], [[1.0, 0.0]]))
        [[ 0.25 -0.25]]
    """
    return Categorical()


def _shift(outputs: Array) -> simplex.Shifted:
    return simplex.shift(classes_last("outputs", outputs, -1))


def _operands(outputs: ArrayLike, vector: ArrayLike) -> tuple[Array, Array, Array]:
    """`p`, `log p` and the vector, which is made NaN in wrong rows and 0 along masked classes."""
    outputs, vector = same_shape(outputs=outputs, vector=vector)
    shifted = _shift(outputs)
    vector = nan_unless(shifted.valid, jnp.where(outputs == -jnp.inf, 0, vector))
    return *simplex.softmax(shifted.logits), vector

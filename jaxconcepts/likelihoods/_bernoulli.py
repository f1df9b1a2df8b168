"""The likelihood of yes or no."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxconcepts import information, losses
from jaxconcepts._core import Array, ArrayLike, as_float, compiled, nan_unless, same_shape
from jaxconcepts._core.numerics import sigmoid, softplus
from jaxconcepts.likelihoods._parameters import Family
from jaxconcepts.likelihoods._protocol import per_observation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bernoulli(Family):
    """The `Likelihood` that `bernoulli` returns."""

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        return per_observation(losses.sigmoid_binary_cross_entropy(outputs, targets))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        outputs = as_float("outputs", outputs)
        # Drawing the rarer outcome keeps a chance that 1 − p would round away.
        rare = jax.random.bernoulli(key, sigmoid(-jnp.abs(outputs)), mode="high")
        return nan_unless(~jnp.isnan(outputs), (rare != (outputs > 0)).astype(outputs.dtype))

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        return per_observation(bernoulli_kl(*same_shape(outputs_p=outputs_p, outputs_q=outputs_q)))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return sigmoid(outputs) * sigmoid(-outputs) * vector

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(-(softplus(outputs) + softplus(-outputs)) / 2) * vector


def bernoulli() -> Bernoulli:
    """Independent yes-or-no targets, from logits of the same shape.

    With `p = σ(logit)` the loss is `−y log p − (1 − y) log(1 − p)`, and the Fisher is `p(1 − p)`.

    Examples:
        >>> print(f"{jc.likelihoods.bernoulli().fisher_matvec([30.0], [1.0])[0]:.4e}")
        9.3576e-14
    """
    return Bernoulli()


def bernoulli_kl(logits_p: Array, logits_q: Array) -> Array:
    """The divergence of each pair of logits."""
    return information.kl_from_logits(*(jnp.stack([jnp.zeros_like(z), z], -1) for z in (logits_p, logits_q)))

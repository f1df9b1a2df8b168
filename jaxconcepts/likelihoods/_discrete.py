"""Likelihoods of labels and counts."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.special import gammaln

from jaxconcepts import _simplex, information, losses
from jaxconcepts._arguments import classes_last, nan_unless, only_valid, same_shape
from jaxconcepts._checks import as_float
from jaxconcepts._compile import compiled
from jaxconcepts._numerics import finite_part, phi, refined, sigmoid, softplus, times
from jaxconcepts._types import Array, ArrayLike
from jaxconcepts.likelihoods._protocol import per_observation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical:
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
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        shifted = _shift(outputs)
        p, _ = _simplex.softmax(shifted.logits)
        vector = jnp.where(outputs == -jnp.inf, 0, vector)
        return p * _simplex.centered(p, vector) * nan_unless(shifted.valid, jnp.ones_like(shifted.peak))

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        shifted = _shift(outputs)
        p, log_p = _simplex.softmax(shifted.logits)
        root = nan_unless(shifted.valid, jnp.exp(log_p / 2))
        return _simplex.balanced(p, root * vector)


def categorical() -> Categorical:
    """One of C classes, from logits of shape `(..., C)`.

    Targets are integer labels of shape `(...)`, or probabilities shaped like the logits. With
    `p = softmax(logits)` the loss is `−log p[y]`, and the Fisher is `diag(p) − p pᵀ`.

    Examples:
        >>> print(jc.likelihoods.categorical().fisher_matvec([[0.0, 0.0]], [[1.0, 0.0]]))
        [[ 0.25 -0.25]]
    """
    return Categorical()


def _shift(outputs: Array) -> _simplex.Shifted:
    return _simplex.shift(classes_last("outputs", outputs, -1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bernoulli:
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
        both = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(
            information.kl_from_logits(*(jnp.stack([jnp.zeros_like(z), z], -1) for z in both))
        )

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson:
    """The `Likelihood` that `poisson` returns."""

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        valid = (targets >= 0) & (targets < jnp.inf) & ~jnp.isnan(outputs)
        return per_observation(only_valid(_poisson_nll, valid, outputs, targets))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        rate = jnp.exp(as_float("outputs", outputs))
        return nan_unless(jnp.isfinite(rate), jax.random.poisson(key, finite_part(rate)).astype(rate.dtype))

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        a, b = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(jnp.exp(a) * phi(b - a))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(outputs) * vector

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return jnp.exp(outputs / 2) * vector


def poisson() -> Poisson:
    """Independent counts, from log rates of the same shape.

    With `λ = exp(output)` the loss is `λ − y log λ + log y!`, and the Fisher is `λ`.
    Counts need not be whole numbers.

    Examples:
        >>> print(jc.likelihoods.poisson().nll([0.0, 0.0], [0, -1]))
        [ 1. nan]
    """
    return Poisson()


def _poisson_nll(log_rate: Array, count: Array) -> Array:
    overflows = jnp.isinf(jnp.exp(log_rate))
    log_rate = jnp.where(overflows, 0, log_rate)
    rate = jnp.exp(log_rate)
    plain = rate - times(count, log_rate) + jnp.where(count == 0, 0, gammaln(count + 1))
    # The three terms grow as y log y and cancel down to log y. Stirling's series cancels them on paper.
    u = jnp.where(
        jnp.abs(rate - count) < count / 2, jnp.log1p((rate - count) / count), log_rate - jnp.log(count)
    )
    series = (
        jnp.polyval(jnp.array([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], count.dtype), count**-2)
        / count
    )
    stirling = count * phi(u) + (math.log(2 * math.pi) + jnp.log(count)) / 2 + series
    large = count >= (3 if count.dtype == jnp.float32 else 20)
    return jnp.where(overflows, jnp.inf, refined(plain, stop_gradient(jnp.where(large, stirling, plain))))

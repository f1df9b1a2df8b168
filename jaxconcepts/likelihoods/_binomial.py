"""The likelihood of a number of successes."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    as_float,
    compiled,
    nan_unless,
    not_negative,
    only_valid,
    same_shape,
)
from jaxconcepts._core.numerics import log, refined, sigmoid, softplus_both_ways, times
from jaxconcepts.likelihoods._bernoulli import Bernoulli, bernoulli_kl
from jaxconcepts.likelihoods._parameters import Family, checked_field, like_outputs
from jaxconcepts.likelihoods._protocol import per_observation
from jaxconcepts.likelihoods._sampling import draw, poisson_counts, skewed_normal
from jaxconcepts.likelihoods._stirling import least_poisson_nll, log_factorial, poisson_nll


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Binomial(Family):
    """The `Likelihood` that `binomial` returns."""

    trials: ArrayLike

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        trials = self._trials(outputs)
        valid = (targets >= 0) & (targets <= trials) & ~jnp.isnan(outputs)
        return per_observation(only_valid(_nll, valid, outputs, targets, trials))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        outputs = as_float("outputs", outputs)
        trials = self._trials(outputs)
        # Counting the rarer outcome keeps a chance that 1 − p would round away.
        rare = _successes(key, sigmoid(-jnp.abs(outputs)), trials)
        return jax.lax.stop_gradient(jnp.where(outputs > 0, trials - rare, rare))

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        p, q = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(times(self._trials(p), bernoulli_kl(p, q)))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        once = Bernoulli().fisher_matvec(outputs, vector)
        return self._trials(once) * once

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        once = Bernoulli().fisher_sqrt_matvec(outputs, vector)
        return jnp.sqrt(self._trials(once)) * once

    def _trials(self, outputs: Array) -> Array:
        return like_outputs("trials", self.trials, outputs, not_negative).astype(outputs.dtype)


def binomial(trials: ArrayLike) -> Binomial:
    """Independent counts of successes in `n` trials, from logits of the same shape.

    With `p = σ(logit)` the loss is `−y log p − (n − y) log(1 − p) − log C(n, y)`, and the Fisher is
    `n·p(1 − p)`. A row is one observation, however many trials it has, which is what robust errors need.

    Args:
        trials: `n`: a scalar, or an array laid out as the `std` of `gaussian` is.

    Examples:
        >>> print(jc.likelihoods.binomial([4, 10]).fisher_matvec([0.0, 0.0], [1.0, 1.0]))
        [1.  2.5]
    """
    return Binomial(checked_field("trials", trials, not_negative))


def _nll(logit: Array, y: Array, n: Array) -> Array:
    log_q, log_p = (-each for each in softplus_both_ways(logit))
    all_alike = -times(y, log_p) - times(n - y, log_q)
    plain = all_alike + log_factorial(y) + log_factorial(n - y) - log_factorial(n)
    # Successes and failures are two Poisson counts, given their sum. That form has no terms of size n.
    successes = poisson_nll(n * sigmoid(logit), log(n) + log_p, y)
    failures = poisson_nll(n * sigmoid(-logit), log(n) + log_q, n - y)
    accurate = jnp.where((y == 0) | (y == n), all_alike, successes + failures - least_poisson_nll(n))
    return refined(plain, accurate)


def _successes(key: Array, chance: Array, trials: Array) -> Array:
    # JAX's sampler rounds terms as large as the trials. Past 1% of error in them, a limit law is nearer.
    few = trials * jnp.finfo(chance.dtype).eps < 0.01
    mean, keys = trials * chance, jax.random.split(key, 3)

    def sampler(key: Array, chance: Array, trials: Array) -> Array:
        return jax.random.binomial(key, trials, chance, dtype=chance.dtype)

    exact = draw(sampler, keys[0], chance, jnp.where(few, trials, 0))
    normal = skewed_normal(keys[1], mean, mean * (1 - chance), 1 - 2 * chance)
    many = jnp.where(mean < 100, poisson_counts(keys[2], mean), normal)
    return nan_unless(~jnp.isnan(mean), jnp.where(few, exact, many))

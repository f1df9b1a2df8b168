"""Likelihoods of real numbers."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxconcepts import information, losses
from jaxconcepts._core import Array, ArrayLike, as_float, check_flag, compiled, only_valid, same_shape
from jaxconcepts._core.numerics import standardize
from jaxconcepts.likelihoods._parameters import Family, checked_field, like_outputs
from jaxconcepts.likelihoods._protocol import per_observation
from jaxconcepts.likelihoods._stirling import LOG_ROOT_TWO_PI


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian(Family):
    """The `Likelihood` that `gaussian` returns."""

    std: ArrayLike | None = None
    dispersion_estimator: ClassVar[str] = "least_squares"
    is_relative: ClassVar[bool] = False

    @property
    def unknown_dispersion(self) -> bool:
        return self.std is None

    def with_dispersion(self, dispersion: Any) -> "Gaussian":
        """The likelihood with the variance `dispersion`."""
        return Gaussian(checked_field("dispersion", dispersion) ** 0.5)

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        return per_observation(
            self._half_square(targets - outputs) + jnp.log(self._std(outputs)) + LOG_ROOT_TWO_PI
        )

    @compiled()
    def deviance(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        """Twice the loss above its least value, for each observation."""
        outputs, targets = same_shape(outputs=outputs, targets=targets)
        return per_observation(2 * self._half_square(targets - outputs))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        outputs = as_float("outputs", outputs)
        return outputs + self._std(outputs) * jax.random.normal(key, outputs.shape, outputs.dtype)

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        outputs_p, outputs_q = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(self._half_square(outputs_p - outputs_q))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        return self.fisher_sqrt_matvec(outputs, self.fisher_sqrt_matvec(outputs, vector))

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        return vector / self._std(outputs)

    def _std(self, outputs: Array) -> Array:
        return like_outputs("std", self.std, outputs)

    def _half_square(self, residual: Array) -> Array:
        finite = jnp.isfinite(residual)  # Kept out of the division, where it would spoil the slope in `std`.
        scaled = jnp.where(finite, jnp.where(finite, residual, 0) / self._std(residual), residual)
        return losses.squared_error(scaled, 0.0) / 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeGaussian(Gaussian):
    """The `Likelihood` that `gaussian` returns for a `std` that is known up to a factor."""

    is_relative: ClassVar[bool] = True

    @property
    def unknown_dispersion(self) -> bool:
        return True

    def with_dispersion(self, dispersion: Any) -> Gaussian:
        """The likelihood with the variance `dispersion·std²`."""
        return Gaussian(self.std * checked_field("dispersion", dispersion) ** 0.5)


def gaussian(std: ArrayLike | None = None, *, relative: bool = False) -> Gaussian:
    """Independent real targets, from means of the same shape.

    The loss is `(y − μ)²/(2σ²) + log(σ√(2π))`, and the Fisher is `1/σ²`.

    Args:
        std: `σ`. A scalar serves all. For `(B, D)` means, `(D,)` gives one to each column, `(B,)` or `(B, 1)`
            one to each example, and `(B, D)` one to each entry; if B is D, a vector is the columns'. With
            `None`, losses and matrices use 1, and `inference.maximum_likelihood` estimates it.
        relative: Whether `std` is known only up to a common factor, as in weighted least squares. Losses and
            matrices take that factor to be 1, and a fit estimates its square as the dispersion.

    Examples:
        >>> print(jc.likelihoods.gaussian(std=0.5).kl([0.0, 0.0], [1.0, 2.0]))
        [2. 8.]
    """
    check_flag("relative", relative)
    return (
        Gaussian() if std is None else (RelativeGaussian if relative else Gaussian)(checked_field("std", std))
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeteroscedasticGaussian(Family):
    """The `Likelihood` that `heteroscedastic_gaussian` returns."""

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        def loss(residual: Array, log_std: Array) -> Array:
            return standardize(residual, log_std) ** 2 / 2 + log_std + LOG_ROOT_TWO_PI

        mean, log_std = _halves("outputs", outputs)
        mean, targets = same_shape(means=mean, targets=targets)
        residual = targets - mean
        return only_valid(loss, jnp.isfinite(residual) & jnp.isfinite(log_std), residual, log_std).sum(-1)

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        mean, log_std = _halves("outputs", outputs)
        return mean + jnp.exp(log_std) * jax.random.normal(key, mean.shape, mean.dtype)

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        p, q = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return information.gaussian_kl(*_halves("outputs_p", p), *_halves("outputs_q", q)).sum(-1)

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        return _scale(outputs, vector, power=1)

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        return _scale(outputs, vector, power=0.5)


def heteroscedastic_gaussian() -> HeteroscedasticGaussian:
    """Real targets of shape `(..., D)`, from outputs of shape `(..., 2D)`: D means, then D log stds.

    The loss is `(y − μ)²/(2σ²) + log(σ√(2π))`. The Fisher is diagonal: `1/σ²` for a mean, 2 for a log std.

    Examples:
        >>> print(jc.likelihoods.heteroscedastic_gaussian().fisher_matvec([[5.0, 0.0]], [[1.0, 1.0]]))
        [[1. 2.]]
    """
    return HeteroscedasticGaussian()


def _halves(name: str, outputs: ArrayLike) -> list[Array]:
    outputs = as_float(name, outputs)
    if not outputs.ndim or outputs.shape[-1] % 2:
        raise ValueError(f"{name} must have the shape (..., 2D), means then log stds, got {outputs.shape}")
    return jnp.split(outputs, 2, axis=-1)


def _scale(outputs: ArrayLike, vector: ArrayLike, power: float) -> Array:
    """A power of the diagonal Fisher times `vector`."""
    outputs, vector = same_shape(outputs=outputs, vector=vector)
    (_, log_std), (along_mean, along_log_std) = _halves("outputs", outputs), _halves("vector", vector)
    return jnp.concatenate([standardize(along_mean, 2 * power * log_std), 2**power * along_log_std], axis=-1)

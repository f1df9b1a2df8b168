"""A likelihood from another library's distribution."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, Shape, as_arrays, as_float, observation_shape


@dataclasses.dataclass(frozen=True)
class FromDistribution:
    """The `Likelihood` that `from_distribution` returns."""

    make: Callable[[Array], Any]
    holds_user_code: ClassVar[bool] = True

    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        distribution, shape = self._of(outputs)
        observed = jnp.asarray(as_arrays(targets))
        expected = (*distribution.batch_shape, *distribution.event_shape)
        if observed.shape != expected:
            raise ValueError(f"targets must have the distribution's shape {expected}, got {observed.shape}")
        return -_summed(distribution.log_prob(observed), shape)

    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        sample = self._of(outputs)[0].sample
        return sample(seed=key) if "seed" in inspect.signature(sample).parameters else sample(key)

    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        (p, shape), (q, _) = self._of(outputs_p), self._of(outputs_q)
        # NumPyro has a function where the others have a method.
        owner: Any = type(p) if hasattr(p, "kl_divergence") else sys.modules.get("numpyro.distributions")
        try:
            return _summed(owner.kl_divergence(p, q), shape)
        except (AttributeError, NotImplementedError) as error:
            raise ValueError(
                f"likelihood must have `kl` for the exact Fisher, and {type(p).__name__} has no "
                "`kl_divergence`; use kind='sampled'"
            ) from error

    def _of(self, outputs: ArrayLike) -> tuple[Any, Shape]:
        """The distribution, and the shape that counts its observations."""
        outputs = as_float("outputs", as_arrays(outputs))
        distribution, shape = self.make(outputs), observation_shape(outputs.shape)
        if tuple(distribution.batch_shape)[: len(shape)] != shape:
            raise ValueError(
                f"make must give a distribution whose batch shape starts with the observations' {shape}, "
                f"for any part of a batch, got {tuple(distribution.batch_shape)}; an array with a row for "
                "each example can come through the model's inputs and outputs"
            )
        return distribution, shape


def from_distribution(make: Callable[[Array], Any]) -> FromDistribution:
    """The likelihood of a distrax, TensorFlow Probability or NumPyro distribution.

    Its loss is `−log_prob`, summed within each observation. It has the exact Fisher if its library knows the
    KL divergence between two such distributions, and is as accurate as that library's formulas.

    Args:
        make: `make(outputs)`, the distribution of the targets given a model's outputs.

    Examples:
        >>> import distrax
        >>> likelihood = jc.likelihoods.from_distribution(lambda means: distrax.Laplace(means, 0.5))
        >>> print(likelihood.nll([0.0, 3.0], [1.0, 1.0]))
        [2. 4.]
    """
    if not callable(make):
        raise ValueError(f"make must be a function of the outputs, got {type(make).__name__}")
    return FromDistribution(make)


def _summed(terms: Array, shape: Shape) -> Array:
    return jnp.sum(terms, axis=tuple(range(len(shape), terms.ndim)))

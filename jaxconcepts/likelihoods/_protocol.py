"""What a likelihood is."""

from typing import Protocol, runtime_checkable

from jaxconcepts._core import Array, ArrayLike, observation_shape


@runtime_checkable
class Likelihood(Protocol):
    """A distribution `p(y | outputs)`. Any object with the method `nll` will serve as one.

    `sample` adds every sampled matrix and the optimizers, `kl` adds the exact Fisher, and the last two
    methods only add speed and accuracy.

    The last axis of `outputs` belongs to one observation, and every other axis counts observations.
    Outputs of shape `(B,)` are B observations.
    """

    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        """`−log p(targets | outputs)` for each observation, constants included."""

    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        """Targets drawn from `p(· | outputs)`."""

    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        """`KL(p(· | outputs_p) ‖ p(· | outputs_q))` for each observation."""

    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        """`F·vector`, where `F = E[∇² nll]` in the outputs. Vector and result are shaped like `outputs`."""

    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        """`S·vector`, where `S Sᵀ = F`. Vector and result are shaped like `outputs`."""


def per_observation(terms: Array) -> Array:
    """Sum terms shaped like the outputs within each observation."""
    return terms if observation_shape(terms.shape) == terms.shape else terms.sum(axis=-1)

"""The numbers that a likelihood holds, such as a std or a count of trials, and how they meet the outputs."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import Array, Shape, align, as_arrays, nan_unless, positive

Check = Callable[..., tuple[Array, Array]]


@dataclasses.dataclass(frozen=True)
class Family:
    """What the library's likelihoods share. Each field is `None`, a scalar or an array."""

    dispersion_estimator: ClassVar[str] = "joint"
    """How a fit finds an unknown dispersion. `"joint"`: by maximum likelihood, with the parameters.

    Where it only divides the `deviance`, it is found afterwards from Pearson's statistic. The log likelihood
    is then taken at that value under `"pearson"`, and at its own maximum under `"least_squares"`.
    """

    @property
    def unknown_dispersion(self) -> bool:
        """Whether a dispersion is left for a fit to estimate. Losses and matrices take it to be 1."""
        return False

    def per_example(self, outputs_shape: Shape) -> dict[str, Array]:
        """The fields that vary along the examples' axis, with the outputs' rank, for a loop to slice."""
        arrays = {
            name: _laid_out(name, as_arrays(value), outputs_shape)
            for name, value in vars(self).items()
            if np.ndim(value)
        }
        return {name: array for name, array in arrays.items() if len(array) != 1}


class _Indexed(np.ndarray):
    """A pandas column as an array that keeps its index, so that a batch in another order is noticed."""

    index: Any = None


def checked_field(name: str, value: Any, check: Check = positive) -> Any:
    """A constructor's argument, checked. It keeps all its digits, which a fit in 64 bits will want."""
    array: Any = value if isinstance(value, numbers.Real) else as_arrays(_listed(value))
    jax.eval_shape(lambda: check(name, array, shape=getattr(array, "shape", ())))
    if hasattr(getattr(value, "index", None), "equals"):
        array = array.view(_Indexed)
        array.index = value.index
    return array


def like_outputs(name: str, value: Any, outputs: Array, check: Check = positive) -> Array:
    """A field in the outputs' shape, with NaN for a value that is not allowed. `None` stands for 1."""
    if np.ndim(value):
        value = _laid_out(name, jnp.asarray(value), outputs.shape)
    array, allowed = check(name, 1.0 if value is None else value, shape=outputs.shape)
    return jnp.broadcast_to(nan_unless(allowed, array), outputs.shape)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _laid_out(name: str, array: Array, shape: Shape) -> Array:
    """`array` with the rank of `shape`. A vector as long as the last axis runs along it."""
    if array.ndim == 1 and shape and len(array) in (1, shape[-1]):
        return array.reshape((1,) * (len(shape) - 1) + array.shape)
    leading = zip(array.shape, shape, strict=False)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in leading):
        raise ValueError(
            f"{name} must have the outputs' shape {shape}, a leading part of it, or its last axis, "
            f"got {array.shape}"
        )
    return align(array, len(shape))

"""Names for the kinds of value that the library passes around."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax

Array: TypeAlias = jax.Array
ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
PyTree: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
AxisName: TypeAlias = Hashable | None

Model: TypeAlias = Callable[[PyTree, PyTree], Array]
"""`model(params, inputs) -> outputs`, with examples along axis 0."""

Batch: TypeAlias = Sequence[Any]
"""`(inputs, targets)` or `(inputs, targets, weights)`."""

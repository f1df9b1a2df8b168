"""The sliding windows of convolutions and pooling, as slices: a convolution that copies is slower."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxconcepts._core import Array


class Window(NamedTuple):
    """Along one axis."""

    size: int
    stride: int
    dilation: int
    padding: tuple[int, int]
    input_dilation: int

    @classmethod
    def of_convolution(cls, sizes: Sequence[int], params: dict[str, Any]) -> list["Window"]:
        names = "window_strides", "rhs_dilation", "padding", "lhs_dilation"
        return list(map(cls, sizes, *(params[name] for name in names)))

    @classmethod
    def of_pooling(cls, params: dict[str, Any]) -> list["Window"]:
        names = "window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation"
        return list(map(cls, *(params[name] for name in names)))

    def shifts(self, array: Array, axis: int, fill: float = 0) -> list[Array]:
        """For each place in the window, what lies there at every position."""
        array, count = self._padded(array, axis, fill)
        starts = range(0, self.size * self.dilation, self.dilation)
        return [
            lax.slice_in_dim(array, i, i + (count - 1) * self.stride + 1, self.stride, axis) for i in starts
        ]

    def unfold(self, array: Array, axis: int, into: int, fill: float = 0) -> Array:
        """The shifts along a new axis `into`."""
        if self.size != self.stride or self.dilation != 1:
            return jnp.stack(self.shifts(array, axis, fill), into)
        array, count = self._padded(array, axis, fill)
        tiles = lax.slice_in_dim(array, 0, count * self.size, axis=axis)
        shape = *array.shape[:axis], count, self.size, *array.shape[axis + 1 :]
        return jnp.moveaxis(tiles.reshape(shape), axis + 1, into)

    def _padded(self, array: Array, axis: int, fill: float) -> tuple[Array, int]:
        """With the number of positions."""
        if (gaps := (*self.padding, self.input_dilation - 1)) != (0, 0, 0):
            every = [gaps if own == axis else (0, 0, 0) for own in range(array.ndim)]
            array = lax.pad(array, jnp.asarray(fill, array.dtype), every)
        return array, (array.shape[axis] - (self.size - 1) * self.dilation - 1) // self.stride + 1


def patches(images: Array, windows: Sequence[Window]) -> Array:
    """From `(images, *space, channels)` to `(images, *positions, *window, channels)`."""
    for axis, window in enumerate(windows, 1):
        images = window.unfold(images, axis, -2)
    return images

"""Convolutions and pooling in other forms, since their own backward passes crawl on XLA's CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconcepts._core import Array, added
from jaxconcepts._network._windows import Window, patches

_MAX_SHIFTS = 64
"""Each place in a window is a slice of its own, so more would take long to compile."""
_MAX_ROWS = 7
"""A backward pass holds a copy of the image for each row of the window."""
_CHANNELS, _MAX_STEPS = 32, 4
"""XLA's convolution takes about as long for any number of output channels up to this one."""


def cpu_form_of(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """A function with the values and derivatives of the equation's primitive, if there is a faster one."""
    if (form := _FORMS.get(eqn.primitive)) is None:
        return None
    avals: list[Any] = [variable.aval for variable in (*eqn.invars, *eqn.outvars)]
    return form if all(aval.size and jnp.issubdtype(aval.dtype, jnp.floating) for aval in avals) else None


def _convolution(image: Array, kernel: Array, **params: Any) -> Array:
    """Inside a loop, only `NHWC` images with `HWIO` kernels get a fast kernel: 15 times as fast."""
    (batch, channels, *space), (outputs, inputs, *window), result_spec = params["dimension_numbers"]
    image, kernel = (
        jnp.transpose(image, (batch, *space, channels)),
        jnp.transpose(kernel, (*window, inputs, outputs)),
    )
    windows = Window.of_convolution(kernel.shape[:-2], params)
    is_narrow = jnp.finfo(image.dtype).bits < 32  # Partial sums would each be rounded.
    has_many_shifts = params["feature_group_count"] > 1 and math.prod(kernel.shape[:-2]) > _MAX_SHIFTS
    if is_narrow or has_many_shifts or not windows or params["batch_group_count"] > 1:
        result = _convolve(image, kernel, params)
    elif params["feature_group_count"] == 1:
        form = jax.custom_jvp(lambda image, kernel: _convolve(image, kernel, params))
        form.defjvps(
            lambda tangent, _, image, kernel: _by_rows(tangent, kernel, windows, params),
            lambda tangent, _, image, kernel: _convolve(image, tangent, params),
        )
        result = form(image, kernel)
    else:
        result = _in_groups(image, kernel, windows).astype(params["preferred_element_type"] or image.dtype)
    return result.transpose(np.argsort([result_spec[0], *result_spec[2:], result_spec[1]]))


def _convolve(image: Array, kernel: Array, params: dict[str, Any], *, exchanged: bool = False) -> Array:
    """With the channels last. `exchanged` writes the kernel as `HWOI`, which a backward pass turns round."""
    rank = image.ndim
    channels_last = 0, rank - 1, *range(1, rank - 1)
    features = (rank - 2, rank - 1) if exchanged else (rank - 1, rank - 2)
    numbers = lax.ConvDimensionNumbers(channels_last, (*features, *range(rank - 2)), channels_last)
    kernel = kernel.mT if exchanged else kernel
    return lax.conv_general_dilated_p.bind(image, kernel, **params | {"dimension_numbers": numbers})


def _by_rows(image: Array, kernel: Array, windows: list[Window], params: dict[str, Any]) -> Array:
    """With the rows under the window read as channels. The backward pass is then a wider, shorter product."""

    if len(windows) != 2 or windows[0].size > _MAX_ROWS:
        return _in_phases(image, kernel, windows[-1], params)
    image = windows[0].unfold(image, 1, -2)
    first = {"window_strides": 1, "rhs_dilation": 1, "lhs_dilation": 1, "padding": (0, 0)}
    return _in_phases(
        jax.lax.collapse(image, 3),
        jax.lax.collapse(kernel.swapaxes(0, 1), 1, 3)[None],
        windows[1],
        params | {name: (value, params[name][1]) for name, value in first.items()},
    )


def _in_phases(image: Array, kernel: Array, width: Window, params: dict[str, Any]) -> Array:
    """With neighbouring pixels of a row read as channels, so that a backward pass fills its vectors.

    That pass is then one convolution onto all the phases, which takes `steps` of the strides at once.
    """
    channels, axis = image.shape[-1], image.ndim - 2
    steps = min(max(_CHANNELS // (channels * width.stride), 1), _MAX_STEPS)
    phases, span = steps * width.stride, (width.size - 1) * width.dilation
    if phases == 1 or width.input_dilation > 1:
        return _convolve(image, kernel, params, exchanged=True)
    # Only the zeros that do not fill a whole pixel of phases are written. The convolution pads the rest.
    (low, high), length = width.padding, image.shape[axis]
    offset, positions = -(-low // width.stride), (low + length + high - span - 1) // width.stride + 1
    places = (
        np.arange(1 - steps - offset, span // width.stride + 1)[:, None] * width.stride
        + np.arange(phases)
        + low
    )
    is_tap = (places % width.dilation == 0) & (places >= 0) & (places <= span)
    used = np.flatnonzero(is_tap.any(1))
    first, taps = used[0], np.where(is_tap, places // width.dilation, width.size)[used[0] : used[-1] + 1]
    kernel = jnp.take(kernel, taps, -3, mode="fill", fill_value=0)
    image = jnp.pad(image, [(0, -length % phases * (own == axis)) for own in range(image.ndim)])
    before, dilated = int(steps - 1 + offset - first), (image.shape[axis] // phases - 1) * steps + 1
    after = positions + len(taps) - 1 - before - dilated
    last = {"window_strides": 1, "rhs_dilation": 1, "lhs_dilation": steps, "padding": (before, after)}
    return _convolve(
        image.reshape(*image.shape[:axis], -1, phases * channels),
        kernel.reshape(*kernel.shape[:-3], phases * channels, -1),
        params | {name: (*params[name][:-1], value) for name, value in last.items()},
        exchanged=True,
    )


def _in_groups(image: Array, kernel: Array, windows: list[Window]) -> Array:
    """A depthwise convolution as a sum of shifted images, and any other as a product for each group."""
    kernel = kernel.reshape(-1, *kernel.shape[-2:])
    if kernel.shape[1:] == (1, image.shape[-1]):
        shifts = [image]
        for axis, window in enumerate(windows, 1):
            shifts = [shift for each in shifts for shift in window.shifts(each, axis)]
        weights = jnp.expand_dims(kernel, range(1, image.ndim - 1))
        return added(map(jnp.multiply, shifts, weights))
    rows, groups = patches(image, windows), image.shape[-1] // kernel.shape[1]
    rows = rows.reshape(*rows.shape[: image.ndim - 1], len(kernel), groups, -1)
    result = jnp.einsum("...wgi,wigo->...go", rows, kernel.reshape(*kernel.shape[:2], groups, -1))
    return result.reshape(*result.shape[:-2], -1)


def _pooling(primitive: Any, x: Array, **params: Any) -> Array:
    """A mask, found once, replaces a scatter that each direction would work out anew."""
    windows = Window.of_pooling(params)
    if math.prod(window.size for window in windows if window.size != window.stride) > _MAX_SHIFTS:
        return primitive.bind(x, **params)

    def unfolded(array: Array, fill: float = 0) -> Array:
        for axis, window in enumerate(windows):
            array = window.unfold(array, 2 * axis, 2 * axis + 1, fill)
        return array

    def tangent_of(tangent: Array, pooled: Array, x: Array) -> Array:
        within = tuple(range(1, 2 * x.ndim, 2))
        if primitive is lax.reduce_window_sum_p:
            return jnp.sum(unfolded(tangent), within)
        shape = [length for window in windows for length in (1, window.size)]
        places = jnp.arange(math.prod(shape)).reshape(shape)
        # Among equal values the first takes the derivative, as in JAX's own rule.
        candidates = jnp.where(unfolded(x, -jnp.inf) == jnp.expand_dims(pooled, within), places, places.size)
        return jnp.sum(
            jnp.where(places == candidates.min(within, keepdims=True), unfolded(tangent), 0), within
        )

    form = jax.custom_jvp(lambda x: primitive.bind(x, **params))
    form.defjvps(tangent_of)
    return form(x)


_FORMS: dict[Any, Callable[..., Array]] = {
    lax.conv_general_dilated_p: _convolution,
    lax.reduce_window_max_p: functools.partial(_pooling, lax.reduce_window_max_p),
    lax.reduce_window_sum_p: functools.partial(_pooling, lax.reduce_window_sum_p),
}

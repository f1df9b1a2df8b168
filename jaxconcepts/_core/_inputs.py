"""Data as users bring them (lists, NumPy arrays, masked arrays, data frames) as arrays that JAX takes."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core._types import PyTree

_WAY_OUT = "or turn on `jax_enable_x64`"


def as_arrays(tree: PyTree) -> PyTree:
    """Make an array of each list of numbers, data frame or NumPy value in a pytree. Other lists stay.

    Masked entries become NaN, and integers too large for JAX's become floats.
    """
    return jax.tree.map(_as_array, tree, is_leaf=is_list_of_numbers)


def as_data(name: str, tree: PyTree) -> PyTree:
    """`as_arrays` for what a user's function reads, which may need every digit of an id or a timestamp."""
    check_aligned(name, tree)
    return jax.tree.map(functools.partial(_as_array, exact=name), tree, is_leaf=is_list_of_numbers)


def as_batch(batch: Any) -> Any:
    """A batch, or a dictionary of them, as arrays. An observation with a masked entry gets no weight."""
    if isinstance(batch, Mapping):
        return {term: as_batch(own) for term, own in batch.items()}
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        return as_arrays(batch)  # `unpack` says what is wrong with it.
    check_aligned("batch", batch)
    inputs, targets, weights = (*batch, None)[:3]
    if any(map(np.ma.is_masked, jax.tree.leaves(batch))):
        inputs, targets, weights = _masks_as_weights(inputs, targets, weights)
    return as_data("inputs", inputs), as_arrays(targets), as_arrays(weights)


def check_aligned(name: str, tree: PyTree) -> None:
    """Rows are paired by position, so pandas objects of one length must have one index."""
    first: dict[int, Any] = {}
    for leaf in jax.tree.leaves(tree):
        index: Any = getattr(leaf, "index", None)
        if hasattr(index, "equals") and not first.setdefault(len(index), index).equals(index):
            raise ValueError(
                f"{name} must hold pandas objects with one index, got rows in other orders or with other "
                "labels; align them with `.loc[other.index]`, or pair them by position with `.to_numpy()`"
            )


def is_concrete(value: Any) -> bool:
    """Whether Python can read the value now, which it cannot under `jit` or `vmap`."""
    try:
        # Reading an array would copy it from its devices.
        value.is_deleted() if isinstance(value, jax.Array) else np.asarray(value)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return False
    return True


def is_floating(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_threefry(key: jax.Array) -> jax.Array:
    """The key if it is Threefry's, and else one that is drawn from it."""
    if jax.random.key_impl(key) == "threefry2x32":
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def shapes_of(tree: PyTree) -> PyTree:
    """The shapes and types that JAX gives the arrays of `tree`, on no mesh."""

    def shape_of(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    return jax.tree.map(shape_of, as_arrays(tree))


def _masks_as_weights(inputs: PyTree, targets: PyTree, weights: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    def by_example(mask: np.ndarray) -> np.ndarray:
        return mask.reshape(len(mask), -1)

    lost = [by_example(leaf.mask).any(1) for leaf in jax.tree.leaves(inputs) if np.ma.is_masked(leaf)]

    def weights_of(target: Any, given: Any) -> Any:
        factors = [~mask for mask in lost]
        if np.ma.is_masked(target):
            rows = by_example(target.mask)
            factors.append(~rows.any(1) if (rows.any(1) == rows.all(1)).all() else ~target.mask)
        if given is not None:
            factors.append(given.filled(0) if np.ma.isMaskedArray(given) else as_arrays(given))
        rank = max((factor.ndim for factor in factors), default=0)
        aligned = [factor.reshape(factor.shape + (1,) * (rank - factor.ndim)) for factor in factors]
        return functools.reduce(lambda a, b: a * b, aligned) if aligned else None

    def is_whole(node: Any) -> bool:
        return node is None or is_list_of_numbers(node)

    def fill(leaf: Any) -> Any:
        # NaN, so that a model whose examples interact cannot pass a filler on as data.
        return leaf.filled(0) if np.ma.is_masked(leaf) and leaf.dtype.kind != "f" else leaf

    if weights is None:
        weights = jax.tree.map(lambda target: weights_of(target, None), targets, is_leaf=is_whole)
    else:
        weights = jax.tree.map(weights_of, targets, weights, is_leaf=is_whole)
    return jax.tree.map(fill, inputs), jax.tree.map(fill, targets), weights


def is_list_of_numbers(node: Any) -> bool:
    if not isinstance(node, list) or not node:
        return False
    if all(isinstance(item, numbers.Number | np.bool_) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len({np.shape(item) for item in node}) == 1


def _as_array(leaf: Any, exact: str | None = None) -> Any:
    """Given the argument's name as `exact`, it refuses what 32 bits would destroy."""
    if isinstance(leaf, jax.Array) or type(leaf) is bool:
        return leaf
    if type(leaf) is float or (type(leaf) is int and abs(leaf) < 2**31):
        return jnp.asarray(leaf)  # Weakly typed, as a Python number is.
    if not (isinstance(leaf, list | int) or hasattr(leaf, "__array__")):
        return leaf
    array = _numbers(leaf)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow == array.dtype or not array.size:
        return array
    if (
        array.dtype.kind in "iu"
        and not np.iinfo(narrow).min <= array.min() <= array.max() <= np.iinfo(narrow).max
    ):
        # JAX would wrap these around without a word.
        with np.errstate(invalid="ignore"):
            if exact and np.any(array.astype(np.float32).astype(array.dtype) != array):
                raise ValueError(
                    f"{exact} must hold integers that fit 32 bits, got {array.min()} to {array.max()}; "
                    f"renumber ids, convert amounts to floats, {_WAY_OUT}"
                )
        return array.astype(float)
    if exact and array.dtype.kind == "f" and array.ndim:
        _check_spread(exact, array)
    return array


def _numbers(leaf: Any) -> np.ndarray:
    if np.ma.is_masked(leaf):
        # Without a NaN of their own type, integers become floats.
        return np.ma.filled(leaf if leaf.dtype.kind == "f" else leaf.astype(float), np.nan)
    array = np.asarray(leaf)
    if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
        # A frame of mixed columns, whose missing values pandas can make NaN.
        try:
            return leaf.to_numpy(float, na_value=np.nan) if hasattr(leaf, "isna") else array.astype(float)
        except TypeError as error:
            raise ValueError(f"expected numbers, got an array of other objects: {error}") from error
    if array.dtype.kind in "OSUMm":
        if hasattr(leaf, "select_dtypes"):
            others = list(leaf.select_dtypes(exclude=["number", "bool"]))
            raise ValueError(
                f"expected numbers, got the columns {others}; encode them, as `get_dummies` does"
            )
        raise ValueError(f"expected numbers, got an array of {array.dtype}")
    return array.astype(float) if array.dtype == np.longdouble else array


def _check_spread(name: str, array: np.ndarray) -> None:
    """Refuse a column, such as timestamps, past float32's integers and with under 3 digits of spread."""
    if not max(np.fmax.reduce(array, None), -np.fmin.reduce(array, None)) > 2**24:
        return
    low, high = np.fmin.reduce(array, 0), np.fmax.reduce(array, 0)
    size = np.maximum(-low, high)
    if np.any(lost := (size > 2**24) & (low < high) & (high < low + size * 2.0**-13) & (size < np.inf)):
        raise ValueError(
            f"{name} must keep its differences in float32, got float64 values from "
            f"{np.extract(lost, low)[0]} to {np.extract(lost, high)[0]}; "
            f"subtract their offset first, {_WAY_OUT}"
        )

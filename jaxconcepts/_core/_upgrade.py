"""Reading checkpoints of this release and of earlier ones.

A type whose stored form varies says so with either of two methods, which are called on the template with the
stored fields as a dictionary: `_migrate` returns those fields as they are named and shaped today, and then
`_template_for` returns the template to fill, for parts whose size only the checkpoint knows.
"""

import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from jaxconcepts._core._inputs import is_key
from jaxconcepts._core._trees import children_of
from jaxconcepts._core._types import PyTree

T = TypeVar("T")


def upgrade(stored: PyTree, template: T) -> T:
    """Fill a template from a checkpoint that this release or any earlier one wrote.

    Every stored array must find a place of its shape and of a type that holds its values, and every array of
    the template must be stored. Otherwise a `ValueError` names the path. The template's values are not read.

    Args:
        stored: What Orbax restores without a target, or `flax.serialization.msgpack_restore` returns.
        template: Any pytree, with the library's states, matrices and results anywhere inside it. It gives
            the types and the shardings, and may come from `jax.eval_shape`.

    Examples:
        >>> optimizer = jc.optim.gradient_descent(0.1, momentum=0.9)
        >>> state = jc.upgrade({"count": 7, "velocity": np.ones(2)}, optimizer.init(jnp.zeros(2)))
        >>> print(state.count, state.velocity)
        7 [1. 1.]
    """
    return _fill(_as_dictionaries(stored), template, "stored")


def _as_dictionaries(node: Any) -> Any:
    """Both libraries' forms as one: dictionaries with strings for keys, and `None` for an empty node."""
    if isinstance(node, Mapping):
        children = {str(name): child for name, child in node.items()}
    elif (found := children_of(node)) is not None:
        children = found[0]
    else:
        return node
    return {name: _as_dictionaries(child) for name, child in children.items()} or None


def _fill(stored: Any, template: Any, path: str) -> Any:
    if isinstance(stored, dict) and hasattr(template, "_migrate"):
        try:
            stored = _as_dictionaries(template._migrate(dict(stored)))
        except (KeyError, TypeError, ValueError) as error:
            kind = type(template).__name__
            raise ValueError(f"{path} must be a {kind} like the template's, got {error!r}") from error
    if isinstance(stored, dict) and hasattr(template, "_template_for"):
        template = template._template_for(stored)
    if (found := children_of(template)) is None:
        return _leaf(stored, template, path)
    children, treedef = found
    if stored is not None and not isinstance(stored, dict):
        if list(children) != ["value"]:  # nnx's pure dictionaries leave out the box around each array.
            raise ValueError(f"{path} must hold {list(children) or 'nothing'}, got {_describe(stored)}")
        stored = {"value": stored}
    stored = stored or {}
    _check_names(stored, children, path)
    return treedef.unflatten(
        _fill(stored.get(name), child, f"{path}/{name}") for name, child in children.items()
    )


def _check_names(stored: dict[str, Any], children: dict[str, Any], path: str) -> None:
    """An empty node may come or go, but not be renamed: a layer's layout is stored as such a name."""
    extra = [name for name in stored if name not in children]
    missing = [name for name in children if name not in stored]
    lost = [name for name in extra if jax.tree.leaves(stored[name])]
    if lost or (extra and missing):
        raise ValueError(
            f"{path}/{(lost or extra)[0]} has no place in the template, which holds {list(children)} there"
        )


def _leaf(stored: Any, template: Any, path: str) -> Any:
    if not _is_numeric(template):
        if stored is None and callable(template):  # Code, such as an Equinox module's activation.
            return template
        if type(stored) is type(template):
            return stored
    if not (_is_numeric(stored) and _is_numeric(template)) or isinstance(stored, jax.ShapeDtypeStruct):
        raise ValueError(f"{path} must be {_describe(template)}, got {_describe(stored)}")
    dtype = template.dtype if hasattr(template, "dtype") else np.asarray(template).dtype
    value = _converted(stored, dtype, path)
    if value.shape != np.shape(template):
        raise ValueError(f"{path} must have the template's shape {np.shape(template)}, got {value.shape}")
    if isinstance(template, np.ndarray | np.generic):
        return np.array(value)
    if isinstance(template, numbers.Number):
        return value.item()
    return _placed(value, template)


def _converted(stored: Any, dtype: Any, path: str) -> Any:
    """The same values in another type."""
    value = stored if hasattr(stored, "dtype") else np.asarray(stored)
    if value.dtype == dtype:
        return value
    if jnp.issubdtype(dtype, jax.dtypes.prng_key) and value.dtype == np.uint32:
        try:  # Flax stores a key only as its data.
            return jax.random.wrap_key_data(jnp.asarray(value), dtype=dtype)
        except TypeError:
            pass
    elif not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or is_key(value)):
        value = np.asarray(value)
        with np.errstate(all="ignore"):
            cast = value.astype(dtype)
            same = (cast.astype(value.dtype) == value) & ((cast < 0) == (value < 0))
            if np.all(same | ((cast != cast) & (value != value))):
                return cast
    raise ValueError(f"{path} must hold values that the template's {dtype} keeps, got {_describe(value)}")


def _placed(value: Any, template: jax.Array | jax.ShapeDtypeStruct) -> Any:
    """On the template's devices. If it is bound to none, neither is the result, which can join a mesh."""
    if jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True) != value.dtype:
        return np.array(value)  # 64 bits, which JAX would round.
    sharding: Any = template.sharding if getattr(template, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        sharding = None if jax.sharding.get_mesh().empty else sharding.spec
    if sharding is not None:
        return jax.device_put(value, sharding)
    if is_key(value):
        return jax.random.wrap_key_data(jnp.asarray(np.array(jax.random.key_data(value))), dtype=value.dtype)
    return jax.device_put(np.array(value))


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Number) or hasattr(leaf, "dtype")


def _describe(node: Any) -> str:
    if hasattr(node, "dtype") and not isinstance(node, jax.ShapeDtypeStruct):
        return f"an array {node.dtype}{list(node.shape)}"
    if isinstance(node, dict):
        return f"the entries {list(node)}"
    return "nothing" if node is None else repr(node)

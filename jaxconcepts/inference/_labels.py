"""Names for the numbers in a pytree of parameters, and how a result keeps them."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconcepts._core import PyTree, is_concrete, jaxprs
from jaxconcepts._network import RESHAPES


class Labels(NamedTuple):
    """What a fit saw of the user's names. A result holds it as bytes, since it may hold only arrays."""

    columns: dict[str, str]
    """For the place of a parameter among all, the data frame's column that it multiplies."""
    terms: list[str]
    in_order: bool
    """Whether the user's dictionaries were written in the order in which JAX sorts them."""

    def encoded(self) -> np.ndarray:
        return np.frombuffer(json.dumps(self).encode(), np.uint8).copy()


def decoded(labels: Any) -> Labels:
    if labels is None or not len(labels):
        return Labels({}, [], False)
    return Labels(*json.loads(np.asarray(labels).tobytes()))


def is_in_order(params: PyTree) -> bool:
    """False also if a transformation has already sorted the keys."""
    return all(
        len(node) < 2 or (list(node) == sorted(node) and all(map(is_concrete, jax.tree.leaves(node))))
        for node in _dictionaries(params)
    )


def _dictionaries(tree: PyTree) -> Iterator[dict[Any, Any]]:
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(node, dict):
            yield node
            yield from _dictionaries(list(node.values()))


def row_names(params: PyTree, labels: Labels, names: Sequence[str] | Mapping[str, str] | None) -> list[str]:
    """A name for each number, such as `layer.w[0,1]`, in the order of `ravel_pytree`."""
    leaves = jax.tree.leaves_with_path(params)
    rows: list[str] = []
    uses = collections.Counter(labels.columns.values())
    for path, leaf in leaves:
        if not np.size(leaf):
            continue
        stem = jax.tree_util.keystr(path, simple=True, separator=".")
        places = range(len(rows), len(rows) + np.size(leaf))
        columns = np.array([labels.columns.get(str(place)) for place in places]).reshape(np.shape(leaf))
        axis = next((a for a in range(columns.ndim) if (columns != columns.take([0], a)).any()), 0)
        for index, column in np.ndenumerate(columns):
            parts = list(map(str, index))
            if column is not None:
                parts[axis : axis + 1] = [column]
            name = (stem or "params") + (f"[{','.join(parts)}]" if parts else "")
            rows.append(str(column) if uses[column] == 1 else name)
    if names is None:
        return rows
    if isinstance(names, Mapping):
        if unknown := [name for name in names if name not in rows]:
            raise ValueError(f"names must have keys among {rows}, got {unknown}")
        return [str(names.get(row, row)) for row in rows]
    given = list(map(str, names))
    if len(given) != len(rows):
        raise ValueError(f"names must name each of the {len(rows)} parameters, got {len(given)}")
    if sorted(given) == sorted(rows):
        return rows
    if not labels.in_order and any(len(node) > 1 for node in _dictionaries(params)):
        raise ValueError(
            f"names must be a dictionary from the rows {rows} to new names, got a list, which could be in "
            "the order of your dictionary of parameters or in JAX's sorted one"
        )
    return given


def multiplied_columns(traced: jaxprs.Traced, columns: list[list[str] | None]) -> dict[str, str]:
    """`Labels.columns` for a model of a vector and of inputs, of which the data frames have these `columns`.

    It follows where each parameter goes, since a model may have as many as there are columns by chance.
    """
    found: dict[str, str] = {}

    def match(frame: Any, places: Any, axis: int) -> None:
        if isinstance(frame, list) and isinstance(places, np.ndarray) and places.shape[axis] == len(frame):
            for name, row in zip(frame, np.moveaxis(places, axis, 0), strict=True):
                found.update({str(place): name for place in np.ravel(row)})

    def follow(_: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Each value is a frame's column names, the places of parameters, or `None`."""
        if jaxprs.is_call(eqn):
            return jaxprs.propagate(jaxprs.bodies(eqn)[0][0], operands, follow)
        if eqn.primitive is lax.convert_element_type_p:
            return operands
        if eqn.primitive is lax.dot_general_p:
            axes = eqn.params["dimension_numbers"][0]
            for frame, other in [(0, 1), (1, 0)]:
                if tuple(axes[frame]) == (1,):
                    match(operands[frame], operands[other], axes[other][0])
        elif eqn.primitive is lax.mul_p:
            for frame, other in [operands, operands[::-1]]:
                if np.shape(other)[:-1] == (1,):
                    match(frame, other, 1)
        elif operands and isinstance(operands[0], np.ndarray):
            return _moved(eqn, operands[0])
        return []

    vector: Any = traced.jaxpr.invars[0].aval
    jaxprs.propagate(traced.jaxpr, [np.arange(vector.size), *columns], follow)
    return found


def _moved(eqn: Any, places: np.ndarray) -> list[np.ndarray]:
    shape = eqn.outvars[0].aval.shape
    if eqn.primitive is lax.slice_p:
        bounds = (
            eqn.params["start_indices"],
            eqn.params["limit_indices"],
            eqn.params["strides"] or [1] * len(shape),
        )
        return [places[tuple(map(slice, *bounds))]]
    if eqn.primitive is lax.transpose_p:
        return [places.transpose(eqn.params["permutation"])]
    keeps_order = eqn.primitive in RESHAPES
    return [places.reshape(shape)] if keeps_order and places.size == np.prod(shape) else []

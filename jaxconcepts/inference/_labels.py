"""Names for the numbers in a pytree of parameters, and how a result keeps them."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconcepts._core import PyTree, is_concrete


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
            rows.append((stem or "params") + (f"[{','.join(parts)}]" if parts else ""))
    # A column's name stands alone unless it could mean another row.
    uses = collections.Counter([*labels.columns.values(), *rows])
    for place, column in labels.columns.items():
        if uses[column] == 1:
            rows[int(place)] = column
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

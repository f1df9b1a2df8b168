"""Which column of a data frame each parameter multiplies, read from the trace of the model."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconcepts._core import jaxprs
from jaxconcepts._network import RESHAPES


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

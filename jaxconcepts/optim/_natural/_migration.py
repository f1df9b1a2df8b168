"""Today's state from that of release 0.1.0."""

from typing import Any

import jax
import numpy as np

from jaxconcepts._core import PyTree
from jaxconcepts.matrices import Factors
from jaxconcepts.optim._leaves import in_form_of
from jaxconcepts.optim._natural._kronecker import LayerFactors


def from_first_release(template: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The matrix, the averaged gradient, the last update and the damping stay. K-FAC inverts anew."""
    history, curvature = stored.pop("history"), dict(stored["curvature"])
    fresh = _zeros(template._replace(gradients=None, update=None))
    matrix, curvature["noise"] = fresh.curvature.matrix, fresh.curvature.noise
    if any(isinstance(block, LayerFactors) for block in matrix):
        blocks = [_block(curvature["matrix"][str(index)], block) for index, block in enumerate(matrix)]
        curvature |= {"matrix": blocks, "inverse": fresh.curvature.inverse, "next_refresh": np.int32(0)}
    kept = {name: history[name] for name in ("value", "promised", "unjudged_slope", "trust")}
    return stored | {
        "faults": fresh.faults,
        "gradients": _unravelled(history["gradients"], template.gradients),
        "update": _unravelled(history["update"], template.update),
        "curvature": curvature,
        "review": fresh.review._replace(overshoot=history["review"], objective_scale=np.float32(1), **kept),
        "repetition": fresh.repetition,
    }


def _block(stored: Any, template: Any) -> Any:
    if not isinstance(template, LayerFactors):
        # A bias is now part of its layer, and a leaf that is no longer called one starts afresh.
        return template if template is None or isinstance(stored, dict) else stored
    if not isinstance(stored, dict):
        return template
    terms = tuple((term["0"], term["1"]) for _, term in sorted(stored["terms"].items()))
    return LayerFactors(*Factors(stored["layout"], terms).pooled())


def _unravelled(flat: Any, template: PyTree) -> PyTree:
    leaves = jax.tree.leaves(template)
    parts = np.split(np.asarray(flat), np.cumsum([leaf.size for leaf in leaves])[:-1])
    return in_form_of(template, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])


def _zeros(template: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)

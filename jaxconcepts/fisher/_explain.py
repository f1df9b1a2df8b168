"""What the finder makes of a model."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    Model,
    PyTree,
    as_data,
    check_count,
    count_examples,
    freeze,
    shapes_of,
    static_mask,
    thaw,
)
from jaxconcepts._network import INPUT, OUTPUT, Layer
from jaxconcepts.fisher._directions import Sampled
from jaxconcepts.fisher._factors import MAX_FACTOR
from jaxconcepts.fisher._problem import Problem
from jaxconcepts.fisher._sums import layers_of
from jaxconcepts.likelihoods import gaussian


def explain(
    model: Model, params: PyTree, inputs: PyTree, *, mask: Any = None, max_factor: int = MAX_FACTOR
) -> PyTree:
    """What each leaf is taken for: `"dense"`, `"convolution"`, `"embedding"` or else `"diagonal"`.

    Where a layer's axis is wider than `max_factor`, so that its Kronecker factor is only a diagonal, the
    name says so.

    Examples:
        >>> params = {"w": np.ones((2, 3)), "b": np.ones((1, 3))}
        >>> jc.fisher.explain(lambda p, x: x @ p["w"] + p["b"], params, np.ones((4, 2)))
        {'b': 'diagonal', 'w': 'dense'}
        >>> jc.fisher.explain(lambda w, x: x @ w, np.ones((5000, 3)), np.ones((4, 5000)))
        'dense, with a diagonal factor for its 5,000 inputs'
    """
    check_count("max_factor", max_factor, minimum=0)
    mask, inputs = static_mask(mask, params), as_data("inputs", inputs)

    def names(params: PyTree, inputs: PyTree) -> PyTree:
        models, each = (model, inputs) if isinstance(model, Mapping) else ({"": model}, {"": inputs})
        joined = {name: _as_one(own) for name, own in models.items()}
        batch = {name: (own, None) for name, own in each.items()}
        problem = Problem.of(joined, gaussian(), params, batch, Sampled(), mask=mask)
        layers = map(layers_of(problem).get, range(len(problem.leaves)))
        return freeze(problem.treedef.unflatten(_name(layer, max_factor) for layer in layers))

    return thaw(jax.eval_shape(lambda frozen: names(*thaw(frozen)), _abstract((params, inputs))))


def _as_one(model: Model) -> Model:
    """The model with all its outputs that have a row for each example as one."""

    def joined(params: PyTree, inputs: PyTree) -> Array:
        outputs, size = jax.tree.leaves(model(params, inputs)), count_examples("inputs", inputs)
        rows = [each.reshape(size, -1) for each in outputs if jnp.shape(each)[:1] == (size,)]
        return jnp.concatenate(rows, 1) if len(outputs) > 1 and rows else outputs[0]

    return joined


def _abstract(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if hasattr(leaf, "dtype") else freeze(leaf), shapes_of(tree))


def _name(layer: Layer | None, max_factor: int) -> str:
    if layer is None:
        return "diagonal"
    sizes = {
        "inputs": 0 if layer.is_lookup() else layer.layout.size(INPUT),
        "outputs": layer.layout.size(OUTPUT),
    }
    wide = " and its ".join(f"{size:,} {side}" for side, size in sizes.items() if size > max_factor)
    return f"{layer.kind}, with a diagonal factor for its {wide}" if wide else layer.kind

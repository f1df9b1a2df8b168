"""What the natural gradient asks of a structure: a cheap, roughly damped `F⁻¹ g`.

The length is set elsewhere, so it need only point the right way. Each approximation gets a floor relative
to its own size, since its smallest eigenvalues are mostly sampling noise.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, Shape
from jaxconcepts._network import INPUT, Layer
from jaxconcepts.fisher import estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.optim._curvature import Curvature
from jaxconcepts.optim._estimates import CurvatureEstimate
from jaxconcepts.optim._leaves import Leaves
from jaxconcepts.optim._natural._constants import CONSTANTS, TINY


class Damping(NamedTuple):
    """What holds an inverse back."""

    absolute: Any = 1.0
    """Levenberg and Marquardt's `λ`. It is 0 before the first step has chosen it."""
    scarcity: Any = 0.0
    """On a stream, the reciprocal of how many numbers have been observed. It is 0 on a repeated batch."""

    def floor(self, size: int) -> Array:
        """A prior on the weights, which is strong while a layer has more of them than there are data."""
        return jnp.minimum(CONSTANTS.floor_for_scarcity * size * self.scarcity, CONSTANTS.largest_floor)


class Role(NamedTuple):
    """What a leaf does in the model. The default is for one that is no layer."""

    fan_in: int | None = None
    """How many inputs add up in each output, unless they are one-hot."""
    is_shared: bool = True
    """Whether an example uses it more than once, as at each position of an image or a text."""
    is_normalised: bool = False
    is_layer: bool = False
    is_readout: bool = False
    """Whether it makes the outputs at each position of a sequence, as a language model's head does."""


class Block(NamedTuple):
    """A part of a vector and of the inverse times it, in coordinates of the structure's choice."""

    vector: Array
    direction: Array
    leaf: int
    role: Role = Role()
    is_matrix: bool = False
    """Both arrays are `(blocks, inputs, outputs)`, and the inverse is a Kronecker product."""


class Preconditioner(CurvatureEstimate):
    """A running estimate that also has a cheap inverse."""

    pace: ClassVar[float] = 1.0
    """How fast the damping may fall after good steps, as a share of the usual rate."""
    longest_wait: ClassVar[int] = 100
    """A later batch counts as repeated once it has lasted as long as the run before it, or so many steps."""

    def inverted(self, problem: Problem, matrix: PyTree, damping: Damping, old: PyTree) -> PyTree:
        """`old` is the last result, or `None`."""
        return ()

    def blocks(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> list[Block]:
        """By default a block is a leaf."""
        pairs = zip(vector, self.direction(problem, curvature, vector, damping), strict=True)
        roles = {} if self.is_exact else roles_of(problem)
        return [Block(*pair, index, roles.get(index, Role())) for index, pair in enumerate(pairs)]

    def direction(self, problem: Problem, curvature: Curvature, vector: Leaves, damping: Damping) -> Leaves:
        return jax.tree.map(jnp.multiply, curvature.inverse, vector)

    def assembled(self, problem: Problem, curvature: Curvature, parts: Sequence[Array]) -> Leaves:
        """A direction in the parameters' own coordinates, from one array for each block."""
        return tuple(parts)


def roles_of(problem: Problem) -> dict[int, Role]:
    """Of the leaves that are layers. No state depends on the batch's size, so neither do these."""
    return {
        index: Role(
            None if layer.kind == "embedding" else layer.layout.size(INPUT),
            sum(layer.rows) > (term.model.size if candidates.any.whole_batch else 1),
            layer.kind == "convolution" and not term.model.independent,
            is_layer=True,
            is_readout=index == readout,
        )
        for term, candidates in zip(problem.terms, estimators.networks_of(problem), strict=True)
        for readout in [_readout(candidates.any.layers, term.model.shapes)]
        for index, layer in candidates.any.layers.items()
    }


def _readout(layers: dict[int, Layer], output_shapes: Sequence[Shape]) -> int | None:
    uses = [(site, index) for index, layer in layers.items() for site in layer.sites]
    if not uses:
        return None
    last, index = max(uses, key=lambda use: use[0].address)
    widths = {shape[-1:] for shape in output_shapes if len(shape) > 1}
    return index if last.use.kind != "convolution" and last.result.shape[-1:] in widths else None


def reciprocals(entries: Array, damping: Damping, is_layer: bool = False) -> Array:
    """On a stream a diagonal is too noisy to trust far: with batch norm it rests on one draw a batch."""
    on_a_stream = CONSTANTS.floor + damping.floor(entries.size) if is_layer else CONSTANTS.diagonal_floor
    floor = jnp.where(damping.scarcity > 0, on_a_stream, CONSTANTS.floor)
    mean = jnp.sum(entries) / max(entries.size, 1)
    return 1 / jnp.maximum(entries + floor * mean + CONSTANTS.damping_share * damping.absolute, TINY**1.5)

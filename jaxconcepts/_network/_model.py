"""A model on one batch, with all that its traces tell."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    AxisName,
    PyTree,
    Shape,
    all_finite,
    count_examples,
    jaxprs,
    psum,
    replace_padding,
    stand_in,
    weighted,
)
from jaxconcepts._network._independence import Proof
from jaxconcepts._network._network import Network, find_layers
from jaxconcepts._network._one_example import same_on_one
from jaxconcepts._network._taps import run

Outputs: TypeAlias = tuple[Array, ...]


@dataclasses.dataclass
class TracedModel:
    """Every function that splits or pads a batch asks this whether it may."""

    function: Callable[[list[Array], PyTree], Outputs]
    leaves: list[Array]
    inputs: PyTree
    live: Array | None = None
    """Which examples have any weight. `None` means all."""
    axis_name: AxisName = None
    interacts: Array | None = None
    """Set by `compared`, where no proof of independence holds."""
    _traces: dict[int, jaxprs.Traced] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = count_examples("inputs", self.inputs)
        self.types = self._trace(self.size).types
        shapes = [aval.shape for aval in self.types]
        if any(shape[:1] != (self.size,) for shape in shapes):
            got = ", ".join(map(str, shapes))
            raise ValueError(f"model must return the {self.size} examples along axis 0, got shape {got}")
        self.shapes: list[Shape] = [shape[1:] for shape in shapes]
        """Of one example's outputs."""
        self.num_outputs = sum(map(math.prod, self.shapes))
        """How many numbers those hold."""

    @functools.cached_property
    def independent(self) -> bool:
        """Whether it is known while tracing that each example has the outputs that it would have alone."""
        return (self.size == 1 and self.axis_name is None) or self._proves(self._proof_sizes, alike=True)

    @functools.cached_property
    def single(self) -> Network | None:
        """The model on one example, or `None` if it cannot take one."""
        traced = None
        with contextlib.suppress(Exception):  # A model may refuse a batch size in any way it likes.
            traced = self._trace(1)
        if self.independent and self.size != 1:
            size, other = self._proof_sizes
            if traced is None or not same_on_one(traced, self._trace(size), self._trace(other), size):
                traced = self._trace_as(self._on_a_pair, 1)
        return None if traced is None else find_layers(traced, self._leaf_shapes(), whole_batch=False)

    @functools.cached_property
    def batched(self) -> Network:
        return find_layers(self._trace(self.size), self._leaf_shapes(), whole_batch=True)

    @functools.cached_property
    def epsilon(self) -> float:
        """The rounding error of the narrowest floating type in the model."""
        equations = jaxprs.leaf_equations(self._trace(self.size).jaxpr.eqns)
        types = {getattr(variable.aval, "dtype", int) for eqn, _ in equations for variable in eqn.outvars}
        types |= {aval.dtype for aval in self.types}
        floats = [dtype for dtype in types if jnp.issubdtype(dtype, jnp.floating)]
        return max(float(jnp.finfo(dtype).eps) for dtype in floats or [jnp.float32])

    def apply(self, leaves: Sequence[Array], inputs: PyTree, *, constant: bool = False) -> Outputs:
        """The outputs of the batch, or of a part of it. With `constant`, what it closes over has no slope."""
        size = count_examples("inputs", inputs)
        traced = self.single.traced if size == 1 and self.single else self._trace(size)
        consts = jax.lax.stop_gradient(traced.consts) if constant else traced.consts
        return tuple(run(traced.jaxpr, consts, [*leaves, *jax.tree.leaves(inputs)], {})[0])

    def stand_in(self) -> PyTree:
        """The inputs for an example without weight, in whose own a NaN would survive a zero cotangent."""
        return None if self.live is None else stand_in(self.inputs, self.live, self.axis_name)

    def safe_inputs(self) -> PyTree:
        """The batch's inputs, with its padding replaced wherever that changes no other example's outputs."""
        if self.live is None:
            return self.inputs
        substitute, size = self.stand_in(), max(self.size, 2)
        # Doubling keeps the batch divisible among the devices of a mesh.
        if self.independent or self._proves((size, 2 * size), alike=False):
            return replace_padding(self.inputs, self.live, substitute)
        has_padding = psum(jnp.sum(~self.live), self.axis_name) > 0
        helps = jax.lax.cond(has_padding, lambda: self._replacing_helps(substitute), lambda: jnp.array(False))
        return replace_padding(self.inputs, self.live | ~helps, substitute)

    def _replacing_helps(self, substitute: PyTree) -> Array:
        """Whether the padding makes NaN, and no live example reads it."""
        assert self.live is not None
        leaves, inputs, substitute = jax.lax.stop_gradient((self.leaves, self.inputs, substitute))

        def of_live(inputs: PyTree, leaves: list[Array]) -> tuple[list[Array], Outputs]:
            outputs = self.apply(leaves, inputs, constant=True)
            return [weighted(jnp.asarray(self.live), each.astype(float)) for each in outputs], outputs

        kept, pullback, outputs = jax.vjp(functools.partial(of_live, inputs), leaves, has_aux=True)
        spoilt = ~all_finite((outputs, pullback(optax.tree.ones_like(kept))))
        change = optax.tree.sub(of_live(replace_padding(inputs, self.live, substitute), leaves)[0], kept)
        read = ~(optax.tree.norm(change) <= jnp.finfo(jnp.float32).eps ** 0.6 * optax.tree.norm(kept))
        spoilt, read = psum((spoilt.astype(int), read.astype(int)), self.axis_name)
        return (spoilt > 0) & (read == 0)

    @property
    def _proof_sizes(self) -> tuple[int, int]:
        return 2, max(self.size, 3)

    def _proves(self, sizes: tuple[int, int], *, alike: bool) -> bool:
        try:
            traces = list(map(self._trace, sizes))
        except Exception:  # A model may refuse a batch size in any way it likes.
            return False
        return Proof(sizes, alike).holds(*traces)

    def _trace(self, size: int) -> jaxprs.Traced:
        if size not in self._traces:
            self._traces[size] = self._trace_as(
                self._on_one if size == 1 != self.size else self.function, size
            )
        return self._traces[size]

    def _trace_as(self, function: Callable[[list[Array], PyTree], Outputs], size: int) -> jaxprs.Traced:
        inputs = jax.tree.map(
            lambda leaf: jax.typeof(leaf).update(shape=(size, *leaf.shape[1:])), self.inputs
        )
        return jaxprs.trace_abstract(function, list(map(jax.typeof, self.leaves)), inputs)

    def _on_one(self, leaves: list[Array], example: PyTree) -> Outputs:
        """The reshape undoes a last `squeeze`."""
        outputs = zip(self.function(leaves, example), self.shapes, strict=True)
        return tuple(each.reshape(1, *shape) for each, shape in outputs)

    def _on_a_pair(self, leaves: list[Array], example: PyTree) -> Outputs:
        pair = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), example)
        return tuple(each[:1] for each in self.function(leaves, pair))

    def _leaf_shapes(self) -> list[Shape]:
        return [leaf.shape for leaf in self.leaves]

"""A model, a likelihood and a batch, made ready for any structure of Fisher matrix.

Each kind of matrix is `Σ (Jᵀc)(Jᵀc)ᵀ / Σ w` over some directions `c` in each example's outputs.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    Shape,
    align,
    as_float,
    as_float_tree,
    check_choice,
    check_count,
    count_examples,
    divide,
    expand_weights,
    harmless,
    live_examples,
    observation_shape,
    positions,
    psum,
    stand_in,
    unpack,
    varying_like,
)
from jaxconcepts.fisher._finder import Network, find_layers, proves_independence
from jaxconcepts.likelihoods import Likelihood

KINDS = ("exact", "sampled", "empirical")
MAX_EXACT_OUTPUTS = 4096
MAX_FACTOR = 4096
"""A wider axis gets a diagonal factor: a full one would take over 64 MiB, and seconds to decompose."""


class Options(NamedTuple):
    kind: str = "exact"
    """One of `KINDS` or, for the natural gradient, `"probed"`: the exact directions mixed with random signs.

    That costs what `"sampled"` does, but does not wait for a rare label to see a confident model's curvature.
    """
    chunk_size: int | None = None
    num_samples: int = 1
    axis_name: AxisName = None
    max_factor: int = MAX_FACTOR

    def checked(self, key: Array | None) -> "Options":
        check_choice("kind", self.kind, KINDS)
        check_count("num_samples", self.num_samples)
        check_count("max_factor", self.max_factor, minimum=0)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        if self.kind == "sampled" and key is None:
            raise ValueError("key must be a random key for kind='sampled', got None")
        return self


class Examples(NamedTuple):
    inputs: PyTree
    targets: PyTree
    weights: Array
    """One for each observation."""
    positions: Array
    """In the whole batch, so that an example's draws depend neither on chunks nor on devices."""


@dataclasses.dataclass(frozen=True)
class Problem:
    model: Model
    """Takes the list of leaves, and returns at least float32."""
    likelihood: Likelihood
    leaves: list[Array]
    treedef: Any
    examples: Examples
    substitute: PyTree
    """The inputs that stand in for an example without weight, or `None` if there are no weights."""
    example_outputs: Shape
    key: Array | None
    options: Options

    @functools.cached_property
    def single(self) -> Network | None:
        """The model traced on one example, or `None` if it cannot take one."""
        example = jax.tree.map(
            lambda leaf: jnp.zeros_like(leaf, shape=(1, *leaf.shape[1:])), self.examples.inputs
        )
        try:
            return find_layers(self.on_examples, self.leaves, example, whole_batch=False)
        except Exception:  # It took the whole batch, so it needs it, whatever its way of saying so.
            return None

    @functools.cached_property
    def batched(self) -> Network:
        return find_layers(self.model, self.leaves, self.examples.inputs, whole_batch=True)

    @functools.cached_property
    def independent(self) -> bool:
        """Whether it is known while tracing that the examples do not interact."""
        return self.single is not None and proves_independence(self.model, self.leaves, self.examples.inputs)

    @property
    def num_directions(self) -> int:
        """For each example."""
        counts = {"exact": math.prod(self.example_outputs), "empirical": 1}
        return counts.get(self.options.kind, self.options.num_samples)

    def template(self) -> PyTree:
        """Zeros shaped like the parameters."""
        return self.treedef.unflatten(jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves)

    def on_examples(self, leaves: list[Array], inputs: PyTree) -> Array:
        """The model on a part of the batch. The reshape undoes a `squeeze` of a single example."""
        return self.model(leaves, inputs).reshape(count_examples("inputs", inputs), *self.example_outputs)

    def usable(self, examples: Examples, fresh: Array | None = None) -> Examples:
        """The examples with harmless inputs where they have no weight, and no weight where not `fresh`."""
        inputs, weights = examples.inputs, examples.weights
        if self.substitute is not None:
            inputs = harmless(inputs, live_examples(weights), self.substitute)
        if fresh is not None:
            weights = jnp.where(align(fresh, weights.ndim), weights, 0)
        return examples._replace(inputs=inputs, weights=weights)

    def direction(self, examples: Examples, outputs: Array, index: Array) -> Array:
        """Each example's direction `c` of that index, shaped like `outputs`."""
        if self.options.kind == "exact":
            unit = (jnp.arange(self.num_directions) == index).reshape(self.example_outputs)
            unit = jnp.broadcast_to(unit.astype(outputs.dtype), outputs.shape)
            direction = self.likelihood.fisher_sqrt_matvec(outputs, unit)
        elif self.options.kind == "empirical":
            direction = self._loss_gradient(outputs, examples.targets)
        else:
            direction = self._drawn_direction(examples.positions, outputs, index)
        return weighted(jnp.sqrt(examples.weights), direction) * (index < self.num_directions)

    def mean(self, total: PyTree) -> tuple[PyTree, Array]:
        """Sums over this device's examples as means over all observations, and the weight of those."""
        total, weight = psum((total, jnp.sum(self.examples.weights)), self.options.axis_name)
        return divide(total, weight), weight

    def check_exact_cost(self) -> None:
        if self.options.kind == "exact" and self.num_directions > MAX_EXACT_OUTPUTS:
            raise ValueError(
                f"kind='exact' takes a backward pass for each output of an example, at most "
                f"{MAX_EXACT_OUTPUTS:,}, and the model has {self.num_directions:,}; use kind='sampled' "
                "with a key, or `fisher.operator`"
            )

    def _drawn_direction(self, positions: Array, outputs: Array, index: Array) -> Array:
        assert self.key is not None
        count = self.options.num_samples
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.key, positions.astype(jnp.uint32) * count + index)
        if self.options.kind == "probed":
            signs = jax.vmap(lambda key: jax.random.rademacher(key, self.example_outputs, outputs.dtype))(
                keys
            )
            return self.likelihood.fisher_sqrt_matvec(outputs, signs) / math.sqrt(count)

        def draw(key: Array, own: Array) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[0], self.likelihood.sample(key, own[None]))

        targets = jax.vmap(draw)(keys, jax.lax.stop_gradient(outputs))
        return self._loss_gradient(outputs, targets) / math.sqrt(count)

    def _loss_gradient(self, outputs: Array, targets: PyTree) -> Array:
        losses, pullback = jax.vjp(lambda outputs: self.likelihood.nll(outputs, targets), outputs)
        (gradient,) = pullback(jnp.ones_like(losses))
        # A wrong target has a NaN loss but a clean gradient, which must not pass for a result.
        return jnp.where(align(jnp.isnan(losses), gradient.ndim), jnp.nan, gradient)


def weighted(weights: Array, values: Array) -> Array:
    """Each observation's values times its weight. A zero weight removes even NaN."""
    weights = align(weights, values.ndim).astype(values.dtype)
    return weights * jnp.where(weights == 0, 0, values)


def pose(
    model: Model, likelihood: Likelihood, params: PyTree, batch: Batch, key: Array | None, options: Options
) -> Problem:
    inputs, targets, given_weights = unpack(batch)
    if not hasattr(likelihood, "nll"):
        raise ValueError(f"likelihood must be one such as `likelihoods.categorical()`, got {likelihood!r}")
    if options.kind == "empirical" and targets is None:
        raise ValueError("batch must hold targets for kind='empirical', got None")
    on_leaves, leaves, outputs = widened(model, params, inputs)
    size = count_examples("inputs", inputs)
    if outputs.shape[:1] != (size,):
        raise ValueError(f"model must return the {size} examples along axis 0, got shape {outputs.shape}")

    dtype = jnp.result_type(*leaves)
    weights = expand_weights(given_weights, observation_shape(outputs.shape)).astype(dtype)
    examples = Examples(
        inputs,
        targets if options.kind == "empirical" else None,
        weights,
        positions(size, options.axis_name),
    )
    substitute = (
        None if given_weights is None else stand_in(inputs, live_examples(weights), options.axis_name)
    )
    return Problem(
        on_leaves,
        likelihood,
        varying_like(leaves, examples),
        jax.tree.structure(params),
        varying_like(examples, examples),
        substitute,
        outputs.shape[1:],
        key,
        options,
    )


def widened(model: Model, params: PyTree, inputs: PyTree) -> tuple[Model, list[Array], Any]:
    """The model as a function of a list of leaves in at least float32, those leaves, and its outputs' shape.

    Narrow parameters and inputs run widened, unless the model insists on their types.
    """
    leaves, treedef = jax.tree.flatten(as_float_tree("params", params))
    if not leaves:
        raise ValueError(f"params must hold at least one array, got {treedef}")
    dtype = jnp.result_type(*leaves)

    def is_narrow(leaf: Array) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4

    def on_leaves(widen: bool, own: list[Array], inputs: PyTree) -> Array:
        types = [
            given.dtype if is_narrow(given) and not widen else wide.dtype
            for given, wide in zip(jax.tree.leaves(params), leaves, strict=True)
        ]
        if widen:
            inputs = jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if is_narrow(leaf) else leaf, inputs)
        outputs = model(jax.tree.unflatten(treedef, map(jnp.astype, own, types)), inputs)
        if not hasattr(outputs, "shape"):
            raise ValueError(f"model must return one array, got {type(outputs).__name__}")
        return as_float("the model's outputs", outputs)

    common = [leaf.astype(dtype) for leaf in leaves]
    try:
        return (wide := functools.partial(on_leaves, True)), common, jax.eval_shape(wide, common, inputs)
    except TypeError:
        if not any(map(is_narrow, jax.tree.leaves((params, inputs)))):
            raise
        return (narrow := functools.partial(on_leaves, False)), common, jax.eval_shape(narrow, common, inputs)

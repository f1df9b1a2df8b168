"""What an optimizer that uses the Fisher matrix was made for, and a step's arguments in that light."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    as_arrays,
    as_batch,
    cast_like,
    check_choice,
    check_count,
    check_like,
    shapes_of,
    static_mask,
    zeros_for,
)
from jaxconcepts.fisher import STRUCTURES
from jaxconcepts.fisher.estimators import Exact, Problem
from jaxconcepts.likelihoods import Likelihood

Leaves: TypeAlias = tuple[Array, ...]
"""The parameters that are trained, or a vector like them."""

MAX_AUTO_DENSE = 400
"""Up to this many parameters, a dense matrix at every step costs about a millisecond."""


class Setup(NamedTuple):
    """The model and the static options."""

    model: Model
    likelihood: Likelihood
    structure: str
    axis_name: AxisName
    trained: tuple[bool, ...] = ()
    """For each leaf of the parameters."""

    def checked(self) -> "Setup":
        check_choice("structure", self.structure, ["auto", *STRUCTURES])
        return self

    def bound(self, params: PyTree, mask: Any, model_fn: Model | None = None) -> "Setup":
        """With the leaves that are trained, and the structure that `"auto"` comes to for them."""
        if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
            raise ValueError(
                "params must be all that the model takes, got some hidden by `optax.masked` or "
                "`optax.partition`; to freeze parameters, pass `mask=` or let the model close over them"
            )
        setup = self._replace(
            model=self.model if model_fn is None else model_fn, trained=trained_leaves(params, mask)
        )
        if self.structure != "auto":
            return setup
        is_small = sum(map(jnp.size, setup.select(params))) <= MAX_AUTO_DENSE
        return setup._replace(structure="dense" if is_small else "kfac")

    def problem(self, params: PyTree, batch: Batch, key: Array) -> Problem:
        """Its results are tuples, since `nnx.Optimizer` shows `init` another tree than `update`."""
        mask = jax.tree.unflatten(jax.tree.structure(params), self.trained)
        problem = Problem.of(
            self.model, self.likelihood, params, batch, Exact(), key=key, mask=mask, axis_name=self.axis_name
        )
        return dataclasses.replace(problem, treedef=jax.tree.structure(tuple(problem.leaves)))

    def shapes(self, function: Callable[[Problem], PyTree], params: PyTree, batch: Batch) -> PyTree:
        """Of `function(problem)`, for a batch of which only the shapes are known."""

        def traced(params: PyTree, batch: Batch) -> PyTree:
            return function(self.problem(params, batch, jax.random.key(0)))

        # `axis_env` lets a model with collectives be traced outside its `shard_map`.
        axes = [(name, 1) for name in jax.tree.leaves(self.axis_name)]
        mesh = jax.sharding.get_abstract_mesh()
        auto = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
        on_auto_axes = jax.sharding.use_abstract_mesh(mesh.update_axis_types(auto)) if auto else nullcontext()
        # With the settings of `update`, which then finds much of its own trace in JAX's caches.
        with on_auto_axes, jax.default_matmul_precision("highest"):
            return jax.make_jaxpr(traced, axis_env=axes, return_shape=True)(shapes_of(params), batch)[1]

    def select(self, tree: PyTree) -> Leaves:
        return select(self.trained, tree)


def trained_leaves(params: PyTree, mask: Any) -> tuple[bool, ...]:
    """Those that the mask picks. Beside floats, integers are indices or counters, and stay as they are."""
    floating = [jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in jax.tree.leaves(params)]
    chosen = jax.tree.leaves(static_mask(True if mask is None else mask, params))
    return tuple(flag and (own or not any(floating)) for flag, own in zip(chosen, floating, strict=True))


def select(trained: Sequence[bool], tree: PyTree) -> Leaves:
    return tuple(leaf for leaf, flag in zip(jax.tree.leaves(tree), trained, strict=True) if flag)


def like(template: PyTree, leaves: Any) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def vector_for(trained: Sequence[bool], params: PyTree) -> PyTree:
    """Zeros in at least float32, split as the parameters are, and `None` for those that are not trained."""
    dtype = jnp.result_type(jnp.float32, *(leaf.dtype for leaf in select(trained, params)))
    zeros = (
        zeros_for(jax.ShapeDtypeStruct(leaf.shape, dtype), [leaf]) if flag else None
        for leaf, flag in zip(jax.tree.leaves(params), trained, strict=True)
    )
    return like(params, zeros)


def trained_gradients(trained: Sequence[bool], grads: PyTree, params: PyTree) -> Leaves:
    check_like("grads", grads, "params", params)
    return select(trained, grads)


def as_updates(trained: Sequence[bool], leaves: Sequence[Array], grads: PyTree) -> PyTree:
    """`leaves` in the form and types of `grads`, with zeros for the parameters that are not trained."""
    remaining = iter(leaves)
    return like(
        grads,
        [
            cast_like(next(remaining), leaf) if flag else jnp.zeros_like(leaf)
            for leaf, flag in zip(jax.tree.leaves(grads), trained, strict=True)
        ],
    )


def as_gradients(grads: PyTree) -> PyTree:
    """As arrays. An integer's gradient has a type without arithmetic, and becomes a zero that adds to any."""

    def usable(leaf: Any) -> Any:
        return jnp.zeros(leaf.shape, bool) if getattr(leaf, "dtype", None) == jax.dtypes.float0 else leaf

    return as_arrays(jax.tree.map(usable, grads))


def batch_shapes(example_batch: Batch) -> Batch:
    return shapes_of(as_batch(example_batch))


def check_static_count(name: str, value: Any) -> None:
    if not isinstance(value, jax.Array):  # `optax.inject_hyperparams` makes it one.
        check_count(name, value)


def require(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise ValueError(f"update must be given `{name}`, got None")


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)

"""What an optimizer that uses the Fisher matrix was made for, and a step's arguments in that light."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    AxisName,
    Batch,
    Model,
    PyTree,
    as_batch,
    check_choice,
    check_count,
    shapes_of,
)
from jaxconcepts.fisher import STRUCTURES
from jaxconcepts.fisher.estimators import Exact, Problem
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.optim._leaves import Leaves, select, trained_leaves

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

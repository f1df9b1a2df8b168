"""The running estimate of the Fisher matrix that both Fisher optimizers keep."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import Array, AxisName, Batch, Model, PyTree, as_arrays, check_choice, check_count
from jaxconcepts._network import Network
from jaxconcepts.fisher import STRUCTURES, estimators
from jaxconcepts.fisher.estimators import Problem
from jaxconcepts.likelihoods import Likelihood
from jaxconcepts.matrices import EigenKronecker

Leaves: TypeAlias = tuple[Array, ...]
"""States hold flat leaves, since `nnx.Optimizer` shows `init` another tree than `update`."""

MAX_AUTO_DENSE = 400
"""Up to this many parameters, a dense matrix at every step costs about a millisecond."""

_MAX_AUTO_EXACT = 16
MAX_FACTOR = 2048  # A wider factor takes longer to invert than the steps between two refreshes.


class Curvature(NamedTuple):
    """The running matrix and what was made of it when it was last refreshed."""

    matrix: PyTree
    inverse: PyTree
    estimates: Array
    """How many batches have gone into it."""
    next_refresh: Array
    key_data: Array


class Setup(NamedTuple):
    """What an optimizer was made for."""

    model: Model
    likelihood: Likelihood
    structure: str
    kind: str | None
    axis_name: AxisName

    def checked(self) -> "Setup":
        check_choice("structure", self.structure, ["auto", *STRUCTURES])
        return self

    def pose(self, params: PyTree, batch: Batch, key: Array) -> tuple[str, Problem]:
        """The structure that `"auto"` comes to, and this batch's problem on a tuple of leaves."""
        directions = estimators.directions_of(self.kind or "exact")
        problem = Problem.of(
            self.model, self.likelihood, params, batch, directions, key=key, axis_name=self.axis_name
        )
        structure = self.structure
        if structure == "auto":
            structure = "dense" if sum(leaf.size for leaf in problem.leaves) <= MAX_AUTO_DENSE else "kfac"
        return structure, dataclasses.replace(problem, treedef=jax.tree.structure(tuple(problem.leaves)))


def with_kind(problem: Problem, kind: str) -> Problem:
    return dataclasses.replace(
        problem, directions=estimators.Probed() if kind == "probed" else estimators.directions_of(kind)
    )


def has_few_outputs(problem: Problem) -> bool:
    return sum(map(math.prod, problem.terms[0].model.shapes)) <= _MAX_AUTO_EXACT


def network_of(problem: Problem) -> Network:
    """One example's trace where that is known to be right. Drawn directions are right on the batch's too."""
    return estimators.networks_of(problem)[0].any


def dense_of_batch(problem: Problem) -> PyTree:
    return estimators.dense(problem.compared())._replace(assumed=None)


def blend(old: PyTree, new: PyTree, decay: Array) -> PyTree:
    """The moving average. A `decay` of 0 forgets `old` entirely."""
    return (
        new
        if old is None
        else jax.tree.map(lambda a, b: (decay * a + (1 - decay) * b).astype(b.dtype), old, new)
    )


def running_ekfac(problem: Problem, old: PyTree, decay: Array) -> PyTree:
    """Running Kronecker factors, and the running spectrum carried over into their new eigenbasis."""
    factors = blend(old and old[0], estimators.kronecker(problem, MAX_FACTOR), decay)
    fresh = estimators.eigen_kronecker(problem, factors.decomposed().bases)
    if old is None:
        return factors, fresh
    overlaps = jax.tree.map(lambda new, before: new.mT @ before, fresh.bases, old[1].bases)
    carried = EigenKronecker(overlaps, old[1].spectrum, fresh.num_observations).diagonal()
    return factors, fresh._replace(spectrum=blend(carried, fresh.spectrum, decay))


def start(
    setup: Setup,
    params: PyTree,
    example_batch: Batch,
    key: Array | None,
    estimate: Callable[[str, Problem], tuple[PyTree, PyTree]],
) -> Curvature:
    """Zeros in the shapes of the matrix and the inverse that `estimate` would give."""
    if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
        raise ValueError(
            "params must be all that the model takes, got some hidden by `optax.masked` or "
            "`optax.partition`; to freeze parameters, let the model close over them"
        )
    key = jax.random.key(0) if key is None else key
    # `axis_env` lets a model with collectives be traced outside its `shard_map`.
    axes = [] if setup.axis_name is None else [(name, 1) for name in jax.tree.leaves(setup.axis_name)]
    trace = jax.make_jaxpr(lambda *args: estimate(*setup.pose(*args)), axis_env=axes, return_shape=True)
    _, shapes = trace(*shapes_of((params, example_batch, key)))
    matrix, inverse = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    zero = jnp.zeros((), jnp.int32)
    return Curvature(matrix, inverse, zero, zero, jax.random.key_data(key))


def step_key(curvature: Curvature) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(curvature.key_data), curvature.estimates)


def refreshed(
    curvature: Curvature,
    count: Array,
    every: Any,
    decay: Any,
    estimate: Callable[[PyTree, Array], tuple[PyTree, PyTree]],
    usable: Array | bool = True,
) -> Curvature:
    """The curvature after `estimate(old matrix, decay)`, if that is due and gives finite numbers."""

    def refresh() -> Curvature:
        # The first estimates are a plain mean, so the zeros of the start never count.
        estimates = curvature.estimates + 1
        matrix, inverse = estimate(curvature.matrix, jnp.minimum(decay, curvature.estimates / estimates))
        # Curvature changes fastest at the start, so the pauses grow with the steps taken.
        pause = jnp.minimum(every, 1 + count // 3).astype(count.dtype)
        new = Curvature(matrix, inverse, estimates, count + pause, curvature.key_data)
        return jax.lax.cond(all_finite((matrix, inverse)), lambda: new, lambda: curvature)

    return jax.lax.cond(usable & (count >= curvature.next_refresh), refresh, lambda: curvature)


def all_finite(tree: PyTree) -> Array:
    return jnp.isfinite(optax.tree.sum(tree))


def shapes_of(tree: PyTree) -> PyTree:
    def shape_of(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        return jax.ShapeDtypeStruct(
            leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        )

    return jax.tree.map(shape_of, as_arrays(tree))


def check_refresh_every(refresh_every: Any) -> None:
    if not isinstance(refresh_every, jax.Array):  # `optax.inject_hyperparams` makes it one.
        check_count("refresh_every", refresh_every)


def require(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise ValueError(f"update must be given `{name}`, got None")


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)

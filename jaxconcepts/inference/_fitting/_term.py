"""One batch and the model that reads it, passed over in chunks."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconcepts._core import (
    Array,
    PyTree,
    added,
    chunk_entries,
    jaxprs,
    observation_shape,
    on_cpu,
    over_chunks,
    pinned,
)
from jaxconcepts._network import Outputs, TracedModel
from jaxconcepts.inference._fitting._passes import ChunkPasses, Differentiation, FitData, HeadLoss, Units
from jaxconcepts.inference._linear_algebra import namespace
from jaxconcepts.inference._singularities import is_singular
from jaxconcepts.likelihoods import fields_per_example, with_fields

MAX_JACOBIAN_ENTRIES = 2**30
"""Of a model that cannot be split, whose Jacobian is held whole."""
_CPU_CHUNK_ENTRIES = 2**18  # So that a chunk's Jacobian stays in the cache.

Model = Callable[[Array, PyTree], Outputs]


class ChunkedTerm:
    """NumPy data stay where they are, and go to one compiled program a chunk at a time."""

    def __init__(
        self,
        model: Model,
        traced: jaxprs.Traced,
        losses: tuple[HeadLoss, ...],
        examples: FitData,
        params: Any,
    ) -> None:
        """`traced` is `model(params, examples.inputs)`."""
        types = traced.types
        self.shapes = [aval.shape for aval in types]
        self.size, self.entries = self.shapes[0][0], len(params) * sum(aval.size for aval in types)
        self._model, self._xp = model, namespace(params)
        self.losses, self.examples = _with_fields_moved(losses, examples, self.shapes, self._xp)

        equations = [eqn for eqn, _ in jaxprs.leaf_equations(traced.jaxpr.eqns)]
        values: list[Any] = [variable.aval for eqn in equations for variable in eqn.outvars]
        widest = max((aval.size for aval in values), default=0)
        entries = max(self.entries, len(params) * widest // 64, 1)
        budget = _CPU_CHUNK_ENTRIES if on_cpu() else chunk_entries() // 8
        # Below some rows for each parameter, adding up the square matrices would cost more than making them.
        self.chunk_size = max(budget * self.size // entries, 2 * len(params) ** 2 * self.size // entries, 2)
        if self.size > self.chunk_size and not self._is_splittable(params, types):
            self.chunk_size = self.size
            _check_whole(self.entries)

        forward_only = any(map(_has_while, traced.jaxpr.eqns))
        # Reverse mode would bring NaN from the branch that a `where` does not take.
        plain = not (forward_only or is_singular(traced) or any(map(_selects_floats, equations)))
        few_outputs = 4 * self.entries < len(params) ** 2 * self.size
        self._method = Differentiation(
            len(params), plain and few_outputs and self.size > self.chunk_size, forward_only
        )
        self._programs: dict[tuple[str, ...], Callable[..., Any]] = {}

    def run(self, passes: dict[str, Any], params: Any, units: Units, least: int = 0) -> tuple[PyTree, PyTree]:
        """The sums and the rows of the named `ChunkPasses`, from chunks of at `least` so many examples."""
        size = min(max(self.chunk_size, least), self.size)
        fixed: dict[str, Any] = {
            "names": tuple(passes),
            "model": self._model,
            "losses": self.losses,
            "method": self._method,
        }
        moving: dict[str, Any] = {"arguments": tuple(passes.values()), "params": params, "units": units}
        if self._xp is jnp:
            on_chunk = functools.partial(_on_chunk, **fixed, **moving)
            return over_chunks(lambda part, fresh: on_chunk(examples=part, fresh=fresh), self.examples, size)

        if tuple(passes) not in self._programs:
            self._programs[tuple(passes)] = pinned(_on_chunk, **fixed)
        program = functools.partial(self._programs[tuple(passes)], **moving)
        totals, rows = None, []
        for (sums, own), fresh in _one_ahead(self._dispatched(program, size)):
            sums = jax.tree.map(lambda leaf: np.asarray(leaf, float), sums)
            totals = sums if totals is None else added([totals, sums])
            rows.append(jax.tree.map(lambda leaf, fresh=fresh: np.asarray(leaf)[fresh], own))
        return totals, jax.tree.map(lambda *parts: np.concatenate(parts), *rows)

    def thinned(self, stride: int) -> "ChunkedTerm":
        """Every `stride`-th example, with the same programs."""
        term = copy.copy(self)
        term.examples = jax.tree.map(lambda leaf: np.ascontiguousarray(leaf[::stride]), self.examples)
        term.size = -(-self.size // stride)
        return term

    def weight_sums(self) -> list[tuple[Any, Any]]:
        """For each output, the total weight of its observations and how many have any."""

        def sums(weights: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
            weights = self._xp.asarray(1.0 if weights is None else weights)
            copies = float(math.prod(observation_shape(shape)[weights.ndim :]))
            return copies * weights.sum(dtype=float), copies * (weights != 0).sum(dtype=float)

        return list(map(sums, self.examples.weights, self.shapes))

    def _dispatched(self, program: Callable[..., Any], size: int) -> Iterator[tuple[Any, np.ndarray]]:
        """As in `over_chunks`, the last chunk overlaps the one before."""
        for start in range(0, max(self.size, 1), max(size, 1)):
            first = min(start, self.size - size)
            part = jax.tree.map(lambda leaf, first=first: leaf[first : first + size], self.examples)
            fresh = np.arange(first, first + size) >= start
            yield program(examples=part, fresh=fresh), fresh

    def _is_splittable(self, params: Any, types: list[Any]) -> bool:
        """A user's likelihood, like a model, may hold an array with a row for each example."""
        model = TracedModel(lambda own, inputs: self._model(own[0], inputs), [params], self.examples.inputs)

        def takes_a_part(loss: HeadLoss, aval: Any, targets: PyTree, fields: dict[str, Any]) -> bool:
            def nll(outputs: Array, targets: PyTree, fields: dict[str, Any]) -> Array:
                own = with_fields(loss.likelihood, fields)
                return (own if loss.joint is None else own.with_dispersion(1.0)).nll(outputs, targets)

            def part(leaf: Any) -> Any:
                return jax.ShapeDtypeStruct((self.chunk_size, *leaf.shape[1:]), leaf.dtype)

            try:
                jax.eval_shape(nll, *jax.tree.map(part, (aval, targets, fields)))
            except Exception:  # It may refuse in any way it likes.
                return False
            return True

        parts = self.losses, types, self.examples.targets, self.examples.fields
        return model.independent and all(map(takes_a_part, *parts))


def _on_chunk(
    names: tuple[str, ...], arguments: tuple[Any, ...], params: Array, units: Units, **chunk: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    with jax.default_matmul_precision("highest"):
        passes = ChunkPasses(params=params, units=units, **chunk)
        results = {name: getattr(passes, name)(own) for name, own in zip(names, arguments, strict=True)}
    rows = {name: results[name][1] for name in names if name in ChunkPasses.WITH_ROWS}
    return results | {name: results[name][0] for name in rows}, rows


def _one_ahead(results: Iterator[Any]) -> Iterator[Any]:
    """JAX works on the next chunk while Python adds up this one."""
    waiting = next(results)
    for result in results:
        yield waiting
        waiting = result
    yield waiting


def _with_fields_moved(
    losses: tuple[HeadLoss, ...], examples: FitData, shapes: list[tuple[int, ...]], xp: Any
) -> tuple[tuple[HeadLoss, ...], FitData]:
    """A likelihood's arrays that have a row for each example join the examples."""
    fields: tuple[Any, ...] = tuple(
        jax.tree.map(xp.asarray, fields_per_example(loss.likelihood, shape))
        for loss, shape in zip(losses, shapes, strict=True)
    )
    emptied = (
        loss._replace(likelihood=dataclasses.replace(loss.likelihood, **dict.fromkeys(own))) if own else loss
        for loss, own in zip(losses, fields, strict=True)
    )
    return tuple(emptied), examples._replace(fields=fields)


def _has_while(eqn: Any) -> bool:
    inner = (other for body, _ in jaxprs.bodies(eqn) for other in body.eqns)
    return eqn.primitive is lax.while_p or any(map(_has_while, inner))


def _selects_floats(eqn: Any) -> bool:
    return eqn.primitive is lax.select_n_p and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)


def _check_whole(entries: int) -> None:
    if entries > MAX_JACOBIAN_ENTRIES:
        raise ValueError(
            f"a model whose examples interact is not split, and may have {MAX_JACOBIAN_ENTRIES:,} outputs × "
            f"params, got {entries:,}; pass any array with a row for each example among the inputs"
        )

"""`jax.jit` for public functions, whose arguments mix arrays, lists, options and the user's own functions."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import take_current_trace

from jaxconcepts._core._inputs import as_arrays, as_batch, as_data, check_aligned, is_concrete
from jaxconcepts._core._programs import Bound, Cache, Opaque, Slot, program_for
from jaxconcepts._core._static import Skeleton, partition
from jaxconcepts._core._trees import is_function
from jaxconcepts._core._types import PyTree

P = ParamSpec("P")
R = TypeVar("R")

_MAX_VARIANTS = 1024
"""How many combinations of a function and its static options stay compiled."""
_MAX_SHAPES = 128
"""How many shapes of its batches a loop keeps programs for, within the process's memory maps."""


def compiled(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function, tracing its arrays and holding its strings and flags fixed.

    Numbers and lists of numbers become arrays, except in the arguments named in `static`. Those keep their
    Python numbers, so that the function can check them or branch on them, and still take arrays. They may
    also hold the user's functions and objects, which each call sees as they are then (see `_programs`).
    An argument named `batch` goes through `as_batch`, and one named `inputs` or `samples` through `as_data`.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = _converted(signature.bind(*args, **kwargs).arguments, static)
            arrays, skeleton, functions = _taken_apart(arguments, static)
            if not functions and skeleton.is_plain():
                return _jitted(function, skeleton)(arrays)
            if is_tracing():
                return _call(function, arguments)
            return program_for(function, skeleton, arrays, functions)(arrays)

        return wrapper

    return decorate


def precise(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Like `compiled`, with matrix products in full precision: GPUs and TPUs round them by default."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def unrounded(*args: P.args, **kwargs: P.kwargs) -> R:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        return compiled(*static)(unrounded)

    return decorate


def pinned(
    function: Callable[..., R], *, donate: Collection[str] = (), steady: Collection[str] = (), **fixed: Any
) -> Callable[..., R]:
    """`function(**fixed, **arguments)` for a loop, which traces the functions in `fixed` only for new shapes.

    The other arguments are given by name and are pytrees of arrays. Those named in `donate` are used up.
    They and those in `steady` keep their shapes and types, which are therefore not compared at each call.
    """
    if is_tracing():
        return lambda **arguments: _call(function, fixed | arguments)
    donate = () if is_transformed() else donate  # Under `vmap` a result may not fit where its argument was.
    held, rest, functions = _taken_apart(_converted(fixed, fixed), fixed)

    programs, unchanging = Cache(_MAX_SHAPES), {*donate, *steady}

    def prepare(arguments: dict[str, PyTree]) -> Callable[[list[Any]], R]:
        # Numbers in place of the arrays show where each comes to lie among the fixed ones.
        given, structure = jax.tree.flatten(arguments)
        numbers = [np.array(number) for number in range(len(given) + len(held))]
        numbered = jax.tree.unflatten(structure, numbers[: len(given)])
        spent = set(map(int, jax.tree.leaves([numbered[name] for name in donate])))
        numbers, skeleton = partition(numbered | rest.filled(numbers[len(given) :]))
        order = list(map(int, numbers))

        def arranged(given: list[Any]) -> list[Any]:
            return list(map((given + held).__getitem__, order))

        donated = tuple(place for place, number in enumerate(order) if number in spent)
        program = program_for(function, skeleton, arranged(given), functions, donated)
        return lambda given: program(arranged(given))

    def call(**arguments: PyTree) -> R:
        leaves, structure = jax.tree.flatten({k: v for k, v in arguments.items() if k not in unchanging})
        key = structure, *map(jax.typeof, leaves)
        return (programs.get(key) or programs.put(key, prepare(arguments)))(jax.tree.leaves(arguments))

    return call


def is_tracing() -> bool:
    """Whether operations are being gathered into a program, as under `jit`, rather than run."""
    return is_transformed() and not is_concrete(jax.lax.neg(np.int32(0)))


def is_transformed() -> bool:
    """Whether `jit`, `vmap` or any other transformation is under way, so that results cannot be read."""
    with take_current_trace() as current:
        return type(current).__name__ != "EvalTrace"


def _converted(arguments: dict[str, Any], static: Collection[str]) -> dict[str, Any]:
    def convert(name: str, value: Any) -> Any:
        if name in static:
            return _map_over_objects(
                lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, value
            )
        if name == "batch":
            return as_batch(value)
        return as_data(name, value) if name in ("inputs", "samples") else as_arrays(value)

    check_aligned("the arguments", [value for name, value in arguments.items() if name != "params"])
    return {name: convert(name, value) for name, value in arguments.items()}


def _taken_apart(
    arguments: dict[str, Any], static: Collection[str]
) -> tuple[list[Any], Skeleton, list[Callable[..., Any]]]:
    """The arrays, the rest, and the user's functions, each of which first takes the arrays that it holds."""
    functions: list[Callable[..., Any]] = []

    def replace(node: Any) -> Any:
        if _is_foreign_likelihood(node):
            return Opaque(node)
        if not is_function(node):
            return node
        arrays, rest = partition(node)
        functions.append(lambda arrays, /, *args, **kwargs: rest.filled(arrays)(*args, **kwargs))
        return Bound(Slot(len(functions) - 1), arrays)

    replaced = {
        name: _map_over_objects(replace, value) for name, value in arguments.items() if name in static
    }
    return *partition(arguments | replaced), functions


def _map_over_objects(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(
        function, tree, is_leaf=lambda node: is_function(node) or _is_foreign_likelihood(node)
    )


def _is_foreign_likelihood(node: Any) -> bool:
    """Its methods may close over anything, even if it is a pytree."""
    is_own = type(node).__module__.startswith("jaxconcepts.") and not getattr(node, "holds_user_code", False)
    return hasattr(node, "nll") and not is_own


def _call(function: Callable[..., R], arguments: dict[str, Any]) -> R:
    def on_device(leaf: Any) -> Any:
        return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

    return function(**_map_over_objects(on_device, arguments))


@functools.lru_cache(_MAX_VARIANTS)
def _jitted(function: Callable[..., R], skeleton: Skeleton) -> Callable[[list[Any]], R]:
    def run(arrays: list[Any]) -> R:
        return function(**skeleton.filled(arrays))

    run.__name__ = run.__qualname__ = function.__name__
    return jax.jit(run)

"""Compiled programs for calls that take a user's functions, found again by what those compute now.

Each call traces the user's functions on the arguments that they got the last time. If that gives the jaxprs
of an earlier call, its program runs on the arrays that they now close over. Only otherwise is the library's
own, far longer, function traced around them. An object with methods is opaque, so there the whole is traced.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import set_current_trace, take_current_trace

from jaxconcepts._core._fingerprints import fingerprint, same_constant
from jaxconcepts._core._static import Skeleton, Static, partition
from jaxconcepts._core._types import PyTree
from jaxconcepts._core.jaxprs import Traced, interpret, trace_abstract, trace_types

MAX_PROGRAMS = 32
"""A training loop's program takes some 230 memory maps, and Linux allows a process 65,530."""


class Slot(int):
    """Stands for the user's function of this number among the arguments."""


class Bound(NamedTuple):
    """A user's function among the arguments: its slot, and the arrays in it if it is a pytree."""

    slot: Slot
    arrays: list[Any]


class Opaque:
    """A user's object among the arguments, as one leaf."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Signature(NamedTuple):
    """How one of the user's functions was called."""

    slot: int
    skeleton: Skeleton
    types: tuple[Any, ...]
    precision: Any
    mesh: Any

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.precision), jax.sharding.use_abstract_mesh(self.mesh):
            yield


class _Recording:
    """The traces of the user's functions within one call, and the arrays that they close over."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.functions = functions
        self.traces: dict[_Signature, tuple[Traced, list[int]]] = {}
        self.constants: list[Any] = []
        self.complete = True
        """False once a function has been called in a way that cannot be repeated."""

    def add(self, signature: _Signature) -> tuple[Traced, list[int]]:
        """The function's trace, and the places of its constants among `constants`."""
        if signature not in self.traces:
            function = self.functions[signature.slot]
            traced = trace_types(lambda a, k: function(*a, **k), signature.skeleton, signature.types)
            earlier = [places for other, (_, places) in self.traces.items() if other.slot == signature.slot]
            self.traces[signature] = (
                traced,
                [
                    self._place(value, [places[index] for places in earlier if index < len(places)])
                    for index, value in enumerate(traced.consts)
                ],
            )
        return self.traces[signature]

    def key(self) -> Hashable:
        return tuple(
            (signature, fingerprint(traced.jaxpr), traced.results, tuple(places))
            for signature, (traced, places) in self.traces.items()
        )

    def _place(self, value: Any, candidates: list[int]) -> int:
        """Equal constants become one, so that traces on several batch sizes can be compared."""
        for place in candidates:
            if same_constant(self.constants[place], value):
                return place
        self.constants.append(value)
        return len(self.constants) - 1


class _Program(NamedTuple):
    run: Callable[..., list[Any]]
    """Of the constants and then the arguments' arrays."""
    results: Skeleton
    sources: list[Any]
    """For each constant its place in the recording, or the library's own array."""


class Cache:
    """The entries used most recently."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (value := self._entries.pop(key, None)) is not None:
                self._entries[key] = value
            return value

    def put(self, key: Hashable, value: Any) -> Any:
        with self._lock:
            self._entries[key] = value
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
            return value


_programs, _signatures = Cache(MAX_PROGRAMS), Cache(8 * MAX_PROGRAMS)


@jax.jit
def _setting() -> Static:
    """A token that changes with every setting for which JAX traces anew, such as 64 bits or the mesh."""
    return Static(object())


def program_for(
    function: Callable[..., Any],
    skeleton: Skeleton,
    arrays: Sequence[Any],
    functions: Sequence[Callable[..., Any]],
    donated: tuple[int, ...] = (),
) -> Callable[[Sequence[Any]], PyTree]:
    """`function(**skeleton.filled(arrays))`, with `functions` in its slots, compiled for such arrays."""
    types = tuple(map(jax.typeof, arrays))
    setting = _setting()
    call = function, skeleton, types, donated, setting
    if skeleton.is_plain() and (signatures := _signatures.get(call)) is not None:
        recording = _repeated(functions, signatures)
        if recording and (program := _programs.get((call, recording.key()))):
            return _bound(program, recording)

    recording = _Recording(functions)
    traced = _trace(function, skeleton, types, recording)
    places = {id(value): place for place, value in enumerate(recording.constants)}
    sources = [places.get(id(value), value) for value in traced.consts]
    found = {source for source in sources if isinstance(source, int)}
    if skeleton.is_plain() and recording.complete and len(found) == len(recording.constants):
        _signatures.put(call, tuple(recording.traces))
        key: Hashable = call, recording.key()
        kept = sources
    else:
        key, kept = (fingerprint(traced.jaxpr), traced.results, donated, setting), []
    program = _programs.get(key) or _programs.put(
        key, _Program(_compile(function.__name__, traced, donated), traced.results, kept)
    )
    return _bound(program._replace(sources=program.sources if kept else sources), recording)


def _repeated(functions: Sequence[Callable[..., Any]], signatures: Sequence[_Signature]) -> _Recording | None:
    recording = _Recording(functions)
    try:
        for signature in signatures:
            with signature.context():
                recording.add(signature)
    except Exception:  # These are other functions, which a whole trace will call as they need.
        return None
    return recording


def _trace(
    function: Callable[..., Any], skeleton: Skeleton, types: Sequence[Any], recording: _Recording
) -> Traced:
    def run(arrays: list[Any]) -> Any:
        with take_current_trace() as outermost:
            lifted: dict[int, Any] = {}

        def lift(place: int) -> Any:
            """A constant as a value of the outermost trace: an inner `jit` would bake it in."""
            if place not in lifted:
                with set_current_trace(outermost):
                    lifted[place] = checkpoint_name(recording.constants[place], "constant")
            return lifted[place]

        def recorded(slot: int, *args: Any, **kwargs: Any) -> Any:
            own, rest = partition((args, kwargs))
            if not rest.is_plain():
                recording.complete = False
                return recording.functions[slot](*args, **kwargs)
            context = jax.default_matmul_precision.value, jax.sharding.get_abstract_mesh()
            traced, places = recording.add(_Signature(slot, rest, tuple(map(jax.typeof, own)), *context))
            return traced.results.filled(interpret(traced.jaxpr, list(map(lift, places)), own))

        return function(**_restored(skeleton.filled(arrays), recorded))

    return trace_abstract(run, list(types))


def _restored(arguments: PyTree, call: Callable[..., Any]) -> PyTree:
    """The arguments with their objects, and with `call(slot, arrays, ...)` for each function."""

    def is_bound(node: Any) -> bool:
        return isinstance(node, Bound)

    def restore(node: Any) -> Any:
        if not is_bound(node):
            return node.value if isinstance(node, Opaque) else node
        return jax.tree_util.Partial(functools.partial(call, node.slot), node.arrays)

    return jax.tree.map(restore, arguments, is_leaf=is_bound)


def _compile(name: str, traced: Traced, donated: tuple[int, ...]) -> Callable[..., list[Any]]:
    jaxpr = traced.jaxpr

    def run(consts: list[Any], *arrays: Any) -> list[Any]:
        return interpret(jaxpr, consts, arrays)

    run.__name__ = run.__qualname__ = name
    return jax.jit(run, donate_argnums=[1 + index for index in donated])


def _bound(program: _Program, recording: _Recording) -> Callable[[Sequence[Any]], PyTree]:
    consts = [
        recording.constants[source] if isinstance(source, int) else source for source in program.sources
    ]
    return lambda arrays: program.results.filled(program.run(consts, *arrays))

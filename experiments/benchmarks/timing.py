"""Time contenders in turns, so that a noisy machine slows them all alike."""

import pathlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def take_turns(contenders: Mapping[str, Callable[[], Any]], rounds: int = 21) -> dict[str, float]:
    """Each contender's median seconds a call, after a first call that compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, call in contenders.items():
            seconds[name].append(_seconds(call))
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def work_clock() -> float:
    """On a CPU the seconds of all cores together, which other programs hardly change. Else the clock's."""
    return time.process_time() if jax.default_backend() == "cpu" else time.perf_counter()


def work_in_turns(calls: Sequence[Callable[[], Any]], seconds: float = 0.1) -> list[float]:
    """Each call's median work, over at least five rounds and about `seconds`, after one that compiles."""
    jax.block_until_ready([call() for call in calls])
    times, end = [], work_clock() + seconds
    while len(times) < 5 or work_clock() < end:
        times.append([_seconds(call, work_clock) for call in calls])
    return list(map(statistics.median, zip(*times, strict=True)))


def speed_ups(
    function: Callable[..., Any], args: Sequence[Any], peers: Mapping[str, Callable[[], Any]], rounds: int = 7
) -> str:
    """A report on the function, jitted and bare, beside the fastest peer.

    Each runs in a block of its own and shows its best, since PyTorch's idle threads slow whatever follows.
    """
    jitted = jax.jit(function)
    first = _seconds(lambda: jitted(*args))
    calls = {**peers, "jitted": lambda: jitted(*args), "bare": lambda: function(*args)}
    seconds = {name: min(_seconds(call) for _ in range(rounds + 1)) for name, call in calls.items()}
    times = ", ".join(f"{name} {1e3 * own:.1f} ms" for name, own in seconds.items())
    ratios = (f"{min(map(seconds.get, peers)) / seconds[name]:.1f} {name}" for name in ("jitted", "bare"))
    return f"{' and '.join(ratios)} ({times}, first call {first:.1f} s)"


def _seconds(call: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    jax.block_until_ready(call())
    return clock() - start


def working_memory(function: Callable[..., Any], *args: Any) -> int:
    """The bytes that XLA reserves for a call, beyond its arguments and results."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def status(field: str) -> float:
    """A figure of Linux's about this process, in MiB."""
    rows = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(row.split()[1]) for row in rows if row.startswith(field)) / 1024

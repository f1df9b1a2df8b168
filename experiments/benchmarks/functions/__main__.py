"""Every public function beside its nearest peer or the plain formula. Arguments pick names by their start."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.functions import formulas, networks
from experiments.benchmarks.functions.case import Case
from experiments.benchmarks.timing import work_in_turns

COLUMNS = "Function", "Peer", "Bare, small", "Bare, large", "Jitted, small", "Jitted, large"
COLUMNS += "Gradient, large", "Compiling"


def cell(ours: float, peer: float) -> str:
    """Our time, and in brackets its ratio to the peer's."""
    unit, scale = ("s", 1) if ours >= 0.1 else ("ms", 1e3) if ours >= 1e-4 else ("µs", 1e6)
    return f"{float(f'{ours * scale:.2g}'):g} {unit} ({float(f'{ours / peer:.2g}'):g})"


def timed(functions: list[Callable[..., Any]], args: tuple[Any, ...]) -> str:
    return cell(*work_in_turns([functools.partial(function, *args) for function in functions]))


def compiled(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Callable[..., Any], float]:
    """The jitted function, and the processor's seconds for tracing and compiling it."""
    jitted, began = jax.jit(lambda *args: function(*args)), time.process_time()
    jitted.lower(*args).compile()
    return jitted, time.process_time() - began


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of the sum of squares, since that of a softmax's sum is 0."""
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(function(*args) ** 2)))


def check(name: str, case: Case) -> None:
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        results = [jax.tree.leaves(function(*case.args)) for function in case[:2]]
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-3 * np.abs(theirs).max(), err_msg=name)


def row(name: str, small: Case, large: Case) -> list[str]:
    jitted, gradient, compiling = ["", ""], "", ""
    if small.jits:
        for index, case in enumerate([small, large]):
            functions, seconds = zip(*(compiled(function, case.args) for function in case[:2]), strict=True)
            jitted[index], compiling = timed(list(functions), case.args), compiling or cell(*seconds)
    bare = [timed([case.ours, case.peer], case.args) for case in (small, large)]
    if large.gradient:
        gradient = timed([with_gradient(large.ours), with_gradient(large.peer)], large.args)
    if large.agree:
        check(name, large)
    return [f"`{name}`", small.peer_name, *bare, *jitted, gradient, compiling]


def main(prefixes: tuple[str, ...]) -> None:
    # JAX hands all but the smallest programs to another thread, which takes longer than they do.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for module in formulas, networks:
        if prefixes and not any(own.split(".")[0] in module.MODULES for own in prefixes):
            continue
        small, large = module.cases(False), module.cases(True)
        for number, name in enumerate(small, 1):
            if name.startswith(prefixes or ""):
                print("|", " | ".join(row(name, small[name], large[name])), "|", flush=True)
            if number % 16 == 0:
                jax.clear_caches()  # Thousands of programs would use up the process's memory maps.


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))

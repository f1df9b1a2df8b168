"""What the experiments share: the command line, sweeps and tuning, tables and figures."""

import argparse
import itertools
import pathlib
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats
from tqdm import tqdm

T = TypeVar("T")
Results = dict[str, Any]  # Measurements by name, with the seeds along axis 0.
Comparison = dict[Any, Results]  # The same for each contender.


class Options(NamedTuple):
    seed: int = 0
    quick: bool = False
    out: pathlib.Path = pathlib.Path("results")

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def seeds(self, full: int = 5, quick: int = 2) -> range:
        """The seeds of the repeats. Runs with different `--seed` share none."""
        count = self.pick(full, quick)
        return range(self.seed * count, (self.seed + 1) * count)


def command_line(description: str | None) -> Options:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seed", type=int, help="of the splits, the weights and the batches (default 0)")
    parser.add_argument("--quick", action="store_true", help="fewer seeds, settings and steps")
    parser.add_argument("--out", type=pathlib.Path, help="the folder for figures (default results)")
    parser.set_defaults(**Options()._asdict())
    options = Options(**vars(parser.parse_args()))
    if options.seed < 0:
        parser.error(f"--seed must be at least 0, got {options.seed}")
    return options


def sweep(label: str, run: Callable[..., Results], *axes: Sequence[Any]) -> Results:
    """`run` at each combination of the axes' values, stacked with a leading axis for each."""
    points = tqdm(list(itertools.product(*axes)), desc=label, unit="run", leave=False)
    return _stack([jax.block_until_ready(run(*point)) for point in points], tuple(map(len, axes)))


def _stack(runs: Sequence[Any], shape: tuple[int, ...]) -> Any:
    if isinstance(runs[0], dict):  # JAX would sort the keys, which are the rows of a table.
        return {name: _stack([run[name] for run in runs], shape) for name in runs[0]}
    return jax.tree.map(lambda *leaves: np.reshape(leaves, shape + np.shape(leaves[0])), *runs)


def best(runs: Results, settings: Sequence[Any], by: str = "validation_error") -> Results:
    """Of runs shaped `(settings, seeds, ...)`, those of the `"setting"` with the lowest mean of `by`."""
    index = np.nanargmin(runs[by].mean(axis=1))
    return {name: values[index] for name, values in runs.items()} | {"setting": settings[index]}


def tune(
    label: str,
    run: Callable[..., Results],
    settings: Sequence[Any],
    seeds: range,
    by: str = "validation_error",
) -> Results:
    """The best of `run(setting, seed)`, as judged on the validation data."""
    return best(sweep(label, run, settings, seeds), settings, by)


def column(comparison: Comparison, name: str) -> dict[Any, Any]:
    return {contender: results[name] for contender, results in comparison.items()}


def clearly_below(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether `a` is below `b` by more than chance: a one-sided t-test at 5%, paired by seed."""
    gap = np.asarray(b, float) - a
    return bool(gap.mean() > stats.t.ppf(0.95, len(gap) - 1) * stats.sem(gap))


def peak_gib() -> float:
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def costed(label: str, call: Callable[[], T]) -> T:
    """The call's result. Prints its time on all cores together, compiling included, and the peak memory."""
    start = time.process_time()
    result = jax.block_until_ready(call())
    print(f"{label}: {time.process_time() - start:.3g} CPU seconds, peak {peak_gib():.1f} GiB", flush=True)
    return result


def answer(question: str, yes: Any) -> None:
    print(f"{question} {'Yes' if yes else 'No'}.")


def table(corner: str, rows: Comparison, *names: str) -> None:
    """Print the named measurements of each row. An array shows as its mean ± standard deviation."""
    lines = [[corner, *(name.replace("_", " ") for name in names)]]
    lines += [[_cell(label), *(_cell(row[name]) for name in names)] for label, row in rows.items()]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("   ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_cell, value))
    if isinstance(value, str | int):
        return str(value)
    if np.ndim(value) == 0:
        return f"{value:.4g}"
    # Taking one value away first makes the spread of equal values exactly 0.
    return f"{np.mean(value):.4g} ± {np.std(value - value[0], ddof=1):.2g}"


def panels(title: str, columns: int, rows: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(min(4 + 3 * columns, 12), 0.5 + 3.2 * rows), layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns)


def bands(axes: Axes, x: Any, curves: Mapping[str, np.ndarray], **labels: Any) -> None:
    """Draw curves shaped `(seeds, len(x))` as a median and a band."""
    for label, values in curves.items():
        low, median, high = np.percentile(values, [10, 50, 90], axis=0)
        (line,) = axes.plot(x, median, label=label, marker="o" if len(x) < 10 else None, markersize=4)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(**labels)
    axes.legend(fontsize="small")
    _caption(axes, "Lines are medians, and bands span the middle 80% of the runs.")


def dots(axes: Axes, groups: Mapping[str, np.ndarray], **labels: Any) -> None:
    """Draw a row for each contender, with a dot for each seed and a stroke at their mean."""
    for row, values in enumerate(groups.values()):
        axes.plot(values, np.full(len(values), row), "o", alpha=0.5)
        axes.plot(np.mean(values), row, "k|", markersize=16)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(ylim=(len(groups) - 0.5, -0.5), **labels)
    _caption(axes, "Dots in a row are runs, and the stroke is their mean.")


def _caption(axes: Axes, sentence: str) -> None:
    caption = axes.figure.get_supxlabel()
    if sentence not in caption:
        axes.figure.supxlabel(f"{caption} {sentence}".strip(), fontsize="small")


def save(figure: Figure, options: Options, script: str) -> None:
    path = options.out / f"{pathlib.Path(script).stem}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"saved {path}")

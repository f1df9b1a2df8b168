"""An `Estimate` as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxconcepts._core import restricted
from jaxconcepts.inference._labels import decoded, row_names
from jaxconcepts.inference._vector import ravel


def summary_of(fit: Any, names: Sequence[str] | Mapping[str, str] | None, level: float) -> str:
    """`Estimate.summary` for one fit whose arrays are NumPy's."""
    estimates = restricted(fit.params, fit.standard_errors)
    rows, df = row_names(estimates, decoded(fit.labels), names), float(fit.degrees_of_freedom)
    low, high = fit.intervals(level)
    table = [
        ("estimate", 6, estimates),
        ("std error", 4, fit.standard_errors),
        ("z" if df == np.inf else "t", 3, fit.z_values()),
        ("p", 3, fit.p_values()),
        (f"{50 - 50 * level:.4g}%", 4, low),
        (f"{50 + 50 * level:.4g}%", 4, high),
        *zip(["profile from", "to"], [4, 4], fit.profile_intervals or (), strict=False),
    ]
    columns = [[title, *(f"{x:.{digits}g}" for x in ravel(tree))] for title, digits, tree in table]
    for row in np.flatnonzero(ravel(fit.at_bound)) + 1 if fit.at_bound is not None else ():
        columns[1][row] = "fixed" if columns[1][row] == "0" else "at bound"
        for column in columns[2:6]:
            column[row] = ""
    aligned = [[name.ljust(max(map(len, rows))) for name in ["", *rows]]]
    aligned += [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(cells).rstrip() for cells in zip(*aligned, strict=True)]
    return "\n".join([*lines, *_footer(fit, len(rows))])


def _footer(fit: Any, size: int) -> list[str]:
    facts = {"observations": fit.num_observations, "AIC": fit.aic, "BIC": fit.bic}
    if fit.degrees_of_freedom < np.inf:
        facts["degrees of freedom"] = fit.degrees_of_freedom
    known = [f"{name} {value:.6g}" for name, value in facts.items() if not np.isnan(value)]
    errors = jax.tree.leaves(fit.dispersion_error)
    for (path, value), error in zip(jax.tree.leaves_with_path(fit.dispersion), errors, strict=True):
        if value != 1 and not np.isnan(value):
            spread = "" if np.isnan(error) else f" ± {error:.4g}"
            known.append(f"dispersion{jax.tree_util.keystr(path)} {value:.6g}{spread}")
    outcome = f"{'converged' if fit.converged else 'did not converge'} in {int(fit.steps)} steps"
    last = f"log likelihood {fit.log_likelihood:.6g}, rank {int(fit.rank)} of {size}, {outcome}"
    return [*filter(None, [", ".join(known)]), last + ("" if fit.converged else f": {fit.reason}")]

"""What a maximum-likelihood fit found, and the tests and intervals that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtr, ndtri

from jaxconcepts._core import Array, PyTree, in_range


class Estimate(NamedTuple):
    """The result of `maximum_likelihood`. Its tests and intervals are Wald's, from the normal distribution.

    Attributes:
        params: The estimate, shaped like the start.
        standard_errors: The same pytree: `inf` for an unidentified parameter, NaN unless `converged`.
        covariance: A square array in `ravel_pytree` order. An unidentified parameter has `inf` on the
            diagonal and NaN in the rest of its row and column.
        log_likelihood: The weighted sum over all observations, constants included.
        converged: Whether a maximum was found.
        steps: The trial steps taken.
        rank: How many combinations of the parameters the data identify.
    """

    params: PyTree
    standard_errors: PyTree
    covariance: Array
    log_likelihood: Array
    converged: Array
    steps: Array
    rank: Array

    def z_values(self) -> PyTree:
        """Each estimate over its standard error."""
        return jax.tree.map(jnp.divide, self.params, self.standard_errors)

    def p_values(self) -> PyTree:
        """`2Φ(−|z|)`: the chance of so large an estimate, were the parameter 0."""
        return jax.tree.map(lambda z: 2 * ndtr(-jnp.abs(z)), self.z_values())

    def intervals(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and the upper ends of the confidence intervals, each shaped like `params`."""
        width = -ndtri((1 - in_range("level", level, 0, 1)) / 2)

        def end(sign: int) -> PyTree:
            return jax.tree.map(lambda x, error: x + sign * width * error, self.params, self.standard_errors)

        return end(-1), end(1)

    def summary(self, names: Sequence[str] | None = None, *, level: float = 0.95) -> str:
        """A table with a row for each parameter, named by its path in the pytree or else by `names`."""
        if np.ndim(self.converged):
            raise ValueError(f"summary describes one fit, got a batch of shape {np.shape(self.converged)}")
        paths = _paths(self.params)
        if names is not None and len(names) != len(paths):
            raise ValueError(f"names must name each of the {len(paths)} parameters, got {len(names)}")
        trees = self.params, self.standard_errors, self.z_values(), self.p_values(), *self.intervals(level)
        columns = [
            [title, *(f"{value:.{digits}g}" for value in np.asarray(ravel_pytree(tree)[0]))]
            for title, digits, tree in zip(
                ["estimate", "std error", "z", "p", f"{50 - 50 * level:.4g}%", f"{50 + 50 * level:.4g}%"],
                [6, 4, 3, 3, 4, 4],
                trees,
                strict=True,
            )
        ]
        labels = ["", *(paths if names is None else map(str, names))]
        aligned = [[label.ljust(max(map(len, labels))) for label in labels]]
        aligned += [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        outcome = "converged" if self.converged else "did not converge"
        footer = (
            f"log likelihood {float(self.log_likelihood):.6g}, rank {int(self.rank)} of {len(paths)}, "
            f"{outcome} in {int(self.steps)} steps"
        )
        return "\n".join([*map("  ".join, zip(*aligned, strict=True)), footer])


def _paths(params: PyTree) -> list[str]:
    """A name for each number, such as `layer.w[0,1]`."""
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "params")
        + (f"[{','.join(map(str, index))}]" if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(np.shape(leaf))
    ]

"""What a maximum-likelihood fit found, and the tests and intervals that follow from it."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import Array, PyTree, align, in_range, is_concrete, restricted
from jaxconcepts.inference._delta_method import delta_method
from jaxconcepts.inference._labels import decoded, row_names
from jaxconcepts.inference._linear_algebra import namespace
from jaxconcepts.inference._precision import in_data_precision
from jaxconcepts.inference._status import Status, describe
from jaxconcepts.inference._student import half_width, two_tails
from jaxconcepts.inference._summary import summary_of


class DerivedQuantity(NamedTuple):
    """A function's value at the estimate and its standard error, both pytrees like what it returns."""

    value: PyTree
    standard_error: PyTree


class Estimate(NamedTuple):
    """The result of `maximum_likelihood` and `fit_density`. Printed, it shows its `summary`.

    A fit in 64 bits holds NumPy arrays, unless `jax_enable_x64` is on.

    Attributes:
        params: The estimate, shaped like the start, with `None` for a leaf outside `mask`.
        standard_errors: The same pytree: `inf` for an unidentified parameter, 0 for a fixed one, NaN for one
            that ends on a bound, and NaN for all unless `converged`.
        covariance: A square array in `ravel_pytree` order. An unidentified parameter has `inf` on the
            diagonal and NaN in the rest of its row and column.
        log_likelihood: The weighted sum over all observations, constants included.
        converged: Whether a maximum was found. `reason` says why not.
        steps: The trial steps taken.
        rank: How many combinations of the free parameters the data identify.
        dispersion: `φ`, or 1 if there is none. For `gaussian()` it is the variance, and for one with a `std`
            the factor on `std²`. For several likelihoods it is a pytree like them.
        dispersion_error: Its standard error if it is fitted with the parameters, else NaN.
        degrees_of_freedom: Those of Student's t, which tests and intervals use where a scale is estimated.
            Otherwise it is `inf`, for the normal distribution.
        num_observations: Their total weight.
        num_estimated: The number of parameters that `aic` and `bic` count.
        at_bound: A pytree like `params`: whether a bound holds the parameter.
        profile_intervals: The lower and upper ends, each like `params`, if the fit was given `profile=`.
        status: The numbers behind `reason`.
        covariance_root: A square `R` with `R Rᵀ` the covariance. `derived` loses half as many digits with it.
        null_space: The directions that the data do not identify, as columns among columns of zeros.
        labels: The names of a data frame's columns and of the terms, as bytes.
    """

    params: PyTree
    standard_errors: PyTree
    covariance: Array
    log_likelihood: Array
    converged: Array
    steps: Array
    rank: Array
    dispersion: PyTree = np.nan
    dispersion_error: PyTree = np.nan
    degrees_of_freedom: Any = np.inf
    num_observations: Any = np.nan
    num_estimated: Any = np.nan
    at_bound: PyTree = None
    profile_intervals: tuple[PyTree, PyTree] | None = None
    status: Any = None
    covariance_root: Any = None
    null_space: Any = None
    labels: Any = None

    @property
    def aic(self) -> Array:
        """Akaike's criterion, `2k − 2·log_likelihood`. As in statsmodels, k leaves out an estimated scale."""
        return 2 * self.num_estimated - 2 * self.log_likelihood

    @property
    def bic(self) -> Array:
        """Schwarz's criterion, `k·log n − 2·log_likelihood`."""
        count = self.num_observations
        return self.num_estimated * namespace(count).log(count) - 2 * self.log_likelihood

    @property
    def reason(self) -> str:
        """Why the fit stopped. It names the first bad row, or the parameter whose derivative is NaN."""
        self._check_single("reason")
        if self.converged or self.status is None:
            return "converged" if self.converged else describe([Status.UNKNOWN, 0, 0], [], [])
        labels = decoded(self.labels)
        return describe(self.status, row_names(self._fitted(), labels, None), labels.terms)

    def z_values(self) -> PyTree:
        """Each estimate over its standard error. It is a t value if `degrees_of_freedom` is finite."""

        def ratio(x: Any, error: Any, held: Any) -> Any:
            return namespace(x).where(held, np.nan, x / error)

        held = jax.tree.map(lambda _: False, self._fitted()) if self.at_bound is None else self.at_bound
        with np.errstate(all="ignore"):
            return jax.tree.map(ratio, self._fitted(), self.standard_errors, held)

    def p_values(self) -> PyTree:
        """The chance of so large an estimate, of either sign, were the parameter 0."""
        return jax.tree.map(
            lambda z: _by_scipy_if_known(two_tails, z, _for_each_fit(self.degrees_of_freedom, z)),
            self.z_values(),
        )

    def intervals(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and the upper ends of Wald's confidence intervals, each shaped like `params`."""
        width = _by_scipy_if_known(half_width, in_range("level", level, 0, 1), self.degrees_of_freedom)

        def end(sign: int) -> PyTree:
            return jax.tree.map(
                lambda x, error: x + sign * _for_each_fit(width, x) * error,
                self._fitted(),
                self.standard_errors,
            )

        return end(-1), end(1)

    def derived(self, function: Callable[[PyTree], PyTree]) -> DerivedQuantity:
        """`function(params)` and its standard error by the delta method, `√(∇fᵀ·covariance·∇f)`.

        The error is `inf` if the data do not identify the quantity, and NaN if it depends on a parameter
        that ends on a bound.

        Examples:
            >>> batch = [0, 1, 2, 3], [1, 3, 4, 8]
            >>> fit = jc.inference.maximum_likelihood(jnp.polyval, jc.likelihoods.gaussian(), [0, 0], batch)
            >>> print("{:.3f} ± {:.3f}".format(*fit.derived(lambda p: -p[1] / p[0])))
            -0.318 ± 0.412
        """
        self._check_single("derived")
        parts = self.params, self.standard_errors, self.covariance_root, self.null_space
        return DerivedQuantity(
            *in_data_precision(lambda _: delta_method(function, *parts), self.standard_errors)
        )

    def summary(self, names: Sequence[str] | Mapping[str, str] | None = None, *, level: float = 0.95) -> str:
        """A table with a row for each parameter.

        Args:
            names: New names for the rows: a dictionary from their own, or a list if the order is in no doubt.
                Their own are the parameters' paths in the pytree, or the data frame's columns.
            level: That of the intervals.
        """
        self._check_single("summary")
        return summary_of(jax.device_get(self), names, level)

    def __repr__(self) -> str:
        with contextlib.suppress(ValueError, TypeError):  # A batch of fits, a template or a traced one.
            return self.summary()
        return f"Estimate({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    def _fitted(self) -> PyTree:
        return restricted(self.params, self.standard_errors)

    def _check_single(self, name: str) -> None:
        if np.ndim(self.converged):
            raise ValueError(f"{name} describes one fit, got a batch of shape {np.shape(self.converged)}")

    def _migrate(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored if "status" in stored else stored | _since_the_first_release(stored, self)

    def _template_for(self, stored: dict[str, Any]) -> "Estimate":
        return self._replace(labels=np.zeros(np.shape(stored["labels"]), np.uint8))


def _for_each_fit(array: Any, leaf: Any) -> Any:
    """One number for each of a batch of fits, made to broadcast against a leaf of theirs."""
    return array if not np.ndim(array) else align(array, leaf.ndim)


def _by_scipy_if_known(function: Callable[[Any, Any], Any], x: Any, df: Any) -> Any:
    """SciPy's is quicker and more exact, wherever the values are known."""
    if namespace(x, df) is np or not (is_concrete(x) and is_concrete(df)):
        return function(x, df)
    return jax.device_put(function(np.asarray(x), np.asarray(df)).astype(jnp.result_type(x, df)))


def _since_the_first_release(stored: dict[str, Any], template: Estimate) -> dict[str, Any]:
    """The fields that it lacked. Its tests were normal, and it kept no dispersion or sample size."""
    covariance, converged = np.asarray(stored["covariance"]), np.asarray(stored["converged"])
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    scale = np.sqrt(np.where(np.isfinite(variances) & (variances > 0), variances, 1))[..., None]
    values, vectors = np.linalg.eigh(np.where(np.isfinite(covariance), covariance, 0) / scale / scale.mT)
    root = scale * vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
    missing = np.full(converged.shape, np.nan, covariance.dtype)
    return {
        **dict.fromkeys(["dispersion", "dispersion_error", "num_observations"], missing),
        "degrees_of_freedom": np.full_like(missing, np.inf),
        "num_estimated": stored["rank"],
        "at_bound": jax.tree.map(lambda leaf: np.zeros(np.shape(leaf), bool), template.at_bound),
        "status": np.where(converged, Status.CONVERGED, Status.UNKNOWN)[..., None] * np.array([1, 0, 0]),
        "covariance_root": np.where(np.isnan(variances)[..., None], np.nan, root),
        "null_space": np.isinf(variances)[..., None] * np.eye(variances.shape[-1], dtype=covariance.dtype),
        "labels": np.zeros((*converged.shape, 0), np.uint8),
    }

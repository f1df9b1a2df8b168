"""A posterior from a model and its data, with the noise and the prior chosen."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts import fisher
from jaxconcepts._core import (
    Array,
    ArrayLike,
    Batch,
    Model,
    PyTree,
    as_arrays,
    as_batch,
    check_choice,
    nan_where,
    refuse_if,
    static_mask,
)
from jaxconcepts.gradients import batches_of
from jaxconcepts.inference._posterior._laplace import Laplace, check_prior, laplace
from jaxconcepts.inference._posterior._tuning import Tuner
from jaxconcepts.inference._precision import in_data_precision
from jaxconcepts.likelihoods import Likelihood

_STRUCTURES = "auto", *(name for name in fisher.STRUCTURES if name != "operator")
_NEEDS_VALIDATION = (
    "validation must be given for this classifier, got None: it makes too few mistakes on its own data for "
    "the evidence to choose a calibrated prior; pass held-out examples as validation=, or a prior_precision"
)


def posterior(
    model: Model,
    likelihood: Likelihood,
    params: PyTree,
    data: Any,
    *,
    structure: str = "auto",
    mask: Any = None,
    validation: Any = None,
    prior_precision: ArrayLike | None = None,
    key: Array | None = None,
    **options: Any,
) -> Laplace:
    """The Laplace approximation around trained parameters, in one call.

    A noise that the likelihood leaves open is the one that maximises the evidence, and is the result's
    `dispersion`. So is the prior, unless it is given or there is `validation`. A classifier that has fitted
    its data too well for that is refused. Float64 NumPy data are worked on in 64 bits.

    Args:
        model: `model(params, inputs) -> outputs`. Several outputs add their total information.
        likelihood: The distribution of a target given its outputs.
        params: The trained parameters.
        data: The training data, as a batch or an iterable of batches, which are kept in memory.
        structure: A stored structure of `fisher`. `"auto"` is dense up to 2,048 parameters, and else
            `"ekfac"`.
        mask: As in optax, the leaves that are uncertain, such as the last layer's.
        validation: Held-out data. The prior is then the one whose linearised model predicts them best.
        prior_precision: τ in the prior `N(0, I/τ)`.
        key: For the draws that probe many outputs or score `validation`. The default is a fixed one.
        **options: For `fisher.accumulate`, such as `progress` or `kind`. That is `"exact"` for a whole matrix
            or up to 32 outputs an example, and else `"probed"`.

    Examples:
        >>> x, y = np.array([1.0, 2.0, 3.0, 4.0]), np.array([2.1, 3.9, 6.2, 7.9])
        >>> result = jc.inference.posterior(jnp.multiply, jc.likelihoods.gaussian(), 2.0, (x, y))
        >>> mean, variance = result.predict(jnp.multiply, [10.0])
        >>> print(f"{mean[0]:.1f} ± {variance[0] ** 0.5:.2f}, noise {result.dispersion**0.5:.2f}")
        20.0 ± 0.28, noise 0.15
    """
    check_choice("structure", structure, _STRUCTURES)
    if prior_precision is not None and validation is not None:
        raise ValueError("validation chooses the prior, so prior_precision must be None with it, got both")
    check_prior(prior_precision)
    batches = list(batches_of("data", data, likelihood))
    held_out = None if validation is None else list(batches_of("validation", validation, likelihood))
    if not batches or held_out == []:
        raise ValueError("data and validation must hold at least one batch, got none")
    key = jax.random.key(0) if key is None else key

    def run(cast: Callable[[PyTree], PyTree]) -> Laplace:
        def converted(batches: Sequence[Batch]) -> list[Batch]:
            return [cast(as_batch(batch)) for batch in batches]

        own = cast(as_arrays(params))
        tuner = Tuner(
            model, likelihood, own, converted(batches), {"mask": static_mask(mask, own), "key": key} | options
        )
        tuner = tuner.with_structure(structure)
        given = None if prior_precision is None else as_arrays(prior_precision)
        if held_out is not None:
            given = tuner.validated_precision(converted(held_out), key)
        overfits = tuner.overfits() if given is None else jnp.array(False)
        refuse_if(overfits, _NEEDS_VALIDATION)
        fitted = tuner.fitted(given)
        fitted = fitted._replace(prior_precision=nan_where(overfits, fitted.prior_precision))
        return laplace(*fitted[:3])._replace(dispersion=fitted.dispersion)

    return in_data_precision(run, batches, (params, held_out, prior_precision))

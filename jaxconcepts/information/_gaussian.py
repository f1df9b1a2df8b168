"""The KL divergence between Gaussians."""

import functools

import jax.numpy as jnp

from jaxconcepts._core import Array, ArrayLike, as_float, compiled, float_type, numerics, spread
from jaxconcepts.information import _measures


@compiled("base")
def gaussian_kl(
    mean_p: ArrayLike,
    log_std_p: ArrayLike,
    mean_q: ArrayLike,
    log_std_q: ArrayLike,
    *,
    base: float | None = None,
) -> Array:
    """`KL(p ‖ q) = log(σq/σp) + (σp² + (μp − μq)²) / (2σq²) − ½`, elementwise.

    The arguments must broadcast to the shape of the largest, so a prior may be given as scalars.

    Returns:
        An array of that shape, in nats, or in bits with `base=2`. An argument that is not finite gives NaN.

    Examples:
        >>> print(jc.information.gaussian_kl([0.0, 2.0], [0.0, 0.0], 0.0, 0.0))
        [0. 2.]
    """
    named = {"mean_p": mean_p, "log_std_p": log_std_p, "mean_q": mean_q, "log_std_q": log_std_q}
    arrays = {name: as_float(name, value) for name, value in named.items()}
    shape = max((array.shape for array in arrays.values()), key=lambda s: (len(s), 0 in s, s))
    parts = [spread(name, array, shape).astype(float_type(*named.values())) for name, array in arrays.items()]
    valid = functools.reduce(jnp.logical_and, map(jnp.isfinite, parts))
    mean_p, log_std_p, mean_q, log_std_q = (jnp.where(valid, part, 0) for part in parts)
    distance = numerics.standardize(mean_p - mean_q, log_std_q)
    nats = (numerics.phi(2 * (log_std_p - log_std_q)) + distance**2) / 2
    return _measures.in_base(nats, base, valid[..., None], *parts, axis=())

"""The likelihood of a real number that may be an outlier."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxconcepts._core import Array, ArrayLike, as_float, compiled, only_valid, same_shape
from jaxconcepts._core.numerics import expm1
from jaxconcepts.likelihoods._parameters import Family, checked_field, like_outputs
from jaxconcepts.likelihoods._protocol import per_observation
from jaxconcepts.likelihoods._sampling import unit_gamma
from jaxconcepts.likelihoods._stirling import LOG_ROOT_TWO_PI, log_rising


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StudentT(Family):
    """The `Likelihood` that `student_t` returns."""

    df: ArrayLike
    scale: ArrayLike

    @compiled()
    def nll(self, outputs: ArrayLike, targets: ArrayLike) -> Array:
        def loss(residual: Array) -> Array:
            df, scale = self._fields(residual)  # Not through `only_valid`, so that a scalar stays one.
            return _standard_nll(residual / scale, df) + jnp.log(scale)

        outputs, targets = same_shape(outputs=outputs, targets=targets)
        residual = targets - outputs
        return per_observation(only_valid(loss, jnp.isfinite(residual), residual))

    @compiled()
    def sample(self, key: Array, outputs: ArrayLike) -> Array:
        outputs = as_float("outputs", outputs)
        (df, scale), (normal_key, gamma_key) = self._fields(outputs), jax.random.split(key)
        normal = jax.random.normal(normal_key, outputs.shape, outputs.dtype)
        return outputs + scale * normal * jax.lax.rsqrt(unit_gamma(gamma_key, 2 / df))

    @compiled()
    def kl(self, outputs_p: ArrayLike, outputs_q: ArrayLike) -> Array:
        def terms(gap: Array, df: Array, scale: Array) -> Array:
            return _standard_kl(jnp.where(gap < 0, -gap, gap) / scale, df)  # `abs` has no curvature at 0.

        p, q = same_shape(outputs_p=outputs_p, outputs_q=outputs_q)
        return per_observation(only_valid(terms, jnp.isfinite(q - p), q - p, *self._fields(p)))

    @compiled()
    def fisher_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        return self.fisher_sqrt_matvec(outputs, self.fisher_sqrt_matvec(outputs, vector))

    @compiled()
    def fisher_sqrt_matvec(self, outputs: ArrayLike, vector: ArrayLike) -> Array:
        outputs, vector = same_shape(outputs=outputs, vector=vector)
        df, scale = self._fields(outputs)
        return jnp.sqrt((df + 1) / (df + 3)) * vector / scale

    def _fields(self, outputs: Array) -> list[Array]:
        fields = {"df": self.df, "scale": self.scale}
        return [like_outputs(name, value, outputs).astype(outputs.dtype) for name, value in fields.items()]


def student_t(df: ArrayLike, scale: ArrayLike) -> StudentT:
    """Independent real targets with heavy tails, from locations of the same shape.

    The loss is `(ν + 1)/2 · log(1 + (y − μ)²/(νs²))` plus a constant, so a far outlier has almost no pull.
    The Fisher is `(ν + 1)/((ν + 3)s²)`. The divergence has no closed form, and is a quadrature.

    Args:
        df: `ν`, the degrees of freedom: 1 is Cauchy's distribution, and 4 a usual choice for a robust fit.
        scale: `s`: a scalar, or an array laid out as the `std` of `gaussian` is.

    Examples:
        >>> print(jc.likelihoods.student_t(1, 1.0).fisher_matvec([0.0], [1.0]).round(4))
        [0.5]
    """
    return StudentT(checked_field("df", df), checked_field("scale", scale))


def _standard_nll(t: Array, df: Array) -> Array:
    x = t / jnp.sqrt(df)
    far = jnp.abs(x) > 1  # There x² may overflow.
    large = jnp.where(far, x, 1)
    log_term = 2 * jnp.log(jnp.abs(large)) + jnp.log1p(jnp.where(far, 1 / large, x) ** 2)
    return (df + 1) / 2 * log_term + LOG_ROOT_TWO_PI - log_rising(jnp.full_like(df, 0.5), 2 / df)


def _standard_kl(gap: Array, df: Array) -> Array:
    """`∫(p − q) log(p/q)` up to the midpoint, which by symmetry is the divergence.

    There the integrand is positive and has one peak. In `u = asinh t` its tails fall exponentially, so
    Gauss-Legendre rules on either side of the peak reach the type's precision.
    """
    digits = -np.log(jnp.finfo(gap.dtype).eps)
    points, shares = np.polynomial.legendre.leggauss(32 if gap.dtype == jnp.float32 else 96)
    nodes, weights = (
        jnp.asarray(part / 2, gap.dtype).reshape(-1, *[1] * gap.ndim) for part in (points + 1, shares)
    )
    # Beyond `edge` the density is negligible. Beyond the gap, so is soon the integrand.
    edge = jnp.arcsinh(jnp.sqrt(df * jnp.expm1(jnp.minimum(2 * (digits + 4) / df, 4 * digits))))
    edge, tail = jax.lax.stop_gradient((edge, jnp.arcsinh(gap + jnp.sqrt(df)) + digits / 2))

    def integral(end: Array) -> Array:
        u, nu, shift = nodes * end[None], df[None], gap[None]
        t = jnp.sinh(u)
        # log(p/q), from the excess of the one quadratic over the other.
        width = jnp.hypot(jnp.sqrt(nu), t)
        log_odds = (nu + 1) / 2 * jnp.log1p(shift / width * ((shift - 2 * t) / width))
        density = jnp.exp(-_standard_nll(t, nu)) * jnp.cosh(u)
        return end * jnp.sum(weights * density * -expm1(-log_odds) * log_odds, axis=0)

    return integral(jnp.minimum(jnp.arcsinh(gap / 2), edge)) - integral(-jnp.minimum(tail, edge))

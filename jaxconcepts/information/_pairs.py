"""Two distributions side by side, with their difference exact however close they are."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxconcepts._core import Array, is_number, numerics, positive, simplex
from jaxconcepts._core.numerics import SERIES_RADIUS, finite_part, log_quotient, nonzero, phi_series, refined
from jaxconcepts._core.simplex import total


class Pair(NamedTuple):
    p: Array
    q: Array
    difference: Array
    """`q − p`."""
    log_ratio: Array
    """`log q − log p`, and `inf` wherever `p` is 0."""


def from_logits(p_logits: Array, q_logits: Array, temperature: Any) -> tuple[Pair, Array, Array, Array]:
    """The pair, both sets of shifted logits, and which rows are valid."""
    a, b = simplex.shift(p_logits, temperature), simplex.shift(q_logits, temperature)
    # Shifting rounds each logit, by more than close logits differ. So subtract them first.
    gap, gap_error = numerics.two_difference(*stop_gradient((q_logits, p_logits)))
    offset, offset_error = numerics.two_difference(b.peak, a.peak)
    v = (gap - offset) + (gap_error - offset_error)
    v = v if is_number(temperature, 1) else v / positive("temperature", temperature)[0]
    plain = log_quotient(a.logits, b.logits)
    pair = _from_shifted(a.logits, b.logits, refined(plain, jnp.where(jnp.isfinite(v), v, plain)))
    return pair, a.logits, b.logits, a.valid & b.valid & (a.empty == b.empty)


@jax.custom_jvp
def _from_shifted(a: Array, b: Array, v: Array) -> Pair:
    """`v` is `b − a` to full precision."""
    p_weights, q_weights = jnp.exp(a), jnp.exp(b)
    p_total, q_total = nonzero(total(p_weights)), nonzero(total(q_weights))
    # The two totals are as close as the logits, so their terms are subtracted first as well.
    growth = total(_difference(p_weights, q_weights, v)) / p_total
    u = v - jnp.where(growth > -0.5, jnp.log1p(jnp.maximum(growth, -0.75)), jnp.log(q_total / p_total))
    p, q = p_weights / p_total, q_weights / q_total
    return Pair(p, q, _difference(p, q, u), u)


@_from_shifted.defjvp
def _from_shifted_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Pair, Pair]:
    pair = _from_shifted(*primals)
    log_p_dot, log_q_dot = simplex.centered(pair.p, tangents[0]), simplex.centered(pair.q, tangents[1])
    p_dot, q_dot = pair.p * log_p_dot, pair.q * log_q_dot
    return pair, Pair(p_dot, q_dot, q_dot - p_dot, log_q_dot - log_p_dot)


def from_counts(p_counts: Array, q_counts: Array) -> Pair:
    (p, log_p), (q, log_q) = simplex.normalize(p_counts), simplex.normalize(q_counts)
    # Normalizing rounds each count, by more than close distributions differ. So subtract them first.
    p_counts, q_counts = stop_gradient((p_counts, q_counts))
    excess = numerics.minus_product(q_counts, total(q_counts) / total(p_counts), p_counts)
    return _from_difference(p, q, log_quotient(log_p, log_q), simplex.balanced(p, excess) / total(q_counts))


def from_table(counts: Array) -> Pair:
    """A joint distribution and the product of its marginals, each flattened."""

    def flat(table: Array) -> Array:
        return table.reshape(*table.shape[:-2], table.shape[-2] * table.shape[-1])

    row_counts = counts.sum(-1)
    p, log_p = simplex.normalize(flat(counts))
    (rows, log_rows), (columns, log_columns) = map(simplex.normalize, (row_counts, counts.sum(-2)))
    q = flat(rows[..., :, None] * columns[..., None, :])
    log_q = flat(log_rows[..., :, None] + log_columns[..., None, :])

    # The excess over independence sums to 0 along rows and columns; imposing that undoes the rounding of
    # the marginals.
    excess = numerics.minus_product(*stop_gradient((counts, row_counts[..., :, None], columns[..., None, :])))
    excess = simplex.balanced(columns[..., None, :], excess)
    excess = simplex.balanced(rows[..., None, :], excess.mT).mT
    return _from_difference(p, q, log_quotient(log_p, log_q), -flat(excess) / total(row_counts))


def _from_difference(p: Array, q: Array, log_ratio: Array, difference: Array) -> Pair:
    close = jnp.abs(q - p) < p / 2
    difference = jnp.where(close, difference, q - p)
    u = jnp.where(close, jnp.log1p(difference / p), log_ratio)
    return Pair(p, q, refined(q - p, difference), refined(log_ratio, u))


def _difference(p: Array, q: Array, u: Array) -> Array:
    """`q − p`, given `u = log q − log p`."""
    return jnp.where(jnp.abs(u) < SERIES_RADIUS, p * (finite_part(u) + phi_series(u)), q - p)

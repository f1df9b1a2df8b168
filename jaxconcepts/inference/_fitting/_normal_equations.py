"""The triangular factor of many rows, from sums of their products.

`AᵀA` has the square of the condition number of `A`. Where that costs too many digits, the sum is taken again
in a basis that the first one makes nearly orthonormal, as in CholeskyQR2. That is as exact as QR, needs only
matrix products, and leaves LAPACK's threads, which spin on a busy machine, out of the loop over the rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxconcepts.inference._fitting._control import choose, loop
from jaxconcepts.inference._linear_algebra import eigh, namespace, norm

_MAX_ROUNDS = 6


class Frame(NamedTuple):
    """A basis and its inverse. The one that served at the last point usually serves at the next."""

    basis: Any
    inverse: Any


class Round(NamedTuple):
    totals: dict[str, Any]
    factor: Any
    frame: Frame
    """The one that was used if `done`, else the next to try."""
    count: Any
    done: Any


def factor_by_gram(gram: Callable[[Any], dict[str, Any]], frame: Frame, dtype: Any) -> Round:
    """`gram(basis)` is the pass of that name, in the type `dtype`."""
    xp, info, size = namespace(frame), np.finfo(dtype), len(frame.basis)
    eps, identity = float(info.eps), xp.eye(size, dtype=frame.basis.dtype)

    def attempt(frame: Frame, count: Any) -> Round:
        totals = gram(None if xp is np and np.array_equal(frame.basis, identity) else frame.basis)
        sizes = totals["sizes"]
        # A column of zeros gets a row of its own until the end, or no basis would ever do.
        unused = xp.where(sizes[:, None] == 0, frame.basis, 0)
        products = totals["gram"] + unused.T @ unused
        squares = xp.diagonal(products)

        # What rounding adds to a column that cancels to nothing, so that such a one needs no further round.
        columns = xp.sqrt(abs(xp.sum(frame.inverse * (products @ frame.inverse), 0)))
        noise = 2 * eps * norm(frame.basis * xp.where(xp.isfinite(columns), columns, 0)[:, None], 0)
        lengths = xp.hypot(xp.sqrt(squares), noise)
        lengths = xp.where(lengths == 0, 1, lengths)
        values, vectors = eigh(xp.where(identity == 1, 1, products / lengths[:, None] / lengths[None, :]))
        roots = xp.sqrt(xp.maximum(values, eps))
        better = Frame(
            (frame.basis / lengths[None, :]) @ (vectors / roots[None, :]),
            (roots[:, None] * vectors.T * lengths[None, :]) @ frame.inverse,
        )

        is_diagonal = (frame.basis * (1 - identity) == 0).all()
        underflows = is_diagonal & ((squares < float(info.tiny) / eps**2) & (sizes > 0)).any()
        in_range = xp.isfinite(values).all() & ~underflows
        exact = in_range & (values[0] > eps**0.35 * values[-1])  # Two thirds of the digits are left.
        done = exact | ~xp.isfinite(sizes).all() | (count + 1 >= _MAX_ROUNDS)
        # A frame from another point starts afresh: refining it would keep that point's rounding.
        units = xp.where(sizes > 0, sizes, 1)
        following = choose(
            in_range & (is_diagonal | (count > 0)),
            better,
            Frame(identity / units[None, :], identity * units[None, :]),
        )
        factor = xp.where(sizes[None, :] == 0, 0, better.inverse)
        kept = choose(exact, frame, Frame(identity, identity))
        return Round(totals, factor, choose(done, kept, following), count + 1, done)

    first = attempt(frame, xp.zeros((), np.int32))
    return loop(lambda last: ~last.done, lambda last: attempt(last.frame, last.count), first)

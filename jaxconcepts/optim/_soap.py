"""SOAP: Adam in the eigenbasis of the gradients' Kronecker factors."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxconcepts._core import (
    Array,
    PyTree,
    Shape,
    check_count,
    divide,
    in_range,
    is_number,
    precise,
    with_auto_axes,
    zeros_for,
)
from jaxconcepts.matrices import diagonal_of, eigh_all
from jaxconcepts.optim._curvature import pause_after
from jaxconcepts.optim._estimates import blend
from jaxconcepts.optim._leaves import (
    Leaves,
    as_gradients,
    as_updates,
    in_form_of,
    select,
    trained_leaves,
    unfolded,
    vector_for,
)
from jaxconcepts.optim._setup import check_static_count

_FLOOR = 1e-4
"""Of the mean eigenvalue, so that whitening does not blow up what is only rounding."""


class Side(NamedTuple):
    """The rows or the columns of one weight. Both arrays are `(1, n, n)`, unless the axis is too wide."""

    basis: Array | None
    factor: Array
    """In that basis, where it is nearly diagonal. Without a basis it is only the diagonal."""


class SoapState(NamedTuple):
    """The state of `soap`."""

    count: Array  # type: ignore[assignment]  # The name that optax looks for.
    next_refresh: Array
    mean: PyTree
    """Adam's moments, in the eigenbasis."""
    squares: PyTree
    sides: tuple[tuple[Side, ...], ...]
    """For each floating leaf two, or none if it is a vector."""


def soap(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-10,
    *,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = None,
    refresh_every: int = 10,
    max_factor: int = 512,
) -> optax.GradientTransformation:
    """Adam in the eigenbasis of each weight's gradient covariances (Vyas et al., 2024), for any loss.

    The factors are running means of `G R⁻¹ Gᵀ` and `Gᵀ L⁻¹ G`, each whitened by the other as in KL-SOAP (Lin
    et al., 2025) and scaled to a trace of 1. A leaf with more than two axes is read as the squarest matrix
    that keeps their order. A vector gets plain Adam.

    Args:
        learning_rate: A number or a schedule. Adam's is a good start, and it needs a warm-up as much.
        b1: The decay of the gradients' mean.
        b2: The decay of their squares, and of the factors.
        eps: Added to the root of the squares.
        weight_decay: Decoupled, as in AdamW.
        weight_decay_mask: As in optax, the leaves that decay.
        refresh_every: The longest pause between two eigendecompositions. Early pauses are shorter.
        max_factor: A wider axis is not rotated.

    Examples:
        >>> target = np.array([[1.0, 2.0], [3.0, 4.0]])
        >>> optimizer = jc.optim.soap(optax.linear_schedule(0.3, 0, 200))
        >>> def objective(w, batch):
        ...     return jnp.sum((w - batch) ** 4 + (w - batch) ** 2)
        >>> w = jc.train.fit(objective, np.zeros((2, 2)), optimizer, target, steps=200).params
        >>> print(np.allclose(w, target, atol=0.02))
        True
    """
    check_static_count("refresh_every", refresh_every)
    check_count("max_factor", max_factor, minimum=0)
    options = in_range("b1", b1, high=1), in_range("b2", b2, high=1), in_range("eps", eps), refresh_every

    def init(params: PyTree) -> Any:
        if not jax.tree.leaves(params):  # `optax.tree_map_params` asks which parts are like the parameters.
            return SoapState._make([0, 0, params, params, 0])
        params = as_gradients(params)
        trained = trained_leaves(params, None)
        mean, squares = vector_for(trained, params), vector_for(trained, params)

        def side(size: int, dtype: Any) -> Side:
            full: Any = jax.ShapeDtypeStruct((1, size, size), dtype)
            return Side(full, full) if size <= max_factor else Side(None, full.update(shape=(1, size)))

        sides = tuple(
            tuple(side(size, leaf.dtype) for size in _matrix_shape(leaf.shape))
            for leaf in jax.tree.leaves(mean)
        )
        counter = jax.ShapeDtypeStruct((), jnp.int32)
        count, next_refresh, sides = zeros_for((counter, counter, sides), select(trained, params))
        return SoapState(count, next_refresh, mean, squares, sides)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, SoapState]:
        grads = as_gradients(updates)
        trained = trained_leaves(grads, None)
        directions, state = _update(tuple(map(unfolded, select(trained, grads))), state, options)
        return as_updates(trained, directions, grads), state

    return optax.chain(
        optax.GradientTransformation(init, update),
        _decaying(in_range("weight_decay", weight_decay), weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )


def _decaying(weight_decay: Any, mask: Any) -> optax.GradientTransformation:
    """Without a decay, `update` needs no `params`."""
    if is_number(weight_decay, 0):
        return optax.identity()
    return optax.add_decayed_weights(weight_decay, mask)


@precise()
def _update(gradients: Leaves, state: SoapState, options: tuple[Any, ...]) -> tuple[Leaves, SoapState]:
    return with_auto_axes(_step, gradients, state, options, like=(gradients, state))


def _step(gradients: Leaves, state: SoapState, options: tuple[Any, ...]) -> tuple[Leaves, SoapState]:
    """All that is kept stays in the eigenbasis, so a step takes six matrix products for each weight."""
    (b1, b2, eps, refresh_every), count = options, optax.safe_increment(state.count)
    mean, squares = jax.tree.leaves(state.mean), jax.tree.leaves(state.squares)
    sides = jax.lax.cond(state.count == 0, _unrotated, lambda sides: sides, state.sides)
    rotated = _times(_bases(sides), optax.tree.cast_like(list(gradients), mean))
    sides = tuple(_observed(*pair, b2) for pair in zip(sides, rotated, strict=True))

    is_due = state.count >= state.next_refresh
    parts = sides, rotated, mean, squares
    sides, rotated, mean, squares = jax.lax.cond(is_due, _refreshed, lambda *same: same, *parts)

    mean, squares = blend(mean, rotated, b1), blend(squares, [leaf**2 for leaf in rotated], b2)
    unbiased = optax.tree.bias_correction(mean, b1, count), optax.tree.bias_correction(squares, b2, count)
    # The root has no slope at 0, where the first moment is 0 too.
    directions = jax.tree.map(
        lambda first, second: divide(first, jnp.sqrt(second + (second == 0)) + eps), *unbiased
    )
    next_refresh = jnp.where(
        is_due, state.count + pause_after(state.count, refresh_every), state.next_refresh
    )
    new = SoapState(
        count, next_refresh, in_form_of(state.mean, mean), in_form_of(state.squares, squares), sides
    )
    return tuple(_times(_bases(sides), directions, back=True)), new


def _observed(sides: tuple[Side, ...], gradient: Array, decay: Array) -> tuple[Side, ...]:
    def observed(axis: int, side: Side) -> Side:
        spectrum = diagonal_of(sides[1 - axis].factor)[0]
        scales = jax.lax.rsqrt(divide(spectrum, jnp.mean(spectrum)) + _FLOOR + jnp.all(spectrum == 0))
        rows = gradient.reshape(_matrix_shape(gradient.shape)) * jnp.expand_dims(scales, axis)
        if side.basis is None:
            moments = jnp.sum(rows**2, 1 - axis)
        else:
            moments = rows.T @ rows if axis else rows @ rows.T
        # Every step counts alike, or the large gradients of the start would hold the basis for long.
        shares = divide(moments[None], jnp.sum(diagonal_of(moments[None])))
        return side._replace(factor=blend(side.factor, shares, decay))

    return tuple(observed(*pair) for pair in enumerate(sides))


def _refreshed(
    sides: Any, gradients: list[Array], mean: list[Array], squares: list[Array]
) -> tuple[Any, ...]:
    """Each basis turns onto its factor's eigenvectors, and all that is written in it turns along."""

    def turned(side: Side, values: Array, turn: Array | None) -> Side:
        if side.basis is None or turn is None:
            return side
        basis = side.basis[0] @ turn[0]
        # A Newton-Schulz step, or rounding would add up over a long run.
        return Side((1.5 * basis - 0.5 * basis @ (basis.T @ basis))[None], jax.vmap(jnp.diag)(values))

    found = iter(eigh_all([side.factor for own in sides for side in own]))
    pairs = [[next(found) for _ in own] for own in sides]
    turns = [[turn for _, turn in own] for own in pairs]
    sides = tuple(
        tuple(turned(side, *pair) for side, pair in zip(*own, strict=True))
        for own in zip(sides, pairs, strict=True)
    )
    return (
        sides,
        _times(turns, gradients),
        _times(turns, mean),
        _times(jax.tree.map(jnp.square, turns), squares),
    )


def _unrotated(sides: Any) -> Any:
    def start(side: Side) -> Side:
        if side.basis is None:
            return side
        return side._replace(basis=side.basis + jnp.eye(side.basis.shape[-1], dtype=side.basis.dtype)[None])

    return tuple(tuple(map(start, own)) for own in sides)


def _bases(sides: Any) -> list[list[Array | None]]:
    return [[side.basis for side in own] for own in sides]


def _times(bases: list[list[Array | None]], leaves: list[Array], *, back: bool = False) -> list[Array]:
    """Each leaf in its two bases, or out of them."""

    def turned(leaf: Array, left: Array | None, right: Array | None) -> Array:
        matrix = leaf.reshape(_matrix_shape(leaf.shape))
        if left is not None:
            matrix = (left[0] if back else left[0].T) @ matrix
        if right is not None:
            matrix = matrix @ (right[0].T if back else right[0])
        return matrix.reshape(leaf.shape)

    return [turned(leaf, *pair) if pair else leaf for pair, leaf in zip(bases, leaves, strict=True)]


def _matrix_shape(shape: Shape) -> Shape:
    """`(rows, columns)`, or nothing for a leaf with fewer than two axes or no entries."""
    splits = [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))]
    return min(splits, key=max, default=()) if math.prod(shape) else ()

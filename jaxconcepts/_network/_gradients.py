"""One leaf's gradients for a chunk of examples and directions, and what can be had without forming them.

In the einsums `e` counts examples, `k` directions, `b` blocks, `r`, `s` and `...` rows, `i` inputs and
`o` outputs. A `metric` is a diagonal matrix, shaped like the leaf.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, AxisName, added, align, psum, varying_like, weighted
from jaxconcepts._network._layout import BLOCK, INPUT, OUTPUT, Layout
from jaxconcepts._network._network import Layer


class LeafGradients(NamedTuple):
    """Gradients that are held as they are."""

    values: Array
    """`(E, K, *shape)`."""

    def formed(self) -> "LeafGradients":
        return self

    def compact(self) -> "LeafGradients":
        """The form in which `squared_norms` and `combined` cost least."""
        return self

    def flat(self) -> Array:
        return self.values.reshape(*self.values.shape[:2], math.prod(self.values.shape[2:]))

    def rotated(self, layout: Layout, left: Array | None, right: Array | None) -> "LeafGradients":
        """`(left ⊗ right)ᵀ g`."""
        matrices = _each(layout.to_matrices)(self.values)
        if right is not None:
            matrices = jnp.einsum("ekbio,bop->ekbip", matrices, right)
        if left is not None:
            matrices = jnp.einsum("ekbio,bij->ekbjo", matrices, left)
        return LeafGradients(_each(layout.from_matrices)(matrices))

    def squares(self) -> Array:
        """`Σ g²` over the examples and directions."""
        return jnp.sum(self.values**2, axis=(0, 1))

    def squared_norms(self, metric: Array | None = None) -> Array:
        """`gᵀ metric g`, as `(E, K)`."""
        squares = self.flat() ** 2
        return jnp.sum(squares, -1) if metric is None else squares @ metric.ravel()

    def root(self, metric: Array) -> Array:
        """`(E, K, any)`, whose rows have the inner products that an example's gradients have in `metric`."""
        return self.flat() * jnp.sqrt(metric).ravel()[None, None]

    def inner(self, vectors: Array) -> Array:
        """The inner products with `(Q, *shape)` vectors, as `(E, K, Q)`."""
        return jnp.einsum("ekp,qp->ekq", self.flat(), vectors.reshape(len(vectors), self.flat().shape[-1]))

    def combined(self, coefficients: Array) -> Array:
        """`Σ c·g` for `(E, K)` coefficients. A coefficient of zero removes even NaN."""
        return jnp.sum(weighted(coefficients, self.values), axis=(0, 1))


class OuterProducts(NamedTuple):
    """One use of a weight, whose gradient is the sum over rows of `left ⊗ right`.

    Both are `(E, K, blocks, *rows, features)`, with a K of 1 on the side that holds the layer's inputs.
    An embedding's `left` is the integer index of a one-hot row, and an index past the end is a row of zeros.
    """

    left: Array
    right: Array
    transposed: bool

    @classmethod
    def of(cls, inputs: Array, cotangents: Array, transposed: bool) -> "OuterProducts":
        return (
            cls(cotangents, inputs[:, None], True) if transposed else cls(inputs[:, None], cotangents, False)
        )

    @property
    def inputs(self) -> Array:
        return self.right if self.transposed else self.left

    @property
    def cotangents(self) -> Array:
        return self.left if self.transposed else self.right

    @property
    def num_rows(self) -> int:
        return math.prod(self.left.shape[3:-1])

    def flat(self) -> tuple[Array, Array]:
        """Both sides with one axis of rows. Those of a whole batch may be sharded, and must not come here."""
        left, right = (side.reshape(*side.shape[:3], self.num_rows, side.shape[-1]) for side in self[:2])
        return left, right


@dataclasses.dataclass(frozen=True)
class LayerGradients:
    """A layer's gradients as rows. Each method does what that of `LeafGradients` does, in the cheaper way."""

    layer: Layer
    uses: Sequence[OuterProducts]
    whole_batch: bool
    axis_name: AxisName
    """Of the devices that the one example spans, if it is a whole batch."""

    def formed(self) -> LeafGradients:
        kinds = {(use.num_rows, use.transposed, is_index(use.left)) for use in self.uses}
        # One product is quicker than a sum of outer products, of which a model's derivatives make many.
        joins = not self.whole_batch and kinds == {(1, False, False)}
        own = dataclasses.replace(self, uses=[self._joined()]) if joins else self
        return LeafGradients(_each(self._layout.from_matrices)(jnp.moveaxis(own._matrices(), 3, 1)))

    def compact(self) -> "Gradients":
        return self if not self.whole_batch and prefers_gram(self.layer) else self.formed()

    def flat(self) -> Array:
        return self.formed().flat()

    def rotated(self, layout: Layout, left: Array | None, right: Array | None) -> "Gradients":
        inputs, outputs, rows = layout.size(INPUT), layout.size(OUTPUT), sum(self.layer.rows)
        on_left, on_right = inputs**2 * (left is not None), outputs**2 * (right is not None)
        directions = self.uses[0].cotangents.shape[1]
        of_rows, of_matrices = rows * (on_left / directions + on_right), on_left * outputs + on_right * inputs
        if layout != self._layout or of_matrices < of_rows:
            return self.formed().rotated(layout, left, right)
        uses = [
            use._replace(left=_rotate(use.left, left), right=_rotate(use.right, right)) for use in self.uses
        ]
        return dataclasses.replace(self, uses=uses)

    def squares(self) -> Array:
        if (rows := self._disjoint_rows()) is None:
            # One sum: on several threads, XLA's CPU takes ten times as long for two in a row.
            squares = jnp.sum(jax.lax.collapse(self._matrices(), 1, 3) ** 2, (0, 2))
            return self._layout.from_matrices(
                squares.reshape(self._layout.size(BLOCK), -1, squares.shape[-1])
            )
        left, right = rows
        if is_index(left):
            matrices = jax.vmap(self.table, 1)(left[:, 0], jnp.sum(right**2, 1))
        else:
            matrices = jnp.einsum("ebri,ebro->bio", jnp.sum(left**2, 1), jnp.sum(right**2, 1))
        return self._layout.from_matrices(matrices)

    def squared_norms(self, metric: Array | None = None) -> Array:
        if (rows := self._disjoint_rows()) is None:
            by_gram = metric is None and self.compact() is self
            return self._gram_norms() if by_gram else self.formed().squared_norms(metric)
        return jnp.sum(rows[1] ** 2 * self._left_squares(rows[0], metric), axis=(2, 3, 4))

    def root(self, metric: Array) -> Array:
        if (rows := self._disjoint_rows()) is None or self.uses[0].transposed:
            return self.formed().root(metric)
        return LeafGradients(rows[1] * jnp.sqrt(self._left_squares(rows[0], metric))).flat()

    def inner(self, vectors: Array) -> Array:
        if self.whole_batch or not (has_disjoint_rows(self.layer) or len(vectors) == 1):
            return self.formed().inner(vectors)
        matrices = jax.vmap(self._layout.to_matrices)(vectors)

        def of_use(left: Array, right: Array) -> Array:
            if is_index(left):
                return jnp.einsum("qekbro,ekbro->ekq", jax.vmap(_rotate, (None, 0))(left, matrices), right)
            return jnp.einsum("ekbri,qbio,ekbro->ekq", left, matrices, right)

        return added(of_use(*use.flat()) for use in self.uses)

    def combined(self, coefficients: Array) -> Array:
        def of_use(use: OuterProducts) -> Array:
            right = weighted(coefficients, use.right)
            if is_index(use.left):
                return jax.vmap(self.table, 1)(use.left[:, 0], right.sum(1))
            left = jnp.where(align(coefficients != 0, use.left.ndim), use.left, 0)
            return jnp.einsum("ekb...i,ekb...o->bio", left, right)

        return self._layout.from_matrices(added(map(of_use, self.uses)))

    def table(self, indices: Array, rows: Array) -> Array:
        """The rows added up by index, as `(vocabulary, features)`."""
        return jnp.zeros((self._layout.size(INPUT), rows.shape[-1]), rows.dtype).at[indices[..., 0]].add(rows)

    @property
    def _layout(self) -> Layout:
        return self.layer.layout

    def _matrices(self) -> Array:
        """As `(E, blocks, inputs, K, outputs)`, the order in which one product gives all directions."""

        def of_use(use: OuterProducts) -> Array:
            left, right = use[:2] if self.whole_batch else use.flat()
            if left.shape[1:3] == (1, 1) and not (is_index(left) or self.whole_batch):
                # The usual layer, without the idle axes around which XLA would copy both sides.
                product = left[:, 0, 0].mT @ jax.lax.collapse(right[:, :, 0].swapaxes(1, 2), 2)
                return product.reshape(len(left), 1, left.shape[-1], right.shape[1], right.shape[-1])
            if not is_index(left):
                return jnp.einsum("ekb...i,ekb...o->ebiko", left, right)
            return jax.vmap(jax.vmap(jax.vmap(self.table), (None, 0), 2))(left[:, 0], right)

        return whole_of(added(map(of_use, self.uses)), self.axis_name)

    def _joined(self) -> OuterProducts:
        """Uses of one kind as one."""
        sides = zip(*map(OuterProducts.flat, self.uses), strict=True)
        left, right = (jnp.concatenate(side, 3) for side in sides)
        return OuterProducts(left, right, self.uses[0].transposed)

    def _disjoint_rows(self) -> tuple[Array, Array] | None:
        """Rows whose outer products share no entry, so that they can be squared before they are added."""
        if self.whole_batch or not has_disjoint_rows(self.layer):
            return None
        left, right, _ = self._joined()
        if left.shape[3] == 1:
            return left, right
        if not is_index(left):  # A table's rows, once rotated, overlap.
            return None

        def merged(indices: Array, cotangents: Array) -> Array:
            """A token's repeats add into its first occurrence."""
            tokens = indices[0, :, 0]
            first = jax.ops.segment_min(jnp.arange(len(tokens)), tokens, self._layout.size(INPUT) + 1)[tokens]
            return jnp.zeros_like(cotangents).at[:, first].add(cotangents)

        return left, jax.vmap(jax.vmap(merged, 1, 1))(left, right)

    def _left_squares(self, left: Array, metric: Array | None) -> Array:
        """`Σᵢ leftᵢ²·metricᵢₒ` for each row."""
        if metric is not None:
            return _rotate(left if is_index(left) else left**2, self._layout.to_matrices(metric))
        return left < self._layout.size(INPUT) if is_index(left) else jnp.sum(left**2, -1, keepdims=True)

    def _gram_norms(self) -> Array:
        """`‖Σ aᵣ ⊗ gᵣ‖² = Σ (aᵣ·aₛ)(gᵣ·gₛ)`."""
        sides = list(map(OuterProducts.flat, self.uses))
        products = [[self._gram(a, b) * self._gram(g, h) for b, h in sides] for a, g in sides]
        total = sum(jnp.sum(block, axis=(2, 3, 4)) for row in products for block in row)
        apart = sum(jnp.einsum("ekbrr->ek", row[index]) for index, row in enumerate(products))
        # Where the rows cancel, rounding must not make the norm smaller than it is.
        return jnp.maximum(total, jnp.finfo(jnp.result_type(apart)).eps * apart)

    def _gram(self, some: Array, others: Array) -> Array:
        if is_index(some) and is_index(others):
            return (some == others.mT) & (some < self._layout.size(INPUT))
        if is_index(some):
            return self._gram(others, some).mT
        if is_index(others):
            return jnp.take_along_axis(some, others.mT, -1, mode="fill", fill_value=0)
        return jnp.einsum("ekbri,ekbsi->ekbrs", some, others)


Gradients: TypeAlias = LeafGradients | LayerGradients


def has_disjoint_rows(layer: Layer) -> bool:
    """Rows of one example add before they are squared, so only a single row or a lookup has a shortcut."""
    return layer.is_lookup() or sum(layer.rows) == 1


def prefers_gram(layer: Layer) -> bool:
    """Whether the rows' Gram matrices cost less than the gradient."""
    inputs, outputs = layer.layout.size(INPUT), layer.layout.size(OUTPUT)
    return has_disjoint_rows(layer) or sum(layer.rows) * (inputs + outputs) < inputs * outputs


def whole_of(gradients: Array, axis_name: AxisName) -> Array:
    """For an example that spans devices, its gradient scaled so that their squares add up to its own."""
    if axis_name is None:
        return gradients
    return varying_like(psum(gradients, axis_name) / jax.lax.axis_size(axis_name) ** 0.5, gradients)


def is_index(rows: Array) -> bool:
    return jnp.issubdtype(rows.dtype, jnp.integer)


def _rotate(rows: Array, matrices: Array | None) -> Array:
    """Each row times its block's matrix."""
    if matrices is None:
        return rows
    if not is_index(rows):
        return jnp.einsum("ekb...i,bij->ekb...j", rows, matrices)
    pick = jax.vmap(lambda table, indices: table.at[indices].get(mode="fill", fill_value=0), (0, 2), 2)
    return pick(matrices, rows[..., 0])


def _each(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return jax.vmap(jax.vmap(function))

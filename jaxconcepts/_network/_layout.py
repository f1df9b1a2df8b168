"""How a weight of any shape is read as a stack of matrices."""

import dataclasses
import math
from typing import TypeAlias

from jaxconcepts._core import Array, Shape

BLOCK, INPUT, OUTPUT = ROLES = "bio"

StoredLayout: TypeAlias = dict[str, None]
"""A layout as the one key of a dictionary, which `jit` holds fixed and every checkpoint format keeps."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """A weight's shape, and its storage order cut into axes that each count blocks, inputs or outputs.

    Blocks are independent matrices: the layers stacked under a `scan`, or a convolution's groups.
    """

    shape: Shape
    sizes: Shape
    roles: str

    def size(self, role: str) -> int:
        return math.prod(size for size, own in zip(self.sizes, self.roles, strict=True) if own == role)

    def transposed(self) -> "Layout":
        """The same weight with inputs and outputs exchanged."""
        return dataclasses.replace(self, roles=self.roles.translate(str.maketrans("io", "oi")))

    def to_matrices(self, weight: Array) -> Array:
        """From `shape` to `(blocks, inputs, outputs)`."""
        return weight.reshape(self.sizes).transpose(self._order()).reshape(*map(self.size, ROLES))

    def from_matrices(self, matrices: Array) -> Array:
        """From `(blocks, inputs, outputs)` to `shape`."""
        order = self._order()
        back = [order.index(axis) for axis in range(len(order))]
        return matrices.reshape([self.sizes[axis] for axis in order]).transpose(back).reshape(self.shape)

    def product(self, left: Array | None, right: Array | None, weight: Array) -> Array:
        """`left ⊗ right` times a weight of this `shape`, that is `left W rightᵀ` for each of its matrices.

        A factor is `(blocks, n, n)`, or `(blocks, n)` if it is diagonal, or `None` for the identity.
        """
        matrices = self.to_matrices(weight)
        if left is not None:
            matrices = left[:, :, None] * matrices if left.ndim == 2 else left @ matrices
        if right is not None:
            matrices = right[:, None] * matrices if right.ndim == 2 else matrices @ right.mT
        return self.from_matrices(matrices)

    def stored(self) -> StoredLayout:
        """For example `{"3x3x4x8 36x8 io": None}` for a convolution from 4 channels to 8."""
        shape, sizes = ("x".join(map(str, lengths)) for lengths in (self.shape, self.sizes))
        return {f"{shape} {sizes} {self.roles}": None}

    @classmethod
    def from_stored(cls, stored: StoredLayout) -> "Layout":
        (text,) = stored
        *lengths, roles = text.split(" ")
        shape, sizes = (tuple(int(length) for length in part.split("x") if length) for part in lengths)
        return cls(shape, sizes, roles)

    def _order(self) -> list[int]:
        return sorted(range(len(self.roles)), key=lambda axis: ROLES.index(self.roles[axis]))

"""Losses of a linear last layer whose logits are too many to hold."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxconcepts._core import (
    Array,
    ArrayLike,
    PyTree,
    Shape,
    as_float,
    as_labels,
    check_count,
    chunk_entries,
    compiled,
    count_devices,
    fraction,
    is_number,
    nan_unless,
    not_negative,
    numerics,
    on_cpu,
    positive,
    varying_like,
    with_auto_axes,
)
from jaxconcepts.losses import _labels
from jaxconcepts.losses._chunked import RowLosses, Rows, Shared, each_loss, weighted_sum


@compiled("label_smoothing", "soft_cap", "z_loss", "chunk_size")
def linear_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    chunk_size: int | None = None,
) -> Array:
    """`softmax_cross_entropy(features @ kernel + bias, labels)` for each token, without holding the logits.

    This is what preference and reinforcement losses are made of. Value and gradients take four matrix
    products, or two if only the features move. For a mean, `risk.linear_cross_entropy` takes three.

    Args:
        features: Shape `(..., D)`. Half precision is accumulated in float32.
        kernel: Shape `(D, C)`.
        labels: Integers of shape `(...)`.
        bias: Shape `(C,)`. `-inf` masks a class.
        label_smoothing: As in `softmax_cross_entropy`.
        soft_cap: A positive `c`, which makes the logits `c·tanh(z/c)`. A masked class stays masked.
        z_loss: Adds this multiple of `(log Σ exp z)²`, taken after the cap.
        chunk_size: How many rows' logits are held at once. By default each device holds about as many
            logits as the kernel has entries, and an accelerator at least 2²⁷.

    Returns:
        Shape `(...)`. A label out of range or a feature that is not finite gives NaN, for that token alone.

    Examples:
        >>> print(jc.losses.linear_cross_entropy(np.ones((3, 2)), np.zeros((2, 4)), [0, 3, -100]).round(4))
        [1.3863 1.3863    nan]
    """
    return LinearLosses.of_labels(
        features, kernel, labels, bias, label_smoothing, soft_cap, z_loss, chunk_size
    ).each()


class LinearLosses(NamedTuple):
    """One loss for each row of the features, as a function of their products with the kernels."""

    row_losses: RowLosses
    features: tuple[Array, ...]
    labels: Array | None
    shared: Shared
    chunk_size: int

    @classmethod
    def of(
        cls,
        row_losses: RowLosses,
        layers: dict[str, tuple[ArrayLike, ArrayLike]],
        extra: PyTree,
        chunk_size: int | None,
    ) -> "LinearLosses":
        """`layers` holds features and kernels, under the prefixes of those arguments' names."""
        features, kernels = zip(*(_layer(prefix, *layer) for prefix, layer in layers.items()), strict=True)
        shapes = [(*x.shape[:-1], kernel.shape[1]) for x, kernel in zip(features, kernels, strict=True)]
        for prefix, shape in zip(layers, shapes, strict=True):
            if shape != shapes[-1]:
                raise ValueError(
                    f"{prefix}features @ {prefix}kernel must have the shape of features @ kernel, "
                    f"{shapes[-1]}, got {shape}"
                )
        if chunk_size is None:
            chunk_size = (count_devices((features, kernels)) or 1) * _rows_for_a_device(*kernels[-1].shape)
        check_count("chunk_size", chunk_size)
        return cls(row_losses, features, None, Shared(kernels, extra), chunk_size)

    @classmethod
    def of_labels(
        cls,
        features: ArrayLike,
        kernel: ArrayLike,
        labels: ArrayLike,
        bias: ArrayLike | None,
        label_smoothing: ArrayLike,
        soft_cap: ArrayLike | None,
        z_loss: ArrayLike,
        chunk_size: int | None,
    ) -> "LinearLosses":
        """Cross-entropy. A wrong value gives its row the label −1, and so a loss of NaN."""
        options = {}
        if not is_number(label_smoothing, 0):
            options["smoothing"] = fraction("label_smoothing", label_smoothing)
        if soft_cap is not None:
            options["cap"] = positive("soft_cap", soft_cap)
        if not is_number(z_loss, 0):
            options["z"] = not_negative("z_loss", z_loss)
        extra = {name: value for name, (value, _) in options.items()}
        extra |= {} if bias is None else {"bias": as_float("bias", bias)}
        self = cls.of(_cross_entropies, {"": (features, kernel)}, extra, chunk_size)

        classes = self.shared.kernels[0].shape[1]
        if bias is not None and extra["bias"].shape != (classes,):
            raise ValueError(
                f"bias must have the shape ({classes},), one entry a class, got {extra['bias'].shape}"
            )
        labels, valid = as_labels("labels", labels, self.shape, classes)
        for _, allowed in options.values():
            valid &= allowed
        return self._replace(labels=jnp.where(valid, labels, -1))

    @property
    def shape(self) -> Shape:
        return self.features[0].shape[:-1]

    @property
    def dtype(self) -> Any:
        return jnp.result_type(jnp.float32, *self.features, *self.shared.kernels)

    def each(self) -> Array:
        """The losses of labels, laid out as the features are."""

        def compute(self: LinearLosses) -> Array:
            # A token's NaN must not reach the kernel's gradient where its cotangent is 0.
            (features,) = self.features
            sound = jnp.all(jnp.isfinite(features), axis=-1)
            self = self._replace(features=(jnp.where(sound[..., None], features, 0),))
            losses = each_loss(*self._flat(jnp.ones(self.shape))).reshape(self.shape)
            return nan_unless(sound, losses)

        spec = jax.typeof(self.features[0]).sharding.spec
        return with_auto_axes(compute, self, like=jax.P(*spec[:-1]))

    def weighted_sum(self, weights: Array) -> Array:
        """`Σ w·loss`, to which a row of zero weight adds nothing, whatever it holds."""
        return with_auto_axes(lambda self, weights: weighted_sum(*self._flat(weights)), self, weights)

    def _flat(self, weights: Array) -> tuple[RowLosses, int, Rows, Shared]:
        rows = Rows(self.features, self.labels, weights.astype(self.dtype))
        rows = jax.tree.map(lambda leaf: leaf.reshape(weights.size, *leaf.shape[weights.ndim :]), rows)
        shared = self.shared._replace(extra=jax.tree.map(lambda x: x.astype(self.dtype), self.shared.extra))
        # Marked here, the kernel's gradient is summed over devices once rather than once a chunk.
        rows, shared = varying_like((rows, shared), (rows, shared))
        return self.row_losses, self.chunk_size, rows, shared


def _cross_entropies(products: list[Array], labels: Array, extra: dict[str, Array]) -> Array:
    (logits,), valid, labels = products, labels >= 0, jnp.maximum(labels, 0)
    if "bias" in extra:
        logits += extra["bias"][None]
    if "cap" in extra:
        capped = extra["cap"] * numerics.tanh(numerics.times(1 / extra["cap"], logits))
        logits = jnp.where(logits == -jnp.inf, logits, capped)
    loss = plain = _labels.loss_and_slope(logits, labels)[0]
    if "smoothing" in extra:
        loss += numerics.times(extra["smoothing"], _labels.smoothing_cost(logits, labels))
    if "z" in extra:
        log_normalizer = plain + _labels.pick(logits, labels)[..., 0]
        loss += extra["z"] * numerics.finite_part(log_normalizer) ** 2
    return nan_unless(valid, loss)


def _layer(prefix: str, features: ArrayLike, kernel: ArrayLike) -> tuple[Array, Array]:
    def floating(name: str, value: Any) -> Array:
        """Half precision stays, since a float32 copy would be as large as the input."""
        value = jnp.asarray(value)
        return value if value.dtype in (jnp.bfloat16, jnp.float16) else as_float(prefix + name, value)

    features, kernel = floating("features", features), floating("kernel", kernel)
    if kernel.ndim != 2 or features.shape[-1:] != kernel.shape[:1] or not kernel.shape[1]:
        raise ValueError(
            f"{prefix}features and {prefix}kernel must have the shapes (..., D) and (D, C) with C ≥ 1, "
            f"got {features.shape} and {kernel.shape}"
        )
    return features, kernel


def _rows_for_a_device(width: int, classes: int) -> int:
    """Fewer rows would spend the time adding up the kernel's gradient, or going round the loop."""
    # A CPU is best with logits that fit its cache. On an accelerator some four such arrays share a chunk.
    entries = 2**20 if on_cpu() else chunk_entries() // 4
    return max(width, 128, entries // classes)

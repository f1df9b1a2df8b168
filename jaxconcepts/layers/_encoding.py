"""Labels as vectors."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxconcepts._core import Array, ArrayLike, as_labels, check_count, compiled, nan_unless, simplex


@compiled("num_classes", "dtype")
def one_hot(labels: ArrayLike, num_classes: int, *, dtype: DTypeLike = float) -> Array:
    """Rows with a 1 at each integer label, of shape `(*labels.shape, num_classes)` and a floating `dtype`.

    A label outside `[0, num_classes)` gives a row of NaN.

    Examples:
        >>> print(jc.layers.one_hot([2, 3], 3))
        [[ 0.  0.  1.]
         [nan nan nan]]
    """
    check_count("num_classes", num_classes)
    labels, valid = as_labels("labels", labels, jnp.asarray(labels).shape, num_classes)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating type, to hold NaN, got {jnp.dtype(dtype)}")
    return nan_unless(valid[..., None], simplex.is_label(labels, num_classes).astype(dtype))

"""Layers as pure functions. Each works in at least float32 and returns its input's floating type."""

from jaxconcepts.layers._dropout import dropout, stochastic_depth
from jaxconcepts.layers._encoding import one_hot
from jaxconcepts.layers._normalization import (
    BatchNormParams,
    BatchNormState,
    batch_norm,
    batch_norm_init,
    local_response_norm,
)
from jaxconcepts.layers._pooling import fractional_max_pool

__all__ = [
    "BatchNormParams",
    "BatchNormState",
    "batch_norm",
    "batch_norm_init",
    "dropout",
    "fractional_max_pool",
    "local_response_norm",
    "one_hot",
    "stochastic_depth",
]

"""Losses of `(prediction, target)`. They reduce nothing but a class axis: `risk` takes the mean."""

from jaxconcepts.losses._binary import binary_log_loss, hinge, sigmoid_binary_cross_entropy
from jaxconcepts.losses._linear import LinearLosses as LinearLosses
from jaxconcepts.losses._linear import linear_cross_entropy
from jaxconcepts.losses._multiclass import log_loss, softmax_cross_entropy, zero_one
from jaxconcepts.losses._regression import absolute_error, huber, squared_error

__all__ = [
    "absolute_error",
    "binary_log_loss",
    "hinge",
    "huber",
    "linear_cross_entropy",
    "log_loss",
    "sigmoid_binary_cross_entropy",
    "softmax_cross_entropy",
    "squared_error",
    "zero_one",
]

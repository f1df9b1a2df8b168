"""The mathematics of training for JAX, right to second order."""

from jaxconcepts import (
    fisher,
    gradients,
    inference,
    information,
    layers,
    likelihoods,
    losses,
    matrices,
    optim,
    penalties,
    risk,
    train,
)
from jaxconcepts._core import upgrade

__all__ = [
    "fisher",
    "gradients",
    "inference",
    "information",
    "layers",
    "likelihoods",
    "losses",
    "matrices",
    "optim",
    "penalties",
    "risk",
    "train",
    "upgrade",
]

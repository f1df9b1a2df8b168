"""The mathematics of training for JAX, right to second order."""

from jaxconcepts import (
    fisher,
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

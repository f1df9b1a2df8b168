"""Distributions of a target given a model's outputs: their loss, their samples and their curvature."""

from jaxconcepts.likelihoods._bernoulli import Bernoulli, bernoulli
from jaxconcepts.likelihoods._categorical import Categorical, categorical
from jaxconcepts.likelihoods._gaussian import (
    Gaussian,
    HeteroscedasticGaussian,
    gaussian,
    heteroscedastic_gaussian,
)
from jaxconcepts.likelihoods._poisson import Poisson, poisson
from jaxconcepts.likelihoods._protocol import Likelihood

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Likelihood",
    "Poisson",
    "bernoulli",
    "categorical",
    "gaussian",
    "heteroscedastic_gaussian",
    "poisson",
]

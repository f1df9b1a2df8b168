"""Distributions of a target given a model's outputs: their loss, their samples and their curvature."""

from jaxconcepts.likelihoods._bernoulli import Bernoulli, bernoulli
from jaxconcepts.likelihoods._binomial import Binomial, binomial
from jaxconcepts.likelihoods._categorical import Categorical, categorical
from jaxconcepts.likelihoods._gamma import Gamma, gamma
from jaxconcepts.likelihoods._gaussian import (
    Gaussian,
    HeteroscedasticGaussian,
    gaussian,
    heteroscedastic_gaussian,
)
from jaxconcepts.likelihoods._negative_binomial import NegativeBinomial, negative_binomial
from jaxconcepts.likelihoods._poisson import Poisson, poisson
from jaxconcepts.likelihoods._protocol import Likelihood
from jaxconcepts.likelihoods._student_t import StudentT, student_t

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gamma",
    "Gaussian",
    "HeteroscedasticGaussian",
    "Likelihood",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
    "bernoulli",
    "binomial",
    "categorical",
    "gamma",
    "gaussian",
    "heteroscedastic_gaussian",
    "negative_binomial",
    "poisson",
    "student_t",
]

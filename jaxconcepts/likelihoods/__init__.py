"""Distributions of a target given a model's outputs: their loss, their samples and their curvature."""

from jaxconcepts.likelihoods._bernoulli import Bernoulli, bernoulli
from jaxconcepts.likelihoods._binomial import Binomial, binomial
from jaxconcepts.likelihoods._categorical import Categorical, categorical
from jaxconcepts.likelihoods._derived import fields_per_example as fields_per_example
from jaxconcepts.likelihoods._derived import fisher_matvec_of as fisher_matvec_of
from jaxconcepts.likelihoods._derived import fisher_sqrt_matvec_of as fisher_sqrt_matvec_of
from jaxconcepts.likelihoods._derived import has_exact_fisher as has_exact_fisher
from jaxconcepts.likelihoods._derived import has_unknown_dispersion as has_unknown_dispersion
from jaxconcepts.likelihoods._derived import is_likelihood as is_likelihood
from jaxconcepts.likelihoods._derived import loss_gradient as loss_gradient
from jaxconcepts.likelihoods._derived import losses_of as losses_of
from jaxconcepts.likelihoods._derived import sample_of as sample_of
from jaxconcepts.likelihoods._derived import with_fields as with_fields
from jaxconcepts.likelihoods._distribution import FromDistribution, from_distribution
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
    "FromDistribution",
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
    "from_distribution",
    "gamma",
    "gaussian",
    "heteroscedastic_gaussian",
    "negative_binomial",
    "poisson",
    "student_t",
]

"""Error bars: maximum likelihood, the Cramér-Rao bound and the Laplace approximation."""

from jaxconcepts.inference._cramer_rao import covariance, standard_errors
from jaxconcepts.inference._estimate import DerivedQuantity, Estimate
from jaxconcepts.inference._maximum_likelihood import fit_density, maximum_likelihood
from jaxconcepts.inference._posterior import Laplace, laplace, posterior

__all__ = [
    "DerivedQuantity",
    "Estimate",
    "Laplace",
    "covariance",
    "fit_density",
    "laplace",
    "maximum_likelihood",
    "posterior",
    "standard_errors",
]

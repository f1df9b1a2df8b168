"""Error bars: maximum likelihood, the Cramér-Rao bound and the Laplace approximation."""

from jaxconcepts.inference._cramer_rao import covariance, standard_errors
from jaxconcepts.inference._estimate import DerivedQuantity, Estimate
from jaxconcepts.inference._laplace import Laplace, laplace
from jaxconcepts.inference._maximum_likelihood import fit_density, maximum_likelihood

__all__ = [
    "DerivedQuantity",
    "Estimate",
    "Laplace",
    "covariance",
    "fit_density",
    "laplace",
    "maximum_likelihood",
    "standard_errors",
]

"""Gaussian posteriors around trained parameters."""

from jaxconcepts.inference._posterior._from_data import posterior
from jaxconcepts.inference._posterior._laplace import Laplace, laplace

__all__ = ["Laplace", "laplace", "posterior"]

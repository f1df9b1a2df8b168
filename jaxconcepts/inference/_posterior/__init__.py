"""Gaussian posteriors around trained parameters."""

from jaxconcepts.inference._posterior._laplace import Laplace, laplace
from jaxconcepts.inference._posterior._one_call import posterior

__all__ = ["Laplace", "laplace", "posterior"]

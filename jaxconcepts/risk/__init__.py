"""From per-example losses to one objective."""

from jaxconcepts.risk._linear import linear_cross_entropy, linear_kl
from jaxconcepts.risk._means import Estimate, empirical, expected, nll, structural

__all__ = ["Estimate", "empirical", "expected", "linear_cross_entropy", "linear_kl", "nll", "structural"]

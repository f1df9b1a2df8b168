"""From per-example losses to one objective."""

from jaxconcepts.risk._linear import linear_cross_entropy, linear_kl
from jaxconcepts.risk._means import MonteCarloEstimate, empirical, expected, structural
from jaxconcepts.risk._nll import nll
from jaxconcepts.risk._terms import Term as Term
from jaxconcepts.risk._terms import Totals as Totals
from jaxconcepts.risk._terms import by_term as by_term
from jaxconcepts.risk._terms import split_terms as split_terms
from jaxconcepts.risk._terms import terms_of as terms_of

__all__ = [
    "MonteCarloEstimate",
    "empirical",
    "expected",
    "linear_cross_entropy",
    "linear_kl",
    "nll",
    "structural",
]

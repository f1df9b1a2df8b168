"""From per-example losses to one objective."""

from jaxconcepts.risk._means import Estimate, empirical, expected, nll, structural

__all__ = ["Estimate", "empirical", "expected", "nll", "structural"]

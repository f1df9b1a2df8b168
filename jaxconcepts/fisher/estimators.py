"""Each structure of matrix from a `Problem`, for packages that work inside one trace. Not for users."""

from jaxconcepts.fisher._directions import (
    Directions,
    Exact,
    HeadPart,
    Probed,
    Sampled,
    directions_of,
    unit_vectors,
)
from jaxconcepts.fisher._factors import kronecker
from jaxconcepts.fisher._problem import Problem, TracedTerm
from jaxconcepts.fisher._products import product, slopes_and_gram
from jaxconcepts.fisher._rows import dense, low_rank
from jaxconcepts.fisher._squares import diagonal, eigen_kronecker, formed_entries, in_bases
from jaxconcepts.fisher._sums import layers_of, networks_of

__all__ = [
    "Directions",
    "Exact",
    "HeadPart",
    "Probed",
    "Problem",
    "Sampled",
    "TracedTerm",
    "dense",
    "diagonal",
    "directions_of",
    "eigen_kronecker",
    "formed_entries",
    "in_bases",
    "kronecker",
    "layers_of",
    "low_rank",
    "networks_of",
    "product",
    "slopes_and_gram",
    "unit_vectors",
]

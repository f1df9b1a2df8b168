"""Fisher information, of a density or of a model with a likelihood."""

from jaxconcepts.fisher._dense import Dense
from jaxconcepts.fisher._density import expected_information, observed_information, per_sample_scores, score
from jaxconcepts.fisher._diagonal import Diagonal
from jaxconcepts.fisher._eigenpairs import eigenpairs
from jaxconcepts.fisher._kronecker import EigenKronecker, Kronecker
from jaxconcepts.fisher._matrix import Matrix, StoredMatrix
from jaxconcepts.fisher._merge import accumulate, merge
from jaxconcepts.fisher._models import dense, diagonal, ekfac, explain, kfac, operator
from jaxconcepts.fisher._operator import Operator

__all__ = [
    "Dense",
    "Diagonal",
    "EigenKronecker",
    "Kronecker",
    "Matrix",
    "Operator",
    "StoredMatrix",
    "accumulate",
    "dense",
    "diagonal",
    "eigenpairs",
    "ekfac",
    "expected_information",
    "explain",
    "kfac",
    "merge",
    "observed_information",
    "operator",
    "per_sample_scores",
    "score",
]

"""Fisher information, of a density or of a model with a likelihood."""

from jaxconcepts.fisher import estimators as estimators
from jaxconcepts.fisher._accumulate import STRUCTURES as STRUCTURES
from jaxconcepts.fisher._accumulate import accumulate
from jaxconcepts.fisher._density import expected_information, observed_information, per_sample_scores, score
from jaxconcepts.fisher._explain import explain
from jaxconcepts.fisher._models import dense, diagonal, ekfac, kfac, low_rank, operator
from jaxconcepts.matrices import (
    Dense,
    Diagonal,
    EigenKronecker,
    Kronecker,
    LowRank,
    Matrix,
    Operator,
    StoredMatrix,
    eigenpairs,
    merge,
)

__all__ = [
    "Dense",
    "Diagonal",
    "EigenKronecker",
    "Kronecker",
    "LowRank",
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
    "low_rank",
    "merge",
    "observed_information",
    "operator",
    "per_sample_scores",
    "score",
]

"""The structures that a curvature matrix can have, and their algebra."""

from jaxconcepts.matrices._dense import Dense
from jaxconcepts.matrices._diagonal import Diagonal
from jaxconcepts.matrices._eigenpairs import eigenpairs
from jaxconcepts.matrices._factors import Basis as Basis
from jaxconcepts.matrices._factors import Factors as Factors
from jaxconcepts.matrices._factors import add_factors as add_factors
from jaxconcepts.matrices._factors import diagonal_of as diagonal_of
from jaxconcepts.matrices._factors import eigh_all as eigh_all
from jaxconcepts.matrices._factors import is_factors as is_factors
from jaxconcepts.matrices._hessian import hessian
from jaxconcepts.matrices._inverse import inverse_roots as inverse_roots
from jaxconcepts.matrices._kronecker import EigenKronecker, Kronecker
from jaxconcepts.matrices._low_rank import LowRank
from jaxconcepts.matrices._merge import CLASSES as CLASSES
from jaxconcepts.matrices._merge import INDEPENDENT_LABELS as INDEPENDENT_LABELS
from jaxconcepts.matrices._merge import UNIT_DISPERSION as UNIT_DISPERSION
from jaxconcepts.matrices._merge import Assumptions as Assumptions
from jaxconcepts.matrices._merge import merge
from jaxconcepts.matrices._merge import total_count as total_count
from jaxconcepts.matrices._operator import Operator
from jaxconcepts.matrices._protocol import Matrix, StoredMatrix
from jaxconcepts.matrices._solve import conjugate_gradients as conjugate_gradients
from jaxconcepts.matrices._solve import solve_or_nan as solve_or_nan
from jaxconcepts.matrices._vectors import check_dense_size as check_dense_size
from jaxconcepts.matrices._vectors import decomposed as decomposed
from jaxconcepts.matrices._vectors import dense_of as dense_of
from jaxconcepts.matrices._vectors import mask_of as mask_of
from jaxconcepts.matrices._vectors import template_of as template_of
from jaxconcepts.matrices._vectors import without_frozen as without_frozen

__all__ = [
    "Dense",
    "Diagonal",
    "EigenKronecker",
    "Kronecker",
    "LowRank",
    "Matrix",
    "Operator",
    "StoredMatrix",
    "eigenpairs",
    "hessian",
    "merge",
]

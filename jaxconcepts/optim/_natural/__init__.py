"""The natural gradient: a preconditioner, and a rule for the step's length on new or repeated batches."""

from jaxconcepts.optim._natural._optimizer import natural_gradient
from jaxconcepts.optim._natural._state import NaturalGradientState

__all__ = ["NaturalGradientState", "natural_gradient"]

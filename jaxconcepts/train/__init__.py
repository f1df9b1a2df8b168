"""Shuffled batches and a compiled training loop."""

from jaxconcepts.train._batches import batches
from jaxconcepts.train._fit import fit
from jaxconcepts.train._result import FitResult, Position

__all__ = ["FitResult", "Position", "batches", "fit"]

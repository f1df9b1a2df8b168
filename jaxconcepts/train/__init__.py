"""Shuffled batches and a compiled training loop."""

from jaxconcepts.train._batches import batches
from jaxconcepts.train._fit import FitResult, fit
from jaxconcepts.train._step import Position

__all__ = ["FitResult", "Position", "batches", "fit"]

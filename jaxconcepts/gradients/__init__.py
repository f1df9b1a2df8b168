"""Per-example gradients, never all held at once: their norms, their clipped sum, their noise and influence.

An example's gradient `g` is that of its summed, weighted loss.
"""

from jaxconcepts.gradients._data import batches_of as batches_of
from jaxconcepts.gradients._influence import influence, self_influence
from jaxconcepts.gradients._inverse import inverse_of as inverse_of
from jaxconcepts.gradients._norms import clipped_sum, noise_scale, norms

__all__ = ["clipped_sum", "influence", "noise_scale", "norms", "self_influence"]

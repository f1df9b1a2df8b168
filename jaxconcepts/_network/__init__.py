"""A model, traced: its layers, whether its examples interact, and backward passes in chunks.

It is the only code that reads a model's jaxpr, and it knows no likelihood. Finding layers and splitting a
batch add speed and structure, and never decide what is right.
"""

from jaxconcepts._network._gradients import (
    Gradients,
    LayerGradients,
    LeafGradients,
    OuterProducts,
    has_disjoint_rows,
    is_index,
    prefers_gram,
)
from jaxconcepts._network._interaction import INTERACTION, by_interaction, compared
from jaxconcepts._network._layout import INPUT, OUTPUT, Layout, StoredLayout
from jaxconcepts._network._model import Outputs, TracedModel
from jaxconcepts._network._network import Layer, Network, with_common_layers
from jaxconcepts._network._parameters import Parameters, with_parameters
from jaxconcepts._network._passes import (
    Chunk,
    NoForwardModeError,
    Preference,
    Seeds,
    examples_at_once,
    linearised,
    map_chunks,
    map_gradients,
    reduce_gradients,
)
from jaxconcepts._network._views import RESHAPES

__all__ = [
    "INPUT",
    "INTERACTION",
    "OUTPUT",
    "RESHAPES",
    "Chunk",
    "Gradients",
    "Layer",
    "LayerGradients",
    "Layout",
    "LeafGradients",
    "Network",
    "NoForwardModeError",
    "OuterProducts",
    "Outputs",
    "Parameters",
    "Preference",
    "Seeds",
    "StoredLayout",
    "TracedModel",
    "by_interaction",
    "compared",
    "examples_at_once",
    "has_disjoint_rows",
    "is_index",
    "linearised",
    "map_chunks",
    "map_gradients",
    "prefers_gram",
    "reduce_gradients",
    "with_common_layers",
    "with_parameters",
]

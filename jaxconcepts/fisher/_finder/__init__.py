"""The only code that reads jaxprs. It adds speed and structure, and never decides correctness."""

from jaxconcepts.fisher._finder._independence import proves_independence
from jaxconcepts.fisher._finder._network import Layer, Network, find_layers

__all__ = ["Layer", "Network", "find_layers", "proves_independence"]

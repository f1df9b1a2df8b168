"""Optimizers as optax `GradientTransformation`s, and schedules."""

from jaxconcepts.optim._descent import GradientDescentState, gradient_descent
from jaxconcepts.optim._natural import NaturalGradientState, natural_gradient
from jaxconcepts.optim._proximal import ProximalState, proximal_gradient, proximal_params
from jaxconcepts.optim._scale_by_fisher import ScaleByFisherState, scale_by_fisher
from jaxconcepts.optim._schedules import multi_step_schedule
from jaxconcepts.optim._soap import SoapState, soap

__all__ = [
    "GradientDescentState",
    "NaturalGradientState",
    "ProximalState",
    "ScaleByFisherState",
    "SoapState",
    "gradient_descent",
    "multi_step_schedule",
    "natural_gradient",
    "proximal_gradient",
    "proximal_params",
    "scale_by_fisher",
    "soap",
]

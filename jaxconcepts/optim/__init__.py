"""Optimizers as optax `GradientTransformation`s, and schedules."""

from jaxconcepts.optim._descent import GradientDescentState, gradient_descent
from jaxconcepts.optim._natural_gradient import natural_gradient
from jaxconcepts.optim._natural_state import NaturalGradientState
from jaxconcepts.optim._proximal import ProximalState, proximal_gradient, proximal_params
from jaxconcepts.optim._scale_by_fisher import ScaleByFisherState, scale_by_fisher
from jaxconcepts.optim._schedules import multi_step_schedule

__all__ = [
    "GradientDescentState",
    "NaturalGradientState",
    "ProximalState",
    "ScaleByFisherState",
    "gradient_descent",
    "multi_step_schedule",
    "natural_gradient",
    "proximal_gradient",
    "proximal_params",
    "scale_by_fisher",
]

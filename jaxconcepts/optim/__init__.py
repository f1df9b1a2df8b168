"""Optimizers as optax `GradientTransformation`s, and schedules."""

from jaxconcepts.optim._descent import GradientDescentState, gradient_descent
from jaxconcepts.optim._proximal import ProximalState, proximal_gradient, proximal_params
from jaxconcepts.optim._schedules import multi_step_schedule

__all__ = [
    "GradientDescentState",
    "ProximalState",
    "gradient_descent",
    "multi_step_schedule",
    "proximal_gradient",
    "proximal_params",
]

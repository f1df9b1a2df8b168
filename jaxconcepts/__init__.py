"""The mathematics of training for JAX, right to second order."""

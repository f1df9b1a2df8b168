"""Finding a maximum of a likelihood, and the errors around it."""

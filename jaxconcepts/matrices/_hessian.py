"""The Hessian of any scalar function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, as_float, precise, static_mask, with_auto_axes
from jaxconcepts._network import Parameters, with_parameters
from jaxconcepts.matrices._operator import Operator


def hessian(function: Callable[[PyTree], Array], params: PyTree, *, mask: Any = None) -> Operator:
    """`∇² function(params)` as products with vectors. It may be indefinite.

    Args:
        function: Gives a scalar.
        params: A pytree of arrays.
        mask: As in optax, the leaves that count. The others are frozen, and `None` in a vector.

    Examples:
        >>> matrix = jc.matrices.hessian(lambda w: w[0] ** 2 * w[1], [1.0, 0.0])
        >>> print(jc.matrices.eigenpairs(jax.random.key(0), matrix, 2)[0].round(3))
        [ 2. -2.]
    """
    return _hessian(function, params, static_mask(mask, params))


@precise("function", "mask")
def _hessian(function: Callable[[PyTree], Array], params: PyTree, mask: Any) -> Operator:
    def product(function: Callable[[PyTree], Array], params: PyTree, vector: PyTree) -> PyTree:
        parameters = checked(function, params)
        gradient = jax.grad(lambda leaves: as_float("function", function(parameters.whole(leaves))))
        # Reverse over reverse, so that a `custom_vjp` will do.
        (pushed,) = jax.vjp(gradient, parameters.leaves)[1](jax.tree.leaves(vector))
        return parameters.treedef.unflatten(pushed)

    def checked(function: Callable[[PyTree], Array], params: PyTree) -> Parameters:
        def use(parameters: Parameters) -> Parameters:
            value = jax.eval_shape(lambda leaves: function(parameters.whole(leaves)), parameters.leaves)
            if getattr(value, "shape", None) != ():
                raise ValueError(f"function must return a scalar, got {value}")
            return parameters

        return with_parameters(use, params, mask)

    template = checked(function, params).template()
    return Operator.of(
        lambda vector: with_auto_axes(product, function, params, vector), template, jnp.ones(())
    )

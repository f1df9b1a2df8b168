"""The objective of a model with a likelihood."""

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, AxisName, Batch, Model, PyTree, align, compiled, is_floating
from jaxconcepts._network import TracedModel
from jaxconcepts.likelihoods import Likelihood, losses_of
from jaxconcepts.risk._means import empirical
from jaxconcepts.risk._terms import Head, Term, Totals, terms_of


@compiled("model", "likelihood", "axis_name")
def nll(
    model: Model, likelihood: Likelihood, params: PyTree, batch: Batch, *, axis_name: AxisName = None
) -> Array:
    """The mean negative log likelihood per observation, `−Σ w·log p(y | model(params, x)) / Σ w`.

    With several outputs it is the sum of their means, and several terms pool their observations.

    Args:
        model: `model(params, inputs) -> outputs`, with examples along axis 0.
        likelihood: The distribution of a target given its outputs.
        params: A pytree.
        batch: `(inputs, targets)` or `(inputs, targets, weights)`. An example without any weight may hold
            anything, NaN included, unless other examples read its inputs.
        axis_name: Under `shard_map`, the axis over which the batch is split.

    Examples:
        >>> batch = np.array([1.0, np.nan]), np.array([1, 0]), np.array([1, 0])
        >>> print(f"{jc.risk.nll(jnp.multiply, jc.likelihoods.bernoulli(), 0.0, batch):.5f}")
        0.69315
    """
    risks, weights = zip(
        *(_of_term(t, params, axis_name) for t in terms_of(model, likelihood, batch)), strict=True
    )
    if len(risks) == 1:
        return risks[0]
    return empirical(jnp.stack(risks), jnp.stack(weights))


def _safe_inputs(term: Term, params: PyTree, axis_name: AxisName) -> PyTree:
    """The term's inputs, with padding replaced wherever that changes no other example's outputs."""
    if (live := term.live()) is None:
        return term.inputs
    given, treedef = jax.tree.flatten(params)
    floats = {index: leaf for index, leaf in enumerate(given) if is_floating(leaf)}

    def function(leaves: list[Array], inputs: PyTree) -> tuple[Array, ...]:
        own = dict(zip(floats, leaves, strict=True))
        return term.model(
            jax.tree.unflatten(treedef, (own.get(i, leaf) for i, leaf in enumerate(given))), inputs
        )

    return TracedModel(function, list(floats.values()), term.inputs, live, axis_name).safe_inputs()


def _of_term(term: Term, params: PyTree, axis_name: AxisName) -> tuple[Array, Array]:
    """The sum of its heads' means, and its weight."""

    def of_head(head: Head, outputs: Array, weights: Array) -> Array:
        if head.targets is None:
            raise ValueError("batch must hold targets to have a likelihood, got None")
        if head.weights is not None:
            # Cuts the gradient of whatever a likelihood makes of a padded observation.
            outputs = jnp.where(align(weights != 0, outputs.ndim), outputs, jax.lax.stop_gradient(outputs))
        return empirical(losses_of(head.likelihood, outputs, head.targets), head.weights, axis_name=axis_name)

    outputs = term.model(params, _safe_inputs(term, params, axis_name))
    weights = term.weights([each.shape for each in outputs])
    first, *others = map(of_head, term.heads, outputs, weights)
    return sum(others, first), Totals.of(weights, axis_name).weight

"""How well a model, or its posterior, predicts a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconcepts._core import Array, PyTree, added, observation_shape, precise, weighted, with_auto_axes
from jaxconcepts._network import Outputs, compared, map_chunks
from jaxconcepts.fisher.estimators import Exact, HeadPart, Problem, TracedTerm
from jaxconcepts.inference._posterior._laplace import Laplace, distribution_of
from jaxconcepts.likelihoods import Bernoulli, Categorical, Gaussian, losses_of
from jaxconcepts.matrices import mask_of


def _summed(statistic: Callable[[HeadPart], PyTree]) -> Callable[..., PyTree]:
    """Its weighted sum over all observations, as a function of `(model, likelihood, params, batch)`."""

    @precise("model", "likelihood")
    def total(model: Any, likelihood: Any, params: PyTree, batch: Any) -> PyTree:
        def of_term(term: TracedTerm) -> list[PyTree]:
            outputs = map_chunks(term.model, functools.partial(term.model.apply, term.model.leaves))
            return [_weighted_sum(head, statistic(head)) for head in _heads(term, term.observations, outputs)]

        def run(*arguments: Any) -> PyTree:
            terms = Problem.of(*arguments, directions=Exact(), pool_heads=True).terms  # type: ignore[misc]
            return added([own for term in terms for own in of_term(term)])

        return with_auto_axes(run, model, likelihood, params, batch)

    return total


def _log_likelihoods(head: HeadPart) -> Array:
    return -losses_of(head.likelihood, head.outputs, head.observations.targets)


log_likelihood = _summed(_log_likelihoods)


@_summed
def residual_squares(head: HeadPart) -> tuple[Array, Array]:
    """Of a Gaussian with a variance of 1, and how many there are."""
    squares = head.likelihood.deviance(head.outputs, head.observations.targets)
    return squares, jnp.full_like(squares, head.outputs.size // max(squares.size, 1))


@_summed
def classifications(head: HeadPart) -> tuple[Array, Array, Array]:
    """The number of labels, how many of them the model gets wrong, and how many it expects to."""
    logits, targets = head.outputs, head.observations.targets
    if isinstance(head.likelihood, Bernoulli):
        parts = (
            jnp.ones_like(logits),
            jnp.where(logits > 0, 1 - 1.0 * targets, targets),
            jax.nn.sigmoid(-abs(logits)),
        )
        return jax.tree.map(lambda part: part.reshape(*observation_shape(logits.shape), -1).sum(-1), parts)
    if not isinstance(head.likelihood, Categorical):
        return (jnp.zeros_like(head.observations.weights),) * 3
    shares = targets if targets.shape == logits.shape else jax.nn.one_hot(targets, logits.shape[-1])
    right = jnp.take_along_axis(shares, jnp.argmax(logits, -1, keepdims=True), -1)[..., 0]
    return jnp.ones_like(right), 1 - right, 1 - jnp.max(jax.nn.softmax(logits), -1)


@precise("model", "likelihood")
def log_predictive(posterior: Laplace, key: Array, model: Any, likelihood: Any, batch: Any) -> Array:
    """`Σ w·log p(y | x)` under the linearised model."""

    def of_term(posterior: Laplace, key: Array, term: TracedTerm) -> Array:
        def log_likelihoods(outputs: Outputs, observations: PyTree) -> list[Array]:
            return list(map(_log_likelihoods, _heads(term, observations, outputs)))

        def widened(head: HeadPart, variance: Array) -> Array:
            noise = 1 / head.likelihood.fisher_matvec(head.outputs, jnp.ones_like(variance))
            return -Gaussian(jnp.sqrt(noise + variance)).nll(head.outputs, head.observations.targets)

        if all(isinstance(own, Gaussian) for own in term.likelihoods):
            means, variances, _ = distribution_of(posterior, compared(term.model)).moments()
            scores = list(map(widened, _heads(term, term.observations, means), variances))
        else:
            scores = distribution_of(posterior, term.model).log_mean_exp(
                key, log_likelihoods, term.observations
            )
        return jnp.asarray(
            sum(
                jnp.sum(weighted(own.weights, score))
                for own, score in zip(term.observations, scores, strict=True)
            )
        )

    def run(posterior: Laplace, key: Array, model: Any, likelihood: Any, batch: Any) -> Array:
        mask = mask_of(posterior.matrix, posterior.params)
        problem = Problem.of(model, likelihood, posterior.params, batch, Exact(), mask=mask, pool_heads=True)
        return jnp.asarray(sum(of_term(posterior, key, term) for term in problem.terms))

    return with_auto_axes(run, posterior, key, model, likelihood, batch)


def _heads(term: TracedTerm, observations: Sequence[Any], outputs: Outputs) -> list[HeadPart]:
    if any(own.targets is None for own in observations):
        raise ValueError("data and validation must hold targets to choose a noise or a prior, got None")
    return term.heads(observations, outputs)


def _weighted_sum(head: HeadPart, values: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.sum(head.weighted(leaf)), values)

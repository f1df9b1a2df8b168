"""What each kind of matrix means, with weights, chunks and every likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.fisher.reference import (
    assert_close,
    blocks,
    categorical_fisher,
    flat,
    jacobian,
    mlp,
    mlp_params,
    normal,
    random_like,
)

CATEGORICAL = jc.likelihoods.categorical()
STRUCTURES = ["dense", "operator", "diagonal", "kfac", "ekfac"]


def assert_faithful(structure, matrix, truth, params, tolerance=2e-5):
    """All that the structure promises to get exactly right."""
    got = np.asarray(matrix.to_dense())
    if structure in ("dense", "operator"):
        assert_close(got, truth, tolerance)
    elif structure == "diagonal":
        assert_close(got, np.diag(np.diag(truth)), tolerance)
    else:
        bias, *weights = blocks(params)
        assert_close(got[bias], np.diag(np.diag(truth[bias])), tolerance)
        if structure == "ekfac":
            assert_close(*([np.trace(whole[at]) for at in weights] for whole in (got, truth)), tolerance)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("kind", ["exact", "empirical"])
def test_weighted_sequences_with_spoilt_padding(structure, kind):
    rng = np.random.default_rng(0)
    params, inputs, labels = mlp_params(), normal(7, 2, 4), rng.integers(3, size=(7, 2))
    weights = rng.uniform(0.5, 2, (7, 2)) * np.array([[0, 0], [1, 0], *[[1, 1]] * 4, [0, 0]])
    truth = categorical_fisher(mlp, params, inputs, weights, labels if kind == "empirical" else None)

    batch = inputs.at[0].set(jnp.nan).at[6].set(jnp.inf), np.where(weights > 0, labels, -100), weights
    matrix = getattr(jc.fisher, structure)(mlp, CATEGORICAL, params, batch, kind=kind, chunk_size=3)
    assert_faithful(structure, matrix, truth, params)
    assert_close(matrix.num_observations, weights.sum())
    if structure == "kfac":  # The output factor is the bias's matrix, with each position on its own.
        own = labels.ravel() if kind == "empirical" else None
        bias, hidden, _ = blocks(params)
        outputs = categorical_fisher(mlp, params, inputs.reshape(14, 4), weights.ravel(), own)[bias]
        moments = np.einsum("e,eri,erj->ij", weights.mean(1), inputs, inputs) / weights.sum()
        assert_close(matrix.to_dense()[hidden], np.kron(moments, outputs))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_sampled_converges_to_exact(structure):
    arguments = mlp, CATEGORICAL, mlp_params(), (normal(5, 2, 4), None, np.arange(5.0))
    build = getattr(jc.fisher, structure)
    sampled = build(*arguments, kind="sampled", key=jax.random.key(0), num_samples=10_000)
    assert_close(sampled.to_dense(), build(*arguments).to_dense(), 0.04)


def test_draws_depend_on_neither_chunks_nor_structure():
    arguments = mlp, CATEGORICAL, mlp_params(), (normal(9, 4), None)
    options = {"kind": "sampled", "key": jax.random.key(1)}
    dense = jc.fisher.dense(*arguments, **options)
    assert_close(jc.fisher.diagonal(*arguments, **options, chunk_size=2).diagonal(), dense.diagonal())
    assert_close(jc.fisher.operator(*arguments, **options, chunk_size=4).to_dense(), dense.to_dense())


@pytest.mark.parametrize("accumulated", [False, True])
def test_a_sampled_eigenbasis_is_measured_with_other_draws(accumulated):
    """The Fisher is the identity. One draw has no curvature along the other vectors of its own basis."""
    arguments, batch = (
        (lambda w, x: x @ w, jc.likelihoods.gaussian(), np.ones((1, 4))),
        (np.ones((1, 1)), None),
    )
    options = {"kind": "sampled", "key": jax.random.key(0)}
    matrix = (
        jc.fisher.accumulate("ekfac", *arguments, [batch], **options)
        if accumulated
        else jc.fisher.ekfac(*arguments, batch, **options)
    )
    assert np.sort(matrix.eigenvalues())[-2] > 1e-3


@pytest.mark.parametrize(
    ("likelihood", "curvature"),
    [
        (jc.likelihoods.bernoulli(), lambda z: 1 / (2 + 2 * np.cosh(z))),
        (jc.likelihoods.poisson(), np.exp),
        (jc.likelihoods.gaussian(0.5), lambda z: np.full_like(z, 4)),
        (jc.likelihoods.heteroscedastic_gaussian(), lambda z: np.c_[np.exp(-2 * z[:, 2:]), 0 * z[:, 2:] + 2]),
    ],
)
def test_every_likelihood(likelihood, curvature):
    params, inputs = jax.tree.map(lambda leaf: leaf / 2, mlp_params(4)), normal(6, 4)
    outputs, derivatives = jacobian(mlp, params, inputs)
    truth = np.einsum("nc,ncp,ncq->pq", curvature(outputs), derivatives, derivatives) / 6
    arguments, vector = (mlp, likelihood, params, (inputs, None)), random_like(params)
    assert_close(jc.fisher.dense(*arguments).to_dense(), truth)
    assert_close(jc.fisher.operator(*arguments).matvec(vector), truth @ flat(vector))
    sampled = jc.fisher.diagonal(*arguments, kind="sampled", key=jax.random.key(0), num_samples=5000)
    assert_close(sampled.diagonal(), np.diag(truth), 0.08)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_very_confident_classifier_keeps_its_tiny_curvature(structure):
    def model(params, x):
        return mlp(params, x) + jnp.array([[40.0, 0, 0]])

    params, inputs = mlp_params(), normal(6, 4)
    truth = categorical_fisher(model, params, inputs)
    matrix = getattr(jc.fisher, structure)(model, CATEGORICAL, params, (inputs, None))
    assert 0 < truth.max() < 1e-12
    assert_faithful(structure, matrix, truth, params, 1e-4)
    assert np.linalg.eigvalsh(np.asarray(matrix.to_dense(), float)).min() > -1e-6 * truth.max()


def test_directions_beyond_one_chunk(monkeypatch):
    arguments = CATEGORICAL, mlp_params(7), (normal(3, 4), None)
    whole = jc.fisher.kfac(mlp, *arguments).to_dense()
    monkeypatch.setattr("jaxconcepts._core._chunks._CPU_CHUNK_ENTRIES", 150)
    assert_close(jc.fisher.kfac(lambda *args: mlp(*args), *arguments).to_dense(), whole)


@pytest.mark.parametrize("spoilt", [([0, 3], None), ([0, 1], [1, -1])], ids=["label", "weight"])
def test_wrong_values_give_nan(spoilt):
    matrix = jc.fisher.diagonal(mlp, CATEGORICAL, mlp_params(), (normal(2, 4), *spoilt), kind="empirical")
    assert np.isnan(matrix.trace())


def test_no_weight_gives_zeros():
    matrix = jc.fisher.ekfac(mlp, CATEGORICAL, mlp_params(), (normal(2, 4) * np.nan, None, [0, 0]))
    assert (matrix.trace(), matrix.num_observations) == (0, 0)


def test_fisher_is_differentiable(x64):
    def trace(scale):
        return jc.fisher.diagonal(
            jnp.multiply, jc.likelihoods.poisson(), scale, ([1, 2, 3], None), chunk_size=2
        ).trace()

    x = np.array([1, 2, 3])
    assert_close(jax.grad(trace)(0.5), np.mean(x**3 * np.exp(x / 2)), 1e-12)
    assert_close(jax.hessian(trace)(0.5), np.mean(x**4 * np.exp(x / 2)), 1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "true"}, "kind must be one of 'exact', 'sampled', 'empirical', 'probed', got 'true'"),
        ({"kind": "sampled"}, "key must be a random key"),
        ({"kind": "empirical"}, "must hold targets"),
        ({"chunk_size": 0}, "chunk_size must be a static integer of at least 1"),
        ({"likelihood": jc.likelihoods.categorical}, "likelihood must be one such as"),
        ({"batch": np.ones((3, 4))}, r"batch must be a tuple \(inputs, targets\)"),
        ({"batch": (np.ones((3, 4)), None, np.ones((3, 1)))}, r"weights must have .* got \(3, 1\)"),
        ({"model": lambda w, x: (x @ w).T}, "model must return the 3 examples along axis 0"),
        ({"model": lambda w, x: (x @ w, x)}, "model must return one array"),
        ({"params": {"activation": jnp.tanh}}, "eqx.partition"),
        ({"params": np.ones((4, 4097))}, "at most 4,096.*kind='sampled'"),
        ({"params": np.ones((4, 10_000))}, "at most 32,768; use `fisher.operator`"),
    ],
)
def test_refusals(changes, message):
    arguments = {"model": lambda w, x: x @ w, "likelihood": CATEGORICAL, "params": np.ones((4, 2))}
    with pytest.raises(ValueError, match=message):
        jc.fisher.dense(**arguments | {"batch": (np.ones((3, 4)), None)} | changes)

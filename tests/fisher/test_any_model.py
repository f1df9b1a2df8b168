"""Heads, terms, masks and likelihoods with fewer methods, in every structure and kind."""

import types

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.fisher.reference import assert_close, fisher_of, flat, jacobian, normal, random_like

KEY, CATEGORICAL = jax.random.key(0), jc.likelihoods.categorical()


class Counts:
    """A Poisson likelihood without closed forms for its Fisher."""

    def nll(self, outputs, targets):
        return jnp.exp(outputs) - targets * outputs

    def sample(self, key, outputs):
        return jax.random.poisson(key, jnp.exp(outputs))

    def kl(self, p, q):
        return jnp.exp(p) * (p - q - 1) + jnp.exp(q)


def hidden(params, x):
    return jnp.tanh(x @ params["frozen"]) @ params["body"] + params["bias"][None]


def heads(params, x):
    features = hidden(params, x)
    return {"class": features, "count": jnp.sin(features).sum(1), "features": x}


def edge(params, x):
    return hidden(params, x) ** 2


MODEL = {"heads": heads, "edge": edge}
LIKELIHOOD = {
    "heads": {"class": CATEGORICAL, "count": Counts(), "features": None},
    "edge": jc.likelihoods.from_distribution(lambda means: distrax.Normal(means, 2.0)),
}
MASK = {"bias": True, "body": True, "frozen": False}


@pytest.fixture
def problem(x64):
    """With each kind's matrix by brute force."""
    params = {"bias": normal(3) / 2, "body": normal(4, 3) / 2, "frozen": normal(2, 4)}
    x, labels, counts = normal(5, 2), np.array([0, 2, 1, 1, 0]), np.array([0.0, 3, 1, 2, 1])
    weights, points, values = np.array([1, 2, 0, 0.5, 1.5]), normal(3, 2), normal(3, 3)
    batch = {
        "heads": (x, {"class": labels, "count": counts, "features": None}, weights),
        "edge": (points, values),
    }

    def free(model, inputs):
        outputs, derivatives = jacobian(model, params, inputs)
        return outputs, derivatives[..., :15]

    classes = free(lambda *args: heads(*args)["class"], x)
    (logs, of_logs), (means, of_means) = free(lambda *args: heads(*args)["count"], x), free(edge, points)
    scores = np.einsum("nc,ncp->np", (means - values) / 4, of_means)
    exact = (
        5 * fisher_of(*classes, weights)
        + of_logs.T * weights * np.exp(logs) @ of_logs
        + np.einsum("ncp,ncq->pq", of_means, of_means) / 4
    )
    empirical = (
        5 * fisher_of(*classes, weights, labels)
        + of_logs.T * weights * (np.exp(logs) - counts) ** 2 @ of_logs
        + scores.T @ scores
    )
    rows = np.tanh(np.concatenate([x, points]) @ params["frozen"])
    moments = rows.T * np.append(weights, np.ones(3)) @ rows / 8
    return types.SimpleNamespace(
        arguments=(MODEL, LIKELIHOOD, params, batch),
        exact=exact / 8,
        empirical=empirical / 8,
        moments=moments,
    )


def kept_by(structure, truth, moments):
    """What the structure keeps of the matrix of a bias and its layer."""
    if structure == "diagonal":
        return np.diag(np.diag(truth))
    if structure not in ("kfac", "ekfac"):
        return truth
    block = np.kron(moments, truth[:3, :3])
    if structure == "ekfac":
        basis = np.kron(np.linalg.eigh(moments)[1], np.linalg.eigh(truth[:3, :3])[1])
        block = basis * np.diag(basis.T @ truth[3:, 3:] @ basis) @ basis.T
    return jax.scipy.linalg.block_diag(np.diag(np.diag(truth)[:3]), block)


@pytest.mark.parametrize("kind", ["exact", "empirical", "sampled", "probed"])
@pytest.mark.parametrize("structure", jc.fisher.STRUCTURES)
def test_all_forms_at_once(structure, kind, problem):
    options = {"kind": kind, "mask": MASK, "key": KEY, "num_samples": 2000}
    matrix = getattr(jc.fisher, structure)(*problem.arguments, **options)
    truth = kept_by(structure, problem.empirical if kind == "empirical" else problem.exact, problem.moments)
    vector = random_like(problem.arguments[2]) | {"frozen": None}
    product = matrix.matvec(vector)
    assert product["frozen"] is None
    assert matrix.num_observations == 8
    assert_close(product, truth @ flat(vector), 0.06 if kind in ("sampled", "probed") else 1e-10)


def test_heads_with_unequal_weights_add_their_means_and_have_no_count():
    def model(w, x):
        return x * w, 2 * x * w

    arguments = model, (jc.likelihoods.gaussian(1.0),) * 2, 1.0, ([1.0, 3.0], None, ([1, 1], [0, 1]))
    means, pooled = (jc.fisher.dense(*arguments, pool_heads=pool) for pool in (False, True))
    assert_close(means.trace(), (1 + 9) / 2 + 36)
    assert_close(jc.inference.standard_errors(pooled), (1 + 9 + 36) ** -0.5)
    for use in (lambda: jc.fisher.merge(means, means), lambda: jc.inference.laplace(means, 1.0)):
        with pytest.raises(ValueError, match="pool_heads=True"):
            use()


@pytest.mark.parametrize(("kind", "missing"), [("exact", "kl"), ("sampled", "sample")])
def test_a_missing_method_is_named(kind, missing):
    methods = {name: getattr(Counts, name) for name in ("nll", "kl", "sample") if name != missing}
    arguments = jnp.multiply, type("Less", (), methods)(), 0.0, (np.array([1.0, 3.0]), None)
    with pytest.raises(ValueError, match=f"a method `{missing}`"):
        jc.fisher.diagonal(*arguments, kind=kind, key=KEY)
    other = {"kind": "sampled", "key": KEY, "num_samples": 5000} if kind == "exact" else {}
    assert_close(jc.fisher.diagonal(*arguments, **other).trace(), 5, 0.06)


def test_hessian_of_a_saddle_under_a_mask(x64):
    values, rotation = np.array([3.0, -5, 1, 0]), np.linalg.qr(normal(4, 4))[0]

    def function(params):
        return params["scale"] * jnp.sum(values * (rotation @ params["w"]) ** 2) / 2

    matrix = jc.matrices.hessian(function, {"scale": 2.0, "w": np.ones(4)}, mask={"scale": False, "w": True})
    assert_close(matrix.to_dense(), 2 * rotation.T * values @ rotation, 1e-12)
    assert_close(jc.matrices.eigenpairs(KEY, matrix, 4, tolerance=1e-10)[0], [6, 2, 0, -10], 1e-9)

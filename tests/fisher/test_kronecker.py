"""K-FAC where theory makes it exact, and against its textbook formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.fisher import zoo
from tests.fisher.reference import assert_close, blocks, categorical_fisher, jacobian, normal

CATEGORICAL, GAUSSIAN = jc.likelihoods.categorical(), jc.likelihoods.gaussian()


@pytest.mark.parametrize("structure", [jc.fisher.kfac, jc.fisher.ekfac])
def test_exact_blocks_on_one_example(structure, x64):
    def model(params, x):
        return (params["left"] @ jnp.tanh(x @ params["flat"].reshape(3, 4).T).T).T

    params, inputs = {"flat": normal(12), "left": normal(5, 3)}, normal(1, 4)
    got, truth = (
        structure(model, CATEGORICAL, params, (inputs, None)).to_dense(),
        categorical_fisher(model, params, inputs),
    )
    for block in blocks(params):
        assert_close(got[block], truth[block], 1e-10)


def test_exact_blocks_of_a_deep_linear_net_stacked_under_scan(x64):
    def model(stack, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0]

    stack, inputs, weights = normal(3, 2, 2), normal(7, 2), np.arange(7.0)
    _, derivatives = jacobian(model, stack, inputs)
    truth = np.einsum("n,ncp,ncq->pq", weights, derivatives, derivatives) / weights.sum()
    got = jc.fisher.kfac(model, GAUSSIAN, stack, (inputs, None, weights)).to_dense()
    assert_close(got, truth * np.kron(np.eye(3), np.ones((4, 4))), 1e-10)


def test_exact_for_a_linear_convolution_with_gaussian_outputs(x64):
    def model(kernel, x):
        return jax.lax.conv_general_dilated(x, kernel[:, :, ::-1], (2,), "SAME", feature_group_count=2)

    def flipped(kernel, x):
        return model(kernel, x).reshape(len(x), -1)

    kernel, inputs = normal(4, 2, 3), normal(3, 4, 7)
    _, derivatives = jacobian(flipped, kernel, inputs)
    truth = np.einsum("ncp,ncq->pq", derivatives, derivatives) / 3
    assert_close(jc.fisher.kfac(flipped, GAUSSIAN, kernel, (inputs, None)).to_dense(), truth, 1e-10)


def test_uses_of_one_weight_pool_their_rows():
    def model(w, x):
        return x[:, 0] @ w + 2 * (x[:, 1] @ w)

    inputs = normal(6, 2, 3)
    rows = np.asarray(inputs, float).reshape(12, 3)
    got = jc.fisher.kfac(model, GAUSSIAN, normal(3, 2), (inputs, None)).to_dense()
    assert_close(got, np.kron(rows.T @ rows / 12, (1 + 4) * np.eye(2)))


def test_wide_axis_gets_a_diagonal_factor():
    inputs = normal(6, 5)
    matrix = jc.fisher.kfac(lambda w, x: x @ w, GAUSSIAN, normal(5, 2), (inputs, None), max_factor=4)
    assert [leaf.shape for leaf in jax.tree.leaves(matrix.blocks)] == [(1, 5), (1, 2, 2)]
    assert_close(matrix.to_dense(), np.kron(np.diag(np.mean(inputs**2, 0)), np.eye(2)))


def test_vocabulary_needs_no_square_matrix():
    def model(table, ids):
        return table[ids] @ table.T

    def build(table):
        return jc.fisher.ekfac(
            model, CATEGORICAL, table, ([[1, 2]], None), kind="sampled", key=jax.random.key(0)
        )

    shapes = jax.eval_shape(build, jax.ShapeDtypeStruct((50_000, 8), jnp.float32))
    assert max(leaf.size for leaf in jax.tree.leaves(shapes)) == 50_000 * 8


@pytest.mark.usefixtures("third_party_broadcasting")
def test_explain_names_each_kind():
    model, params, inputs, _ = zoo.equinox_modules()
    embedding, convolution, _, mlp = jc.fisher.explain(model, params, inputs)
    assert (embedding.weight, convolution.weight, convolution.bias) == (
        "embedding",
        "convolution",
        "diagonal",
    )
    assert mlp.layers[0].weight == "dense"

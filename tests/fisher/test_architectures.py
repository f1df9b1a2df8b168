"""Adapters, experts, fused kernels and rematerialisation."""

import contextlib

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.fisher import zoo
from tests.fisher.reference import assert_close, categorical_fisher, mlp, mlp_params, normal

CATEGORICAL, GAUSSIAN = jc.likelihoods.categorical(), jc.likelihoods.gaussian(1.0)


def merged(params, x):
    return x @ (normal(4, 3) + params["down"] @ params["up"])


def test_an_adapter_merged_into_its_weight_gets_its_exact_diagonal():
    params, x = {"down": normal(4, 2), "up": normal(2, 3)}, normal(6, 4)
    assert jc.fisher.explain(merged, params, x) == {"down": "diagonal", "up": "diagonal"}
    truth = np.diag(np.diag(categorical_fisher(merged, params, x)))
    assert_close(jc.fisher.kfac(merged, CATEGORICAL, params, (x, None)).to_dense(), truth)


@pytest.mark.parametrize("structure", [jc.fisher.kfac, jc.fisher.ekfac])
def test_stored_factors_open_where_there_is_now_a_diagonal(structure):
    rest = CATEGORICAL, {"down": normal(4, 2), "up": normal(2, 3)}, (normal(6, 4), None)
    stored = structure(lambda params, x: x @ params["down"] @ params["up"], *rest)
    template = jax.eval_shape(lambda: structure(merged, *rest))
    assert_close(jc.upgrade(flax.serialization.to_state_dict(stored), template).to_dense(), stored.to_dense())


def test_each_expert_has_the_factors_of_its_own_rows(x64):
    """For linear experts with Gaussian outputs K-FAC is exact. The last is never chosen."""

    def model(experts, x):
        chosen = (x[:, 0] > 0).astype(int)
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=3).astype(jnp.int32)
        return jax.lax.ragged_dot(x[order], experts, sizes)[jnp.argsort(order)]

    x, experts = np.asarray(normal(9, 4)), normal(3, 4, 2)
    blocks = [np.kron(rows.T @ rows / 9, np.eye(2)) for rows in (x[x[:, 0] <= 0], x[x[:, 0] > 0], x[:0])]
    matrix = jc.fisher.accumulate(
        "kfac", model, GAUSSIAN, experts, [(x[:3], None), (x[3:6], None), (x[6:], None)]
    )
    assert_close(matrix.to_dense(), jax.scipy.linalg.block_diag(*blocks), 1e-10)


def test_a_kernel_with_only_a_backward_pass():
    def on_host(function, x):
        return jax.pure_callback(
            function, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims"
        )

    @jax.custom_vjp
    def fused(x):
        return on_host(np.tanh, x)

    fused.defvjp(lambda x: (fused(x),) * 2, lambda y, cotangent: (on_host(np.array, (1 - y**2) * cotangent),))

    def model(params, x):
        return fused(x @ params["hidden"] + params["bias"][None]) @ params["output"]

    arguments = model, CATEGORICAL, mlp_params(), (normal(5, 4), None)
    truth = categorical_fisher(mlp, mlp_params(), normal(5, 4))
    assert_close(jc.fisher.dense(*arguments).to_dense(), truth)
    assert_close(jc.fisher.ekfac(*arguments).trace(), np.trace(truth))
    with pytest.raises(ValueError, match=r"fused attention.*use a stored matrix"):
        jc.fisher.operator(*arguments).matvec(mlp_params())


@pytest.mark.parametrize("remat3", [False, True])
def test_the_models_remat_is_kept(remat3):
    def count_sines(wrap):
        def model(w, x):
            return wrap(lambda w, x: jnp.sin(jnp.sin(x @ w) @ w))(w, x)

        def diagonal(w):
            return jc.fisher.diagonal(model, GAUSSIAN, w, (normal(5, 3), None)).diagonal()

        assert jc.fisher.explain(model, normal(3, 3), normal(5, 3)) == "dense"
        return jax.jit(diagonal).lower(normal(3, 3)).as_text().count("stablehlo.sine")

    with contextlib.ExitStack() as stack:
        stack.callback(jax.config.update, "jax_remat3", jax.config.jax_remat3)
        jax.config.update("jax_remat3", remat3)
        assert count_sines(jax.checkpoint) > count_sines(lambda function: function)


def test_integer_leaves_and_other_kinds_of_key():
    def model(params, x):
        return params["w"] * x[:, params["column"]]

    arguments = model, GAUSSIAN, {"w": 1.0, "column": np.array(1)}, (normal(64, 2), None)
    matrix = jc.fisher.diagonal(
        *arguments, kind="sampled", key=jax.random.key(0, impl="rbg"), num_samples=100
    )
    assert matrix.diagonal()["column"] is None
    assert_close(matrix.trace(), np.mean(normal(64, 2)[:, 1] ** 2), 0.1)


def test_an_index_past_the_table_has_the_curvature_of_its_gradient():
    arguments = lambda table, ids: table[ids], GAUSSIAN, normal(3, 2), (np.array([0, 7]), None)
    truth = np.diag([0.5, 0.5, 0, 0, 0, 0])
    for structure in (jc.fisher.operator, jc.fisher.kfac):
        assert_close(structure(*arguments).to_dense(), truth)


def test_padding_stays_out_of_a_whole_batchs_factors():
    model, params, inputs, _ = zoo.dropout()
    weights, options = np.array([1, 1, 1, 0, 0]), {"kind": "sampled", "key": jax.random.key(0)}
    with jax.numpy_rank_promotion("allow"):
        matrix = jc.fisher.kfac(model, CATEGORICAL, params, (inputs.at[3:].set(50), None, weights), **options)
    assert_close(matrix.blocks["Dense_0"]["kernel"].terms[0][0], inputs[:3].T @ inputs[:3] / 3)

"""Every structure against brute force, on unmodified models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconcepts as jc
from tests.fisher import zoo
from tests.fisher.reference import (
    assert_close,
    categorical_fisher,
    categorical_gradients,
    clipped,
    fisher_of,
    flat,
    jacobian,
    mlp,
    mlp_params,
    noise_scale,
    normal,
    random_like,
)

pytestmark = pytest.mark.usefixtures("third_party_broadcasting")
CATEGORICAL = jc.likelihoods.categorical()


def count_layers(model, params, inputs):
    return sum(kind != "diagonal" for kind in jax.tree.leaves(jc.fisher.explain(model, params, inputs)))


@pytest.mark.parametrize("name", zoo.INDEPENDENT)
def test_independent_examples(name, x64):
    model, params, inputs, num_layers = zoo.INDEPENDENT[name]()
    (logits, derivatives), vector = (
        jacobian(getattr(model, "twin", model), params, inputs),
        random_like(params),
    )
    batch = inputs, np.ones(logits.shape[:-1], int)
    truth, gradients = fisher_of(logits, derivatives), categorical_gradients(logits, derivatives, batch[1])
    norms = np.linalg.norm(gradients, axis=1)

    @jax.jit  # In one program, the compiler shares the passes.
    def results(params, batch):
        arguments = model, CATEGORICAL, params, batch
        kfac = jc.fisher.kfac(*arguments)
        ekfac = jc.fisher.ekfac(*arguments, basis=kfac)
        return {
            "diagonal": jc.fisher.diagonal(*arguments).diagonal(),
            "product": jc.fisher.operator(*arguments).matvec(vector),
            "norms": jc.gradients.norms(*arguments),
            "clipped": jc.gradients.clipped_sum(*arguments, max_norm=norms.mean()),
            "noise": jc.gradients.noise_scale(*arguments),
            "scores": jc.gradients.influence(*arguments[:3], ekfac, batch, batch, damping=0.1),
            "own scores": jc.gradients.self_influence(*arguments[:3], ekfac, batch, damping=0.1),
            "kfac": kfac.to_dense(),
            "ekfac": ekfac.to_dense(),
        }

    found = jax.device_get(results(params, batch))
    assert count_layers(model, params, inputs) == num_layers
    assert_close(found["diagonal"], np.diag(truth), 1e-10)
    assert_close(found["product"], truth @ flat(vector), 1e-10)
    assert_close(np.trace(found["ekfac"]), np.trace(truth), 1e-10)
    assert np.linalg.norm(found["ekfac"] - truth) <= np.linalg.norm(found["kfac"] - truth) * (1 + 1e-10)

    assert_close(found["norms"], norms, 1e-10)
    assert_close(found["clipped"], clipped(gradients, norms.mean()), 1e-10)
    np.testing.assert_allclose(found["noise"], noise_scale(gradients), 1e-8)
    scores = gradients @ np.linalg.solve(found["ekfac"] + 0.1 * np.eye(len(truth)), gradients.T)
    assert_close(found["scores"], scores, 1e-10)
    assert_close(found["own scores"], np.diag(scores), 1e-10)


@pytest.mark.parametrize("name", zoo.INTERACTING)
def test_interacting_examples(name, x64):
    model, params, inputs, num_layers = zoo.INTERACTING[name]()
    truth, vector = categorical_fisher(model, params, inputs), random_like(params)
    arguments = model, CATEGORICAL, params, (inputs, None)

    assert count_layers(model, params, inputs) == num_layers
    assert_close(jc.fisher.dense(*arguments, chunk_size=2).to_dense(), truth, 1e-10)
    assert_close(jc.fisher.operator(*arguments, chunk_size=2).matvec(vector), truth @ flat(vector), 1e-10)
    sampled = jc.fisher.ekfac(*arguments, kind="sampled", key=jax.random.key(0), num_samples=1000)
    assert_close(sampled.trace(), np.trace(truth), 0.15)
    with pytest.raises(ValueError, match="examples interact"):
        jc.fisher.diagonal(*arguments)
    with pytest.raises(ValueError, match="examples interact"):
        jc.gradients.norms(*arguments[:3], (inputs, np.zeros(zoo.EXAMPLES, int)))


@pytest.mark.parametrize("structure", [jc.fisher.diagonal, jc.fisher.kfac, jc.fisher.ekfac])
def test_interaction_that_takes_values_to_see_is_nan_under_jit(structure):
    model, params, inputs, _ = zoo.interacting_only_in_the_gradient()
    matrix = jax.jit(lambda params: structure(model, CATEGORICAL, params, (inputs, None)))(params)
    assert np.isnan(flat(matrix.diagonal())).all()


def test_model_that_cannot_take_one_example_is_refused_under_jit():
    model, params, inputs, _ = zoo.own_batch_norm()
    with pytest.raises(ValueError, match="kind='sampled'"):
        jax.jit(lambda params: jc.fisher.kfac(model, CATEGORICAL, params, (inputs, None)))(params)


def test_bfloat16_model_has_the_fisher_of_its_float32_twin():
    params, inputs = jax.tree.map(jnp.bfloat16, (mlp_params(), normal(6, 4)))
    diagonal = jc.fisher.diagonal(mlp, CATEGORICAL, params, (inputs, None)).diagonal()
    assert diagonal["hidden"].dtype == jnp.float32
    assert_close(diagonal, np.diag(categorical_fisher(mlp, params, jnp.float32(inputs))))


def test_model_that_insists_on_bfloat16_is_right_to_its_precision():
    def model(w, x, dtype=jnp.bfloat16):
        return jax.lax.conv(x.astype(dtype), w, (1,), "VALID").sum(-1)

    w, x = jnp.bfloat16(normal(3, 2, 2) / 2), normal(6, 2, 4)
    truth = categorical_fisher(lambda w, x: model(w, x, jnp.float32), w, x)
    assert jc.fisher.explain(model, w, x) == "convolution"
    assert_close(jc.fisher.diagonal(model, CATEGORICAL, w, (x, None)).diagonal(), np.diag(truth), 0.03)

"""One table of all public functions, run through the rules that hold everywhere.

Each entry is a function of one `(examples, 3)` array with values between 0 and 1.
"""

import functools
import inspect
import subprocess
import sys

import chex
import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxconcepts as jc
from jaxconcepts import (
    fisher,
    gradients,
    inference,
    information,
    layers,
    likelihoods,
    losses,
    matrices,
    optim,
    penalties,
    risk,
    train,
)
from tests.exact import optimised

# Exact in bfloat16, so that every type holds the same numbers.
X = np.float32(np.random.default_rng(0).permutation(np.arange(3, 15)).reshape(4, 3) / 16)


def weights():
    """In float64 where that is enabled, since a Fisher matrix has its parameters' type."""
    return jnp.array([[0.5, -1], [0.25, 2], [-0.5, 1]])


def key():
    return jax.random.key(0)


def labels(x):
    return np.arange(len(x)) % 2


def linear(w, x):
    return x @ w


def log_prob(w, sample):
    return -jnp.sum(jnp.exp(w[:, 0] * sample))


def flipped(function):
    return lambda x: function(x, x[:, ::-1])


def likelihood_methods(likelihood, targets):
    def methods(x):
        outputs, vector = x[:, :2], x[:, 1:]
        return (
            likelihood.nll(outputs, targets(x)),
            likelihood.kl(outputs, vector),
            likelihood.fisher_matvec(outputs, vector),
            likelihood.fisher_sqrt_matvec(outputs, vector),
        )

    return methods


def matrix(x, structure=fisher.diagonal):
    return structure(linear, likelihoods.gaussian(1.0), weights(), (x, None))


def product_with(structure):
    return lambda x: matrix(x, structure).matvec(weights())


def scores(function):
    return lambda x: function(log_prob, weights(), x)


def updated(optimizer, x):
    updates, state = optimizer.update(x, optimizer.init(x), x)
    return optax.apply_updates(x, updates), state


def fisher_step(make, structure):
    def step(x):
        batch, params = (x, labels(x)), jnp.asarray(weights(), x.dtype)
        optimizer = make(linear, likelihoods.categorical(), batch, structure=structure, damping=0.5)
        objective = functools.partial(risk.nll, linear, likelihoods.categorical(), batch=batch)
        value, grads = jax.value_and_grad(objective)(params)
        return optimizer.update(
            grads, optimizer.init(params), params, batch=batch, value=value, value_fn=objective
        )[0]

    return step


def fit(x):
    def objective(w, batch):
        return risk.empirical(losses.squared_error(batch @ w, 1))

    return train.fit(objective, jnp.zeros(3, x.dtype), optax.sgd(0.25), x, steps=3).params


def per_example(function, **options):
    return lambda x: function(linear, likelihoods.gaussian(), weights(), (x, x[:, :2] + 3), **options)


def influence(x):
    arguments = linear, likelihoods.gaussian(), weights(), matrix(x, fisher.kfac)
    return gradients.influence(*arguments, (np.ones((1, 3)), np.ones((1, 2))), (x, x[:, :2]), damping=0.5)


def posterior(x):
    result = inference.posterior(linear, likelihoods.gaussian(1.0), weights(), (x, None), prior_precision=2.0)
    return result.predict(linear, x)


def laplace(x):
    posterior = inference.laplace(matrix(x), weights(), 2.0)
    return posterior.predict(linear, x), posterior.log_evidence(-1.0)


LASSO = functools.partial(penalties.prox_l1, strength=0.1)
WIDENING = {
    **{f: f for f in (information.softmax, information.log_softmax, information.entropy)},
    **{f: f for f in (information.entropy_from_logits, penalties.l1, penalties.l2, risk.empirical)},
    **{
        f: flipped(f)
        for f in (information.cross_entropy, information.kl_divergence, information.js_divergence)
    },
    **{f: flipped(f) for f in (information.kl_from_logits, information.js_from_logits, losses.zero_one)},
    **{f: flipped(f) for f in (losses.squared_error, losses.absolute_error, losses.huber)},
    **{f: flipped(f) for f in (losses.binary_log_loss, losses.sigmoid_binary_cross_entropy)},
    information.mutual_information: lambda x: information.mutual_information(jnp.stack([x, x[:, ::-1]], 1)),
    information.gaussian_kl: lambda x: information.gaussian_kl(x, x, -x, x / 2),
    losses.hinge: lambda x: losses.hinge(x, np.ones(x.shape)),
    losses.log_loss: lambda x: losses.log_loss(x, labels(x)),
    losses.softmax_cross_entropy: lambda x: losses.softmax_cross_entropy(x, labels(x), label_smoothing=0.1),
    likelihoods.categorical: likelihood_methods(likelihoods.categorical(), labels),
    likelihoods.bernoulli: likelihood_methods(likelihoods.bernoulli(), lambda x: x[:, 1:]),
    likelihoods.poisson: likelihood_methods(likelihoods.poisson(), lambda x: np.full((len(x), 2), 3)),
    likelihoods.binomial: likelihood_methods(likelihoods.binomial(5), lambda x: np.full((len(x), 2), 3)),
    likelihoods.negative_binomial: likelihood_methods(
        likelihoods.negative_binomial(0.5), lambda x: np.full((len(x), 2), 3)
    ),
    likelihoods.gamma: likelihood_methods(likelihoods.gamma(0.5), lambda x: x[:, 1:]),
    likelihoods.student_t: likelihood_methods(likelihoods.student_t(4, 0.5), lambda x: x[:, 1:]),
    likelihoods.gaussian: likelihood_methods(likelihoods.gaussian(0.5), lambda x: x[:, 1:]),
    likelihoods.heteroscedastic_gaussian: likelihood_methods(
        likelihoods.heteroscedastic_gaussian(), lambda x: x[:, 2:]
    ),
    penalties.lp_norm: lambda x: penalties.lp_norm(x, 3),
    penalties.elastic_net: lambda x: penalties.elastic_net(x, 0.5),
    penalties.ewc: lambda x: penalties.ewc(weights(), 2 * weights(), matrix(x)),
    risk.structural: lambda x: risk.structural(x, penalties.l2(x), 0.5),
    risk.expected: lambda x: risk.expected(
        key(), lambda s: penalties.l2(x) * s, lambda k: jax.random.bits(k, dtype=jnp.uint8), 4
    ),
    risk.nll: lambda x: risk.nll(linear, likelihoods.categorical(), weights(), (x, labels(x), labels(x))),
    risk.linear_cross_entropy: lambda x: [
        module.linear_cross_entropy(x, weights(), labels(x), soft_cap=3) for module in (risk, losses)
    ],
    risk.linear_kl: lambda x: risk.linear_kl(x, -weights(), x, weights()),
    **{f: scores(f) for f in (fisher.per_sample_scores, fisher.score)},
    fisher.expected_information: lambda x: fisher.expected_information(log_prob, weights(), x).to_dense(),
    fisher.observed_information: lambda x: fisher.observed_information(log_prob, weights(), x).to_dense(),
    **{f: product_with(f) for f in (fisher.dense, fisher.operator, fisher.diagonal, fisher.kfac)},
    fisher.low_rank: product_with(fisher.low_rank),
    matrices.hessian: lambda x: matrices.hessian(lambda w: jnp.sum(jnp.exp(x @ w)), weights()).matvec(
        weights()
    ),
    likelihoods.from_distribution: lambda x: likelihoods.from_distribution(lambda m: distrax.Normal(m, 2)).kl(
        x, -x
    ),
    gradients.norms: per_example(gradients.norms),
    gradients.clipped_sum: per_example(gradients.clipped_sum, max_norm=3.0),
    gradients.noise_scale: per_example(gradients.noise_scale),
    gradients.influence: influence,
    gradients.self_influence: lambda x: gradients.self_influence(
        linear, likelihoods.gaussian(), weights(), matrix(x), (x, x[:, :2]), damping=0.5
    ),
    inference.posterior: posterior,
    fisher.ekfac: lambda x: fisher.ekfac(linear, likelihoods.gaussian(), weights()[:, 0], (x, None)).matvec(
        weights()[:, 0]
    ),
    fisher.merge: lambda x: fisher.merge(matrix(x), matrix(x[:1])).diagonal(),
    fisher.accumulate: lambda x: fisher.accumulate(
        "diagonal", linear, likelihoods.gaussian(), weights(), [(x, None)] * 2
    ).trace(),
    fisher.eigenpairs: lambda x: fisher.eigenpairs(key(), matrix(x, fisher.operator), 1)[0],
    inference.covariance: lambda x: inference.covariance(matrix(x, fisher.dense)),
    inference.standard_errors: lambda x: inference.standard_errors(matrix(x, fisher.dense)),
    inference.laplace: laplace,
    inference.fit_density: lambda x: (
        inference.fit_density(
            lambda mean, sample: -jnp.sum((sample - mean) ** 2), jnp.zeros(3, "f"), x
        ).params
    ),
    inference.maximum_likelihood: lambda x: (
        inference.maximum_likelihood(
            linear, likelihoods.gaussian(), np.zeros(2, np.float32), (x[:, :2], x[:, 2])
        ).standard_errors
    ),
    optim.multi_step_schedule: lambda x: (
        optim.multi_step_schedule(1.0, [1], steps_per_epoch=2)(len(x)) * penalties.l1(x)
    ),
    layers.one_hot: lambda x: layers.one_hot(labels(x), 3) * x,
}
TYPE_KEEPING = {
    layers.batch_norm: lambda x: layers.batch_norm(x, *layers.batch_norm_init(3), training=True)[0],
    layers.dropout: lambda x: (
        layers.dropout(key(), x, 0.0, training=True) + layers.dropout(key(), x, 1.0, training=True)
    ),
    layers.stochastic_depth: lambda x: layers.stochastic_depth(key(), x, 1e-6, training=True),
    layers.fractional_max_pool: lambda x: layers.fractional_max_pool(key(), x[..., None], (2,)),
    layers.local_response_norm: layers.local_response_norm,
    penalties.prox_l1: lambda x: LASSO(x, 0.5),
    penalties.prox_elastic_net: lambda x: penalties.prox_elastic_net(x, 0.5, strength=0.1, beta=0.5),
    optim.gradient_descent: lambda x: updated(optim.gradient_descent(0.1, momentum=0.5), x)[0],
    optim.proximal_gradient: lambda x: updated(optim.proximal_gradient(0.1, LASSO), x)[0],
    optim.proximal_params: lambda x: optim.proximal_params(
        updated(optim.proximal_gradient(0.1, LASSO, accelerate=True), x)[1]
    ),
    optim.soap: lambda x: updated(optim.soap(0.1, eps=1.0), x[:2, :2])[0],
    optim.scale_by_fisher: fisher_step(optim.scale_by_fisher, "kfac"),
    optim.natural_gradient: fisher_step(optim.natural_gradient, "dense"),
    train.batches: lambda x: next(iter(train.batches(key(), x, 2))),
    train.fit: fit,
}
TABLE = {function.__name__: case for function, case in (WIDENING | TYPE_KEEPING).items()}
FUNCTIONS = {function.__name__: function for function in WIDENING | TYPE_KEEPING}
FORMULAS = {"information", "layers", "likelihoods", "losses"}
MAKING_NEW_CLOSURES = {"multi_step_schedule"}
TAKING_NO_VALUES = {"explain", "batch_norm_init"}
LOOPS = {"fit", "maximum_likelihood", "fit_density", "eigenpairs"}
NEEDING_EXAMPLES = {"batches"}
WITHOUT_INFORMATION_WHEN_EMPTY = {"noise_scale", "covariance", "standard_errors", "maximum_likelihood"}


def flat(tree):
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def assert_close(got, want, tolerance=1e-4):
    assert np.isfinite(flat(want)).all()
    np.testing.assert_allclose(flat(got), flat(want), rtol=0, atol=tolerance * np.abs(flat(want)).max())


def assert_lowers(function):
    """Exporting refuses a host callback and an operation that a platform lacks."""
    text = jax.export.export(function, platforms=["cuda", "tpu"])(X).mlir_module()
    assert "lapack" not in text and "f64" not in text


@functools.cache
def jitted(name):
    return jax.jit(TABLE[name])


@functools.cache
def bare(name):
    return TABLE[name](X)


def assert_types(name, result, given):
    chex.assert_type(jax.tree.leaves(result), given if TABLE[name] in TYPE_KEEPING.values() else jnp.float32)


def test_table_is_complete():
    modules = [getattr(jc, name) for name in jc.__all__ if name != "upgrade"]
    public = {
        name for module in modules for name in module.__all__ if inspect.isfunction(getattr(module, name))
    }
    assert public == set(TABLE) | TAKING_NO_VALUES


@pytest.mark.parametrize("name", TABLE)
class TestEveryFunction:
    """Tracing and compiling take all the time, so most programs check two things."""

    def test_jit_changes_nothing_and_a_bare_call_compiles_once(self, name, caplog):
        """A bare formula is itself jitted, so its other form runs step by step."""
        is_formula = FUNCTIONS[name].__module__.split(".")[1] in FORMULAS
        with jax.disable_jit(is_formula):
            got = jitted(name)(X)
        assert_close(got, bare(name))
        if name not in MAKING_NEW_CLOSURES:
            with jax.log_compiles():
                TABLE[name](X / 2)
            assert not [record.message for record in caplog.records if "Compiling" in record.message]

    def test_vmap_in_bfloat16(self, name):
        stack = np.stack([X, X[::-1] / 2])
        got = jax.jit(jax.vmap(TABLE[name]))(jnp.asarray(stack, jnp.bfloat16))
        assert_types(name, got, jnp.bfloat16)
        want = jax.tree.map(lambda *rows: np.stack(rows), bare(name), TABLE[name](stack[1]))
        assert_close(got, want, 2**-5 if TABLE[name] in TYPE_KEEPING.values() else 1e-4)

    def test_both_modes_give_the_derivative_in_float64(self, name):
        @jax.jit
        def orders(x, direction):
            if name in LOOPS:
                return TABLE[name](x), None, None
            y, push = jax.linearize(TABLE[name], x)
            return (
                y,
                push(direction),
                jax.linear_transpose(push, x)(jax.tree.map(lambda y: 2 + jnp.sin(y), y)),
            )

        single, x = bare(name), np.float64(X)
        direction = np.random.default_rng(1).normal(size=X.shape)
        with jax.enable_x64():
            double, forward, reverse = orders(x, direction)
            above, below = (flat(orders(x + step * direction, direction)[0]) for step in (1e-6, -1e-6))
        assert {leaf.dtype for leaf in jax.tree.leaves(double)} == {np.dtype(float)}
        assert_close(double, single, 1e-3)
        if name not in LOOPS:
            assert_close(flat(reverse) @ direction.ravel(), flat(forward) @ (2 + np.sin(flat(double))), 1e-8)
            assert_close(forward, (above - below) / 2e-6, 1e-5)

    def test_empty_batch_in_float16(self, name):
        empty = np.float16(X[:0])
        if name in NEEDING_EXAMPLES:
            with pytest.raises(ValueError, match=r"\b0\b"):
                jitted(name)(empty)
        else:
            result = jitted(name)(empty)
            assert_types(name, result, jnp.float16)
            assert np.isfinite(flat(result)).all() == (name not in WITHOUT_INFORMATION_WHEN_EMPTY)

    def test_lowers_for_accelerators(self, name):
        assert_lowers(jitted(name))


@pytest.mark.parametrize("structure", ["kfac", "ekfac", "diagonal", "operator", "low_rank"])
def test_every_optimizer_lowers_in_its_form_for_accelerators(structure, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_lowers(jax.jit(fisher_step(optim.natural_gradient, structure)))


@pytest.mark.parametrize("structure", [fisher.dense, fisher.operator, fisher.diagonal, fisher.ekfac])
def test_curvature_asks_for_full_precision(structure):
    text = jax.jit(lambda x: matrix(x, structure).solve(weights(), damping=1.0)).lower(X).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)


def test_mapping_over_vectors_at_a_size_where_the_compiler_fuses():
    logits, vectors = np.float32(np.random.default_rng(0).normal(size=(2, 10, 512, 10)))

    def products(vector):
        pushed = jax.jvp(information.log_softmax, (logits[0],), (vector,))[1]
        root = functools.partial(likelihoods.categorical().fisher_sqrt_matvec, logits[0])
        pulled = jax.vjp(root, vector)[1](vector)
        return pushed, pulled, root(vector), likelihoods.categorical().fisher_matvec(logits[0], vector)

    assert_close(optimised(jax.vmap(products))(vectors), jax.lax.map(products, vectors))


def test_importing_changes_no_setting_and_creates_no_array():
    script = (
        "import chex, jax, optax; before = dict(jax.config.values); import jaxconcepts;"
        "assert dict(jax.config.values) == before;"
        "jax.config.update('jax_num_cpu_devices', 3); assert jax.device_count() == 3;"
        "assert not jax.live_arrays()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=jc.__path__[0] + "/..")

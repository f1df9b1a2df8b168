"""The functions of a model, on a tanh network of one hidden layer, and the formulas written out for it.

Small is 4-8-3 on 32 examples, and large 32-32-10 on 1,024.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.sparse.linalg import lobpcg_standard
from jax.flatten_util import ravel_pytree

import jaxconcepts as jc
from experiments.benchmarks.functions.case import Case, labels, normal
from experiments.benchmarks.functions.formulas import by_labels, soft_threshold

Array = jax.Array
Params = list[Array]
Batch = tuple[Array, Array]
MODULES = "risk", "penalties", "fisher", "matrices", "gradients", "inference", "optim", "train"
CATEGORICAL, BERNOULLI = jc.likelihoods.categorical(), jc.likelihoods.bernoulli()


def model(params: Params, x: Array) -> Array:
    return jnp.tanh(x @ params[0]) @ params[1]


def loss(params: Params, batch: Batch) -> Array:
    return by_labels(model(params, batch[0]), batch[1]).mean()


def flat(tree: Any) -> Array:
    return ravel_pytree(tree)[0]


def example_gradients(params: Params, batch: Batch) -> Array:
    return jax.vmap(lambda example: flat(jax.grad(loss)(params, example)))(batch)


def layer_terms(params: Params, x: Array) -> list[tuple[Array, Array]]:
    """Each layer's inputs, and the columns of the Fisher's root pulled back to its outputs."""
    hidden = jnp.tanh(x @ params[0])
    p = jax.nn.softmax(hidden @ params[1])
    last = jnp.sqrt(p)[:, :, None] * (jnp.eye(p.shape[1]) - p[:, None, :])
    return [(x, last @ params[1].T * (1 - hidden**2)[:, None, :]), (hidden, last)]


def rows(params: Params, batch: Batch) -> Array:
    """`F^½J`, with a row for each example and class."""
    products = [jnp.einsum("ni,nco->ncio", a, g) for a, g in layer_terms(params, batch[0])]
    return jnp.hstack([own.reshape(-1, own[0, 0].size) for own in products]) / len(batch[0]) ** 0.5


def dense(params: Params, batch: Batch) -> Array:
    root = rows(params, batch)
    return root.T @ root


def squares(a: Array, g: Array) -> Array:
    return (a**2).T @ jnp.sum(g**2, 1) / len(a)


def diagonal(params: Params, batch: Batch) -> Params:
    return list(itertools.starmap(squares, layer_terms(params, batch[0])))


def factors(a: Array, g: Array) -> tuple[Array, Array]:
    return a.T @ a / len(a), jnp.einsum("nco,ncp->op", g, g) / len(a)


def kfac(params: Params, batch: Batch) -> Any:
    return list(itertools.starmap(factors, layer_terms(params, batch[0])))


def ekfac(params: Params, batch: Batch) -> Any:
    def of_layer(a: Array, g: Array) -> Any:
        left, right = (jnp.linalg.eigh(factor)[1] for factor in factors(a, g))
        return left, right, squares(a @ left, g @ right)

    return list(itertools.starmap(of_layer, layer_terms(params, batch[0])))


def product(params: Params, batch: Batch, vector: Params | None = None) -> Params:
    logits, push = jax.linearize(lambda params: model(params, batch[0]), params)
    p, change = jax.nn.softmax(logits), push(vector or params)
    return jax.linear_transpose(push, params)(p * (change - jnp.sum(p * change, 1, keepdims=True)) / len(p))


def log_prob(params: Params, example: Batch) -> Array:
    return -loss(params, example)


def linear_log_prob(w: Array, example: Batch) -> Array:
    return -optax.losses.sigmoid_binary_cross_entropy(example[0] @ w, example[1])


def bound(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return functools.partial(function, model, CATEGORICAL, **options)


def curvature(params: Params, batch: Batch) -> dict[str, Case]:
    args, few, own = (params, batch), (params, jax.tree.map(lambda leaf: leaf[:32], batch)), jc.fisher
    matrix, key = bound(own.dense)(*args), jax.random.key(0)
    stored = matrix, matrix.to_dense()

    def expected(params: Params, batch: Batch) -> Array:
        scores = example_gradients(params, batch)
        return scores.T @ scores / len(scores)

    def observed(params: Params, batch: Batch) -> Array:
        vector, unravel = ravel_pytree(params)
        return jax.hessian(lambda vector: loss(unravel(vector), batch))(vector)

    def lobpcg(params: Params, batch: Batch) -> Array:
        vector, unravel = ravel_pytree(params)
        products = jax.vmap(lambda column: flat(product(params, batch, unravel(column))), 1, 1)
        return lobpcg_standard(products, jax.random.normal(key, (len(vector), 3)))[0]

    def low_rank(params: Params, batch: Batch) -> Any:
        root = rows(params, batch)
        return root, root @ root.T

    return {
        "risk.nll": Case(bound(jc.risk.nll), loss, args, "optax", gradient=True),
        "fisher.dense": Case(lambda *args: bound(own.dense)(*args).to_dense(), dense, args),
        "fisher.operator": Case(lambda *args: bound(own.operator)(*args).matvec(args[0]), product, args),
        "fisher.diagonal": Case(lambda *args: bound(own.diagonal)(*args).diagonal(), diagonal, args),
        "fisher.kfac": Case(bound(own.kfac), kfac, args, agree=False),
        "fisher.ekfac": Case(bound(own.ekfac), ekfac, args, agree=False),
        "fisher.low_rank": Case(bound(own.low_rank), low_rank, few, agree=False),
        "fisher.accumulate": Case(
            lambda params, *data: own.accumulate("diagonal", model, CATEGORICAL, params, data).diagonal(),
            lambda params, *data: optax.tree.scale(0.5, optax.tree.add(*(diagonal(params, b) for b in data))),
            (params, batch, jax.tree.map(jnp.flip, batch)),
        ),
        "fisher.explain": Case(
            lambda params, batch: own.explain(model, params, batch[0]),
            lambda params, batch: jax.make_jaxpr(lambda: model(params, batch[0]))(),
            args,
            "`make_jaxpr`",
            agree=False,
            jits=False,
        ),
        "fisher.score": Case(
            functools.partial(own.score, log_prob), jax.grad(lambda *args: -len(batch[0]) * loss(*args)), args
        ),
        "fisher.per_sample_scores": Case(
            functools.partial(own.per_sample_scores, log_prob), jax.vmap(jax.grad(log_prob), (None, 0)), args
        ),
        "fisher.expected_information": Case(
            lambda *args: own.expected_information(log_prob, *args).to_dense(), expected, args
        ),
        "fisher.observed_information": Case(
            lambda *args: own.observed_information(log_prob, *args).to_dense(), observed, few
        ),
        "matrices.merge": Case(
            lambda a, b: jc.matrices.merge(a[0], b[0]).to_dense(),
            lambda a, b: (a[1] + b[1]) / 2,
            (stored, stored),
        ),
        "matrices.eigenpairs": Case(
            lambda *args: jc.matrices.eigenpairs(key, bound(own.operator)(*args), 3)[0],
            jax.jit(lobpcg),
            args,
            "JAX's LOBPCG",
            agree=False,
        ),
        "matrices.hessian": Case(
            lambda params, batch: jc.matrices.hessian(lambda p: loss(p, batch), params).matvec(params),
            lambda params, batch: jax.jvp(jax.grad(lambda p: loss(p, batch)), (params,), (params,))[1],
            args,
        ),
        "penalties.ewc": Case(
            lambda params, anchor, stored: jc.penalties.ewc(params, anchor, stored[0]),
            lambda params, anchor, stored: (change := flat(params) - flat(anchor)) @ stored[1] @ change / 2,
            (params, optax.tree.scale(0.5, params), stored),
            gradient=True,
        ),
    }


def gradients(params: Params, batch: Batch) -> dict[str, Case]:
    args, own, matrix = (params, batch), jc.gradients, bound(jc.fisher.diagonal)(params, batch)
    queries, scale = jax.tree.map(lambda leaf: leaf[:8], batch), flat(matrix.diagonal()) + 0.1

    def clipped_sum(params: Params, batch: Batch) -> Params:
        return optax.per_example_global_norm_clip(jax.vmap(jax.grad(loss), (None, 0))(params, batch), 1.0)[0]

    def noise_scale(params: Params, batch: Batch) -> Array:
        each = example_gradients(params, batch)
        noise = each.var(0, ddof=1).sum()
        return noise / (jnp.sum(each.mean(0) ** 2) - noise / len(each))

    return {
        "gradients.norms": Case(
            bound(own.norms), lambda *args: jnp.linalg.norm(example_gradients(*args), axis=1), args, "`vmap`"
        ),
        "gradients.clipped_sum": Case(bound(own.clipped_sum, max_norm=1.0), clipped_sum, args, "optax"),
        "gradients.noise_scale": Case(bound(own.noise_scale), noise_scale, args, "`vmap`", agree=False),
        "gradients.influence": Case(
            lambda params, batch: bound(own.influence, damping=0.1)(params, matrix, queries, batch),
            lambda params, batch: (
                example_gradients(params, queries) / scale @ example_gradients(params, batch).T
            ),
            args,
            "`vmap`",
        ),
        "gradients.self_influence": Case(
            lambda params, batch: bound(own.self_influence, damping=0.1)(params, matrix, batch),
            lambda *args: jnp.sum(example_gradients(*args) ** 2 / scale, 1),
            args,
            "`vmap`",
        ),
    }


def inference(params: Params, batch: Batch) -> dict[str, Case]:
    """The fits and their matrices are those of a logistic regression on the same inputs."""
    own, x = jc.inference, batch[0]
    start, data = jnp.zeros(x.shape[1]), (x, jnp.float32(x[:, 0] + 2 * normal(len(x)) > 0))

    def linear(w: Array, x: Array) -> Array:
        return x @ w

    def newton(w: Array, data: Batch) -> Any:
        def step(w: Array, _: None) -> tuple[Array, Array]:
            p = jax.nn.sigmoid(data[0] @ w)
            inverse = jnp.linalg.inv(data[0].T * (p * (1 - p)) @ data[0])
            return w + inverse @ (data[0].T @ (data[1] - p)), inverse

        w, inverses = jax.lax.scan(step, w, length=6)
        return w, jnp.sqrt(jnp.diag(inverses[-1]))

    def predictive_variance(information: Array, x: Array) -> Array:
        return jnp.sum(x @ jnp.linalg.inv(information + jnp.eye(len(start))) * x, 1)

    def results(fit: Any) -> Any:
        return fit.params, fit.standard_errors

    matrix = jc.fisher.dense(linear, BERNOULLI, start, data)
    stored = matrix, len(x) * matrix.to_dense()
    return {
        "inference.covariance": Case(lambda m, _: own.covariance(m), lambda _, m: jnp.linalg.inv(m), stored),
        "inference.standard_errors": Case(
            lambda m, _: own.standard_errors(m), lambda _, m: jnp.sqrt(jnp.diag(jnp.linalg.inv(m))), stored
        ),
        "inference.laplace": Case(
            lambda m, _, x: own.laplace(m, start, 1.0).predict(linear, x)[1],
            lambda _, m, x: predictive_variance(m, x),
            (*stored, x),
        ),
        "inference.posterior": Case(
            lambda w, data: own.posterior(linear, BERNOULLI, w, data, prior_precision=1.0).predict(
                linear, data[0]
            )[1],
            lambda w, data: predictive_variance(
                data[0].T * ((p := jax.nn.sigmoid(data[0] @ w)) * (1 - p)) @ data[0], data[0]
            ),
            (start, data),
        ),
        "inference.maximum_likelihood": Case(
            lambda *args: results(own.maximum_likelihood(linear, BERNOULLI, *args)),
            jax.jit(newton),
            (start, data),
            "six Newton steps",
        ),
        "inference.fit_density": Case(
            lambda *args: results(own.fit_density(linear_log_prob, *args)),
            jax.jit(newton),
            (start, data),
            "six Newton steps",
        ),
    }


def training(params: Params, batch: Batch) -> dict[str, Case]:
    """An optimizer's case is one step, with its gradient."""
    own, key, adam = jc.optim, jax.random.key(0), optax.adam(0.01)

    def step(optimizer: Any, params: Params, state: Any, batch: Batch) -> tuple[Params, Any]:
        objective = functools.partial(loss, batch=batch)
        value, grads = jax.value_and_grad(objective)(params)
        update = optax.with_extra_args_support(optimizer).update
        updates, state = update(grads, state, params, batch=batch, value=value, value_fn=objective)
        return optax.apply_updates(params, updates), state

    def beside(ours: Any, theirs: Any, name: str) -> Case:
        """From the second step, since the first also makes the estimate that many steps share."""
        states = [
            jax.jit(functools.partial(step, each))(params, each.init(params), batch)[1]
            for each in (ours, theirs)
        ]
        return Case(
            lambda params, states, batch: step(ours, params, states[0], batch),
            lambda params, states, batch: step(theirs, params, states[1], batch),
            (params, states, batch),
            name,
            agree=False,
        )

    def scan(params: Params, batch: Batch) -> Params:
        start = params, adam.init(params)
        return jax.lax.scan(lambda carry, _: (step(adam, *carry, batch), None), start, length=100)[0][0]

    def shuffled(batch: Batch) -> list[Batch]:
        order = jax.random.permutation(key, len(batch[0]))
        return [jax.tree.map(lambda leaf, own=own: leaf[own], batch) for own in order.reshape(8, -1)]

    def ista(grads: Params, params: Params) -> Params:
        return [soft_threshold(w - 0.1 * g, 0.01) - w for g, w in zip(grads, params, strict=True)]

    prox = functools.partial(jc.penalties.prox_l1, strength=0.1)
    return {
        "optim.gradient_descent": beside(
            own.gradient_descent(0.1, momentum=0.9), optax.sgd(0.1, 0.9), "optax"
        ),
        "optim.proximal_gradient": beside(own.proximal_gradient(0.1, prox), optax.stateless(ista), "formula"),
        "optim.proximal_params": Case(
            own.proximal_params,
            lambda state: jax.tree.leaves(state)[-2:],
            (own.proximal_gradient(0.1, prox, accelerate=True).init(params),),
            agree=False,
        ),
        "optim.multi_step_schedule": Case(
            own.multi_step_schedule(0.1, [30, 60], steps_per_epoch=10),
            optax.piecewise_constant_schedule(0.1, {300: 0.1, 600: 0.1}),
            (jnp.array(400),),
            "optax",
        ),
        "optim.natural_gradient": beside(own.natural_gradient(model, CATEGORICAL, batch), adam, "Adam"),
        "optim.scale_by_fisher": beside(own.scale_by_fisher(model, CATEGORICAL, batch), adam, "Adam"),
        "optim.soap": beside(own.soap(0.01), adam, "Adam"),
        "train.batches": Case(
            lambda batch: list(jc.train.batches(key, batch, len(batch[0]) // 8, steps=8)),
            shuffled,
            (batch,),
            "`permutation`",
            agree=False,
        ),
        "train.fit": Case(
            lambda params, batch: jc.train.fit(loss, params, adam, batch, steps=100).params,
            jax.jit(scan),
            (params, batch),
            "`scan`",
        ),
    }


def cases(large: bool) -> dict[str, Case]:
    size, (inputs, hidden, classes) = (1024, (32, 32, 10)) if large else (32, (4, 8, 3))
    params = [normal(inputs, hidden) / inputs**0.5, normal(hidden, classes) / hidden**0.5]
    batch = normal(size, inputs), labels(size, classes)
    groups = curvature, gradients, inference, training
    return {name: case for group in groups for name, case in group(params, batch).items()}

"""The functions of arrays alone. Small is 32 × 10 entries, and large 2048 × 1000."""

import functools
from collections.abc import Callable
from typing import Any

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.scipy import special, stats

import jaxconcepts as jc
from experiments.benchmarks.functions.case import Case, labels, normal
from experiments.benchmarks.losses import optax_kl

Array = jax.Array
MODULES = "information", "losses", "likelihoods", "risk", "penalties", "layers"
Formula = functools.partial(Case, gradient=True)
by_labels = optax.losses.softmax_cross_entropy_with_integer_labels


def shares(counts: Array, axis: Any = -1) -> Array:
    return counts / counts.sum(axis, keepdims=True)


def kl(p: Array, q: Array, axis: Any = -1) -> Array:
    return special.rel_entr(p, q).sum(axis)


def js(p: Array, q: Array) -> Array:
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def mutual_information(counts: Array) -> Array:
    p = shares(counts, (-2, -1))
    return kl(p, p.sum(-1, keepdims=True) * p.sum(-2, keepdims=True), (-2, -1))


def gaussian_kl(mean_p: Array, log_std_p: Array, mean_q: Array, log_std_q: Array) -> Array:
    spread = jnp.exp(2 * log_std_p) + (mean_p - mean_q) ** 2
    return log_std_q - log_std_p + spread * jnp.exp(-2 * log_std_q) / 2 - 0.5


def information(rows: int, columns: int) -> dict[str, Case]:
    z, other = normal(rows, columns), normal(rows, columns, seed=1)
    p, q, own = jnp.exp(z), jnp.exp(other), jc.information
    softmax, log_softmax = jax.nn.softmax, jax.nn.log_softmax
    return {
        "softmax": Formula(own.softmax, softmax, (z,), "jax.nn"),
        "log_softmax": Formula(own.log_softmax, log_softmax, (z,), "jax.nn"),
        "entropy": Formula(own.entropy, lambda p: special.entr(shares(p)).sum(-1), (p,), "jax.scipy"),
        "entropy_from_logits": Formula(
            own.entropy_from_logits, lambda z: -jnp.sum(softmax(z) * log_softmax(z), -1), (z,)
        ),
        "cross_entropy": Formula(
            own.cross_entropy, lambda p, q: -special.xlogy(shares(p), shares(q)).sum(-1), (p, q), "jax.scipy"
        ),
        "kl_divergence": Formula(
            own.kl_divergence, lambda p, q: kl(shares(p), shares(q)), (p, q), "jax.scipy"
        ),
        "kl_from_logits": Formula(own.kl_from_logits, optax_kl, (z, other), "optax"),
        "js_divergence": Formula(
            own.js_divergence, lambda p, q: js(shares(p), shares(q)), (p, q), "jax.scipy"
        ),
        "js_from_logits": Formula(
            own.js_from_logits, lambda a, b: js(softmax(a), softmax(b)), (z, other), "jax.scipy"
        ),
        "mutual_information": Formula(
            own.mutual_information, mutual_information, (p.reshape(-1, 16, columns),), "jax.scipy"
        ),
        "gaussian_kl": Formula(own.gaussian_kl, gaussian_kl, (z, other / 4, other, z / 4)),
    }


def losses(rows: int, columns: int) -> dict[str, Case]:
    z, y, classes = normal(rows, columns), normal(rows, columns, seed=1), labels(rows, columns)
    own, theirs, bits = jc.losses, optax.losses, jnp.float32(y > 0)
    return {
        "zero_one": Case(own.zero_one, lambda f, y: jnp.float32(f != y), (jnp.int32(z), jnp.int32(y))),
        "squared_error": Formula(own.squared_error, theirs.squared_error, (z, y), "optax"),
        "absolute_error": Formula(own.absolute_error, lambda f, y: jnp.abs(y - f), (z, y)),
        "huber": Formula(own.huber, theirs.huber_loss, (z, y), "optax"),
        "hinge": Formula(own.hinge, theirs.hinge_loss, (z, 2 * bits - 1), "optax"),
        "log_loss": Formula(
            own.log_loss, lambda p, y: -jnp.log(p[jnp.arange(rows), y]), (jax.nn.softmax(z), classes)
        ),
        "binary_log_loss": Formula(
            own.binary_log_loss,
            lambda p, y: -special.xlogy(y, p) - special.xlog1py(1 - y, -p),
            (jax.nn.sigmoid(z), bits),
            "jax.scipy",
        ),
        "softmax_cross_entropy": Formula(own.softmax_cross_entropy, by_labels, (z, classes), "optax"),
        "sigmoid_binary_cross_entropy": Formula(
            own.sigmoid_binary_cross_entropy, theirs.sigmoid_binary_cross_entropy, (z, bits), "optax"
        ),
        "linear_cross_entropy": Formula(
            lambda layer, y: own.linear_cross_entropy(*layer, y),
            lambda layer, y: by_labels(layer[0] @ layer[1], y),
            (last_layer(rows, columns), classes),
            "optax",
        ),
    }


def last_layer(rows: int, columns: int, seed: int = 0) -> tuple[Array, Array]:
    """With four times as many classes."""
    return normal(rows, 64, seed=seed), normal(64, 4 * columns, seed=seed) / 8


def likelihoods(rows: int, columns: int) -> dict[str, Case]:
    """Each one's `nll`."""
    z, y, own = normal(rows, columns), normal(rows, columns, seed=1), jc.likelihoods
    counts = jnp.minimum(jnp.floor(jnp.exp(y)), 20)

    def of(likelihood: Any, log_prob: Callable[[Array, Array], Array], targets: Array) -> Case:
        return Formula(likelihood.nll, lambda z, y: -log_prob(z, y).sum(-1), (z, targets), "jax.scipy")

    def heteroscedastic(z: Array, y: Array) -> Array:
        return stats.norm.logpdf(y, z[:, : columns // 2], jnp.exp(z[:, columns // 2 :]))

    def normals(means: Array) -> Any:
        return distrax.Normal(means, 2.0)

    return {
        "categorical": Formula(own.categorical().nll, by_labels, (z, labels(rows, columns)), "optax"),
        "bernoulli": of(
            own.bernoulli(), lambda z, y: -optax.losses.sigmoid_binary_cross_entropy(z, y), jnp.float32(y > 0)
        )._replace(peer_name="optax"),
        "binomial": of(own.binomial(20), lambda z, y: stats.binom.logpmf(y, 20, jax.nn.sigmoid(z)), counts),
        "poisson": of(own.poisson(), lambda z, y: stats.poisson.logpmf(y, jnp.exp(z)), counts),
        "negative_binomial": of(
            own.negative_binomial(0.5), lambda z, y: stats.nbinom.logpmf(y, 2, 2 / (2 + jnp.exp(z))), counts
        ),
        "gamma": of(own.gamma(0.5), lambda z, y: stats.gamma.logpdf(y, 2, scale=jnp.exp(z) / 2), jnp.exp(y)),
        "student_t": of(own.student_t(4, 2.0), lambda z, y: stats.t.logpdf(y, 4, z, 2), y),
        "gaussian": of(own.gaussian(2.0), lambda z, y: stats.norm.logpdf(y, z, 2), y),
        "heteroscedastic_gaussian": of(own.heteroscedastic_gaussian(), heteroscedastic, y[:, : columns // 2]),
        "from_distribution": of(
            own.from_distribution(normals), lambda z, y: normals(z).log_prob(y), y
        )._replace(peer_name="distrax"),
    }


def risk(rows: int, columns: int) -> dict[str, Case]:
    z, weights, own = normal(rows, columns), jnp.abs(normal(rows, columns, seed=1)), jc.risk
    student, teacher = last_layer(rows, columns), last_layer(rows, columns, 1)

    def expected(key: Array) -> tuple[Array, Array]:
        draws = jax.vmap(jax.random.normal)(jax.random.split(key, z.size // 16)) ** 2
        return draws.mean(), draws.std(ddof=1) / len(draws) ** 0.5

    return {
        "empirical": Formula(own.empirical, lambda x, w: jnp.average(x, weights=w), (z**2, weights)),
        "structural": Formula(
            lambda x, penalty: own.structural(x, penalty, 0.1),
            lambda x, penalty: x.mean() + 0.1 * penalty,
            (z**2, jnp.ones(())),
        ),
        "expected": Case(
            lambda key: own.expected(key, jnp.square, jax.random.normal, z.size // 16),
            expected,
            (jax.random.key(0),),
        ),
        "linear_cross_entropy": Formula(
            lambda layer, y: own.linear_cross_entropy(*layer, y),
            lambda layer, y: by_labels(layer[0] @ layer[1], y).mean(),
            (student, labels(rows, columns)),
            "optax",
        ),
        "linear_kl": Formula(
            lambda student, teacher: own.linear_kl(*teacher, *student),
            lambda student, teacher: optax_kl(jnp.dot(*teacher), jnp.dot(*student)).mean(),
            (student, teacher),
            "optax",
        ),
    }


def soft_threshold(w: Array, threshold: float) -> Array:
    return jnp.sign(w) * jnp.maximum(jnp.abs(w) - threshold, 0)


def penalties(rows: int, columns: int) -> dict[str, Case]:
    args, own = (normal(rows, columns),), jc.penalties
    return {
        "l1": Formula(own.l1, lambda w: jnp.abs(w).sum(), args),
        "l2": Formula(own.l2, lambda w: jnp.sum(w**2), args),
        "elastic_net": Formula(
            lambda w: own.elastic_net(w, 0.5), lambda w: jnp.sum(jnp.abs(w) + 0.5 * w**2), args
        ),
        "lp_norm": Formula(lambda w: own.lp_norm(w, 3), lambda w: jnp.linalg.norm(w.ravel(), 3), args),
        "prox_l1": Case(lambda w: own.prox_l1(w, 0.5, strength=1), lambda w: soft_threshold(w, 0.5), args),
        "prox_elastic_net": Case(
            lambda w: own.prox_elastic_net(w, 0.5, strength=1, beta=2),
            lambda w: soft_threshold(w, 0.5) / 3,
            args,
        ),
    }


def layers(rows: int, columns: int) -> dict[str, Case]:
    x, key, own = normal(rows, columns), jax.random.key(0), jc.layers
    side = 32 if rows > 1024 else 4
    images, norm = x.reshape(-1, side, side, 10), nn.BatchNorm(use_running_average=False, momentum=0.9)

    def dropout(**options: Any) -> Callable[[Array, Array], Array]:
        return lambda x, key: nn.Dropout(0.1, deterministic=False, **options).apply({}, x, rng=key)

    def response_norm(x: Array) -> Array:
        squares = jnp.pad(x**2, [(0, 0), (2, 2)])
        return x / (2 + 1e-4 * sum(squares[:, start : start + columns] for start in range(5))) ** 0.75

    return {
        "batch_norm": Formula(
            lambda x, own_state, _: own.batch_norm(x, *own_state, training=True)[0],
            lambda x, _, variables: norm.apply(variables, x, mutable=["batch_stats"])[0],
            (x, own.batch_norm_init(columns), norm.init(key, x)),
            "Flax",
        ),
        "batch_norm_init": Case(
            lambda: own.batch_norm_init(columns),
            lambda: [make(columns) for make in (jnp.ones, jnp.zeros, jnp.zeros, jnp.ones)],
            (),
        ),
        "dropout": Formula(
            lambda x, key: own.dropout(key, x, 0.1, training=True), dropout(), (x, key), "Flax", agree=False
        ),
        "stochastic_depth": Formula(
            lambda x, key: own.stochastic_depth(key, x, 0.1, training=True),
            dropout(broadcast_dims=(1,)),
            (x, key),
            "Flax",
            agree=False,
        ),
        "fractional_max_pool": Formula(
            lambda x, key: own.fractional_max_pool(key, x, (side // 2, side // 2)),
            lambda x, _: nn.max_pool(x, (2, 2), (2, 2)),
            (images, key),
            "Flax's `max_pool`",
        ),
        "local_response_norm": Formula(own.local_response_norm, response_norm, (x,)),
        "one_hot": Case(
            lambda y: own.one_hot(y, columns),
            lambda y: jax.nn.one_hot(y, columns),
            (labels(rows, columns),),
            "jax.nn",
        ),
    }


def cases(large: bool) -> dict[str, Case]:
    shape = (2048, 1000) if large else (32, 10)
    modules = information, losses, likelihoods, risk, penalties, layers
    return {f"{module.__name__}.{name}": case for module in modules for name, case in module(*shape).items()}

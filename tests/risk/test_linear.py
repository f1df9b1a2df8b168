import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments.benchmarks.timing import working_memory
from jaxconcepts import information, losses, risk
from tests.exact import assert_close

RNG = np.random.default_rng(0)
FEATURES, KERNEL, BIAS, TEACHER_FEATURES, TEACHER_KERNEL = (
    np.float32(RNG.normal(size=shape)) for shape in [(2, 13, 3), (3, 7), (7,), (2, 13, 4), (4, 7)]
)
LABELS = RNG.integers(0, 7, (2, 13))
WEIGHTS = np.float32(RNG.uniform(size=(2, 13)) * (RNG.uniform(size=(2, 13)) < 0.8))


def cross_entropy(features, kernel, bias, weights, smoothing, cap=None, z=0, *, chunk_size=None):
    options = {
        "bias": bias,
        "label_smoothing": smoothing,
        "soft_cap": cap,
        "z_loss": z,
        "chunk_size": chunk_size,
    }
    return risk.linear_cross_entropy(features, kernel, LABELS, weights=weights, **options)


def each_token(features, kernel, bias, weights, smoothing, cap, z, *, chunk_size=None):
    options = {
        "bias": bias,
        "label_smoothing": smoothing,
        "soft_cap": cap,
        "z_loss": z,
        "chunk_size": chunk_size,
    }
    return risk.empirical(losses.linear_cross_entropy(features, kernel, LABELS, **options), weights)


def whole_cross_entropy(features, kernel, bias, weights, smoothing, cap, z):
    logits = cap * jnp.tanh((features @ kernel + bias[None, None]) / cap)
    targets = (1 - smoothing) * np.eye(7)[LABELS] + smoothing / 7
    each = z * jax.nn.logsumexp(logits, -1) ** 2 - jnp.sum(targets * jax.nn.log_softmax(logits), -1)
    return jnp.sum(weights * each) / weights.sum()


def kl(*args, chunk_size=None):
    return risk.linear_kl(*args[:4], weights=args[4], temperature=args[5], chunk_size=chunk_size)


def whole_kl(teacher_features, teacher_kernel, features, kernel, weights, temperature):
    logits = teacher_features @ teacher_kernel, features @ kernel
    return risk.empirical(information.kl_from_logits(*logits, temperature=temperature), weights)


CASES = {
    "cross-entropy": (cross_entropy, whole_cross_entropy, (FEATURES, KERNEL, BIAS, WEIGHTS, 0.1, 2.0, 0.3)),
    "each token": (each_token, whole_cross_entropy, (FEATURES, KERNEL, BIAS, WEIGHTS, 0.1, 2.0, 0.3)),
    "kl": (kl, whole_kl, (TEACHER_FEATURES, TEACHER_KERNEL, FEATURES, KERNEL, WEIGHTS, 2.0)),
}


def assert_trees_close(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, np.asarray(b, float), tolerance)


@pytest.mark.parametrize("name", CASES)
def test_chunks_change_neither_value_nor_any_derivative(name):
    chunked, whole, args = CASES[name]
    direction = jax.tree.map(np.cos, jax.tree.map(np.float32, args))

    def orders(function):
        def both(args):
            return jax.value_and_grad(lambda args: function(*args))(args)

        return jax.jit(lambda args: jax.jvp(both, (args,), (direction,)))(jax.tree.map(np.float32, args))

    want = orders(whole)
    assert_trees_close(orders(functools.partial(chunked, chunk_size=6)), want)  # 6 does not divide 26.
    assert_trees_close(chunked(*args), want[0][0])


def mean_of_tokens(features, kernel, labels, weights=None, **options):
    return risk.empirical(losses.linear_cross_entropy(features, kernel, labels, **options), weights)


BOTH = pytest.mark.parametrize("mean", [risk.linear_cross_entropy, mean_of_tokens])


@BOTH
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_confident_layer_keeps_its_tiny_hessian(mean, outer):
    def objective(kernel):
        return mean(np.ones((3, 1)), kernel[None], np.array([0, 1, 1]), chunk_size=2)  # Right, and wrong.

    hessian = jax.jit(outer(jax.grad(objective)))(jnp.array([30.0, 0]))
    assert_allclose(hessian, np.exp(-30) * np.array([[1, -1], [-1, 1]]), rtol=1e-5)


def test_a_cap_keeps_a_masked_class_masked_and_a_saturated_logit_s_tiny_slope():
    def loss(bias):
        return losses.linear_cross_entropy([0.0], np.ones((1, 3)), 1, bias=bias, soft_cap=2, z_loss=0.5)

    value, slope = jax.value_and_grad(loss)(jnp.array([30, 0, -np.inf]))
    log_sum = np.logaddexp(2, 0)
    assert_allclose(value, log_sum + log_sum**2 / 2, rtol=1e-6)
    assert_allclose(slope[::2], [(1 + log_sum) * np.exp(2 - log_sum) / np.cosh(15.0) ** 2, 0], rtol=1e-5)


@BOTH
def test_a_row_without_weight_may_hold_anything(mean):
    def orders(features, labels, weights=WEIGHTS):
        objective = functools.partial(mean, weights=weights, chunk_size=6)
        return jax.value_and_grad(objective, (0, 1))(features, KERNEL, labels)

    live = WEIGHTS > 0
    features, labels = np.where(live[..., None], FEATURES, np.nan), np.where(live, LABELS, -100)
    assert_trees_close(orders(features, labels), orders(FEATURES, LABELS))
    assert all(np.all(leaf == 0) for leaf in jax.tree.leaves(orders(features, labels, 0 * WEIGHTS)))
    for spoilt in (features, LABELS), (FEATURES, labels), (FEATURES, 0 * LABELS + 7):
        value, (_, kernel_slope) = orders(*spoilt, WEIGHTS + 1)
        assert np.isnan(value) and np.isnan(kernel_slope).all()


@BOTH
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-5), (jnp.float16, 2**-10)])
def test_half_precision_is_accumulated_in_float32(mean, dtype, tolerance):
    features, kernel = jnp.asarray(RNG.normal(size=(2**15, 3)), dtype), jnp.asarray(KERNEL / 1000, dtype)
    labels = np.zeros(2**15, int)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def scaled(features, kernel):
        return 2**15 * mean(features, kernel, labels, chunk_size=32)

    (value, slopes), (want, want_slopes) = (
        scaled(features, kernel),
        scaled(np.float32(features), np.float32(kernel)),
    )
    assert [leaf.dtype for leaf in (value, *slopes)] == [jnp.float32, dtype, dtype]
    assert_trees_close(value, want, 1e-6)
    assert_trees_close(slopes, want_slopes, tolerance)


def shapes(tokens, dtype="float32"):
    sizes = [((tokens, 256), dtype), ((256, 50_257), dtype), ((tokens,), "int32")]
    return [jax.ShapeDtypeStruct(*size) for size in sizes]


@BOTH
def test_working_memory_is_a_fraction_of_the_logits_and_stays_put(mean):
    both = jax.value_and_grad(mean, (0, 1))
    now, then = working_memory(both, *shapes(4096)), working_memory(both, *shapes(40_960))
    assert now < 4 * 4096 * 50_257 / 5
    assert then < now + 2.5 * 4 * 256 * (40_960 - 4096)  # Two arrays like the features.


@pytest.mark.parametrize(
    ("mean", "argnums", "products"),
    [
        (risk.linear_cross_entropy, (0, 1), 3),
        (risk.linear_cross_entropy, 0, 2),
        (mean_of_tokens, (0, 1), 4),
        (mean_of_tokens, 0, 2),
    ],
)
def test_only_the_needed_products_are_formed_and_in_bfloat16(mean, argnums, products):
    lowered = jax.jit(jax.value_and_grad(mean, argnums)).lower(*shapes(4096, "bfloat16"))
    operands = [
        row.split(" : ")[-1].split("->")[0] for row in lowered.as_text().splitlines() if "dot_gen" in row
    ]
    assert [types.count("xbf16") for types in operands] == [2] * products


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: risk.linear_cross_entropy(FEATURES, KERNEL.T, LABELS), r"got \(2, 13, 3\) and \(7, 3\)"),
        (
            lambda: risk.linear_cross_entropy(FEATURES, KERNEL, LABELS.T),
            r"labels must have the shape \(2, 13\)",
        ),
        (lambda: cross_entropy(FEATURES, KERNEL, BIAS[:1], None, 0.0), r"bias must have the shape \(7,\)"),
        (lambda: cross_entropy(FEATURES, KERNEL, None, None, 2.0), "label_smoothing must be between"),
        (lambda: cross_entropy(FEATURES, KERNEL, None, None, 0.0, chunk_size=0), "chunk_size must be"),
        (
            lambda: risk.linear_kl(FEATURES, KERNEL[:, 1:], FEATURES, KERNEL),
            r"\(2, 13, 7\), got \(2, 13, 6\)",
        ),
        (lambda: each_token(FEATURES, KERNEL, None, None, 0, 0, 0), "soft_cap must be positive"),
        (lambda: each_token(FEATURES, KERNEL, None, None, 0, None, -1), "z_loss must be finite"),
        (lambda: kl(FEATURES, KERNEL, FEATURES, KERNEL, None, -1.0), "temperature must be positive"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

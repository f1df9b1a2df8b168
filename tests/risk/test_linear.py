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


def cross_entropy(features, kernel, bias, weights, smoothing, *, chunk_size=None):
    options = {"weights": weights, "bias": bias, "label_smoothing": smoothing, "chunk_size": chunk_size}
    return risk.linear_cross_entropy(features, kernel, LABELS, **options)


def whole_cross_entropy(features, kernel, bias, weights, smoothing):
    logits = features @ kernel + bias[None, None]
    return risk.empirical(losses.softmax_cross_entropy(logits, LABELS, label_smoothing=smoothing), weights)


def kl(*args, chunk_size=None):
    return risk.linear_kl(*args[:4], weights=args[4], temperature=args[5], chunk_size=chunk_size)


def whole_kl(teacher_features, teacher_kernel, features, kernel, weights, temperature):
    logits = teacher_features @ teacher_kernel, features @ kernel
    return risk.empirical(information.kl_from_logits(*logits, temperature=temperature), weights)


CASES = {
    "cross-entropy": (cross_entropy, whole_cross_entropy, (FEATURES, KERNEL, BIAS, WEIGHTS, 0.1)),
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


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_confident_layer_keeps_its_tiny_hessian(outer, label):
    def objective(kernel):
        return risk.linear_cross_entropy(np.ones((3, 1)), kernel[None], np.full(3, label), chunk_size=2)

    hessian = jax.jit(outer(jax.grad(objective)))(jnp.array([30.0, 0]))
    assert_allclose(hessian, np.exp(-30) * np.array([[1, -1], [-1, 1]]), rtol=1e-5)


def test_a_row_without_weight_may_hold_anything():
    def orders(features, labels, weights=WEIGHTS):
        objective = functools.partial(risk.linear_cross_entropy, weights=weights, chunk_size=6)
        return jax.value_and_grad(objective, (0, 1))(features, KERNEL, labels)

    live = WEIGHTS > 0
    features, labels = np.where(live[..., None], FEATURES, np.nan), np.where(live, LABELS, -100)
    assert_trees_close(orders(features, labels), orders(FEATURES, LABELS))
    assert all(np.all(leaf == 0) for leaf in jax.tree.leaves(orders(features, labels, 0 * WEIGHTS)))
    assert np.isnan(orders(features, LABELS, WEIGHTS + 1)[0]) and np.isnan(
        orders(FEATURES, labels, WEIGHTS + 1)[0]
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-7), (jnp.float16, 2**-10)])
def test_half_precision_is_accumulated_in_float32(dtype, tolerance):
    features, kernel = jnp.asarray(RNG.normal(size=(2**15, 3)), dtype), jnp.asarray(KERNEL / 1000, dtype)
    labels = np.zeros(2**15, int)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def scaled(features, kernel):
        return 2**15 * risk.linear_cross_entropy(features, kernel, labels, chunk_size=32)

    (value, slopes), (want, want_slopes) = (
        scaled(features, kernel),
        scaled(np.float32(features), np.float32(kernel)),
    )
    assert [leaf.dtype for leaf in (value, *slopes)] == [jnp.float32, dtype, dtype]
    assert_trees_close(value, want, 1e-6)
    assert_trees_close(slopes, want_slopes, tolerance)


def shapes(tokens):
    sizes = [((tokens, 256), "float32"), ((256, 50_257), "float32"), ((tokens,), "int32")]
    return [jax.ShapeDtypeStruct(*size) for size in sizes]


def test_working_memory_is_a_fraction_of_the_logits_and_stays_put():
    both = jax.value_and_grad(risk.linear_cross_entropy, (0, 1))
    now, then = working_memory(both, *shapes(4096)), working_memory(both, *shapes(40_960))
    assert now < 4 * 4096 * 50_257 / 5
    assert then < 1.05 * now


@pytest.mark.parametrize(("argnums", "products"), [((0, 1), 3), (0, 2)])
def test_only_the_needed_products_are_formed(argnums, products):
    lowered = jax.jit(jax.value_and_grad(risk.linear_cross_entropy, argnums)).lower(*shapes(4096))
    assert lowered.compile().as_text().count(" dot(") == products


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
        (lambda: kl(FEATURES, KERNEL, FEATURES, KERNEL, None, -1.0), "temperature must be positive"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

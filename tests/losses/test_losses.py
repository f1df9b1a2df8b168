import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxconcepts import losses
from tests import exact
from tests.exact import assert_close, assert_exact, assert_spoils_its_row_alone, logit_regimes

INF, NAN = np.inf, np.nan
ELEMENTWISE = [
    losses.zero_one,
    losses.squared_error,
    losses.absolute_error,
    losses.huber,
    losses.hinge,
    losses.binary_log_loss,
    losses.sigmoid_binary_cross_entropy,
]


@pytest.mark.parametrize("smoothing", [0.0, 0.125])
@pytest.mark.parametrize("targets", [0, 1, [0.625, 0.25, 0.125, 0], [1, 0, 0, 0]], ids=str)
def test_cross_entropy_is_exact(targets, smoothing):
    def formula(z):
        p = np.eye(4)[targets] if np.ndim(targets) == 0 else targets
        kept = [mp.mpf(logit > -INF) for logit in z]
        smoothed = [
            (1 - smoothing) * a + smoothing * b for a, b in zip(p, exact.normalized(kept), strict=True)
        ]
        return exact.cross_entropy(smoothed, exact.softmax(z))

    assert_exact(
        lambda z: losses.softmax_cross_entropy(z, targets, label_smoothing=smoothing),
        formula,
        logit_regimes(0),
    )


def test_cross_entropy_is_exact_in_its_soft_targets_too():
    assert_exact(
        lambda x: losses.softmax_cross_entropy(x[:3], x[3:]),
        lambda x: exact.cross_entropy(x[3:], exact.softmax(x[:3])),
        {"ordinary": [1, 0, -2, 0.2, 0.3, 0.5], "confident, with zero targets": [35, 0, -2, 1, 0, 0]},
    )


@pytest.mark.parametrize("target", [0.0, 0.25, 1.0])
def test_binary_cross_entropy_is_exact(target):
    assert_exact(
        lambda z: losses.sigmoid_binary_cross_entropy(z[0], target, positive_weight=2.5),
        lambda z: 2.5 * target * mp.log1p(mp.exp(-z[0])) + (1 - target) * mp.log1p(mp.exp(z[0])),
        {z: [z] for z in (0, 1e-6, -0.7, 19, -19, 40, -40, 200)},
    )


def test_binary_log_loss_is_exact():
    assert_exact(
        lambda x: losses.binary_log_loss(*x),
        lambda x: -x[1] * mp.log(x[0]) - (1 - x[1]) * mp.log1p(-x[0]),
        {"ordinary": [0.3, 0.6], "rare and absent": [1e-12, 0], "rare and present": [1e-12, 1]},
    )


def test_losses_agree_with_optax_on_ordinary_input():
    f, y = 2 * np.random.default_rng(0).normal(size=(2, 6, 5)).astype(np.float32)
    labels, p = y.argmax(-1), jax.nn.softmax(f)
    labelled = optax.losses.softmax_cross_entropy_with_integer_labels(f, labels)
    smoothed = optax.losses.softmax_cross_entropy(f, optax.losses.smooth_labels(jnp.eye(5)[labels], 0.3))
    for got, want in [
        (losses.squared_error(f, y), optax.losses.squared_error(f, y)),
        (losses.absolute_error(f, y), np.abs(f - y)),
        (losses.huber(f, y, delta=1.5), optax.losses.huber_loss(f, y, delta=1.5)),
        (losses.hinge(f, np.sign(y)), optax.losses.hinge_loss(f, np.sign(y))),
        (losses.sigmoid_binary_cross_entropy(f, y > 0), optax.losses.sigmoid_binary_cross_entropy(f, y > 0)),
        (losses.log_loss(p.T, labels, axis=0), labelled),
        (losses.softmax_cross_entropy(f.T, labels, axis=0, label_smoothing=0.3), smoothed),
        (losses.softmax_cross_entropy(f.T, np.eye(5)[labels].T, axis=0), labelled),
    ]:
        assert_allclose(got, want, rtol=1e-5)


def test_positive_weight_may_differ_by_label():
    got = losses.sigmoid_binary_cross_entropy(np.zeros((2, 2)), [[1, 1], [0, 1]], positive_weight=[2, 3])
    assert_allclose(got / np.log(2), [[2, 3], [1, 3]], rtol=1e-6)


@pytest.mark.parametrize("targets", [2, [0.0, 0.0, 1.0]], ids=str)
def test_smoothing_spreads_over_the_unmasked_classes(targets):
    got = losses.softmax_cross_entropy([1, NAN, 3], targets, where=[True, False, True], label_smoothing=0.2)
    assert_allclose(got, np.logaddexp(1, 3) - 0.1 * 1 - 0.9 * 3, rtol=1e-6)


@pytest.mark.parametrize("targets", [[0, 1, 1, 1], np.eye(2)[[0, 1, 1, 1]]], ids=["labels", "probabilities"])
def test_infinite_logits_cost_nothing_or_everything_and_keep_gradients_finite(targets):
    logits = jnp.array([[INF, 0], [INF, 0], [0, -INF], [-INF, -INF]])
    values, pull_back = jax.vjp(lambda z: losses.softmax_cross_entropy(z, targets), logits)
    assert_array_equal(values, [0, INF, INF, INF])
    assert_array_equal(pull_back(jnp.array([1.0, 0, 0, 0]))[0], 0)


def test_certain_predictions_cost_nothing_or_everything():
    targets, want = [1, 0, 0, 0.5], [0, 0, INF, INF]
    assert_array_equal(losses.sigmoid_binary_cross_entropy([INF, -INF, INF, -INF], targets), want)
    assert_array_equal(losses.binary_log_loss([1, 0, 1, 0], targets), want)
    assert_array_equal(losses.log_loss([[1, 0], [1, 0]], [0, 1]), [0, INF])
    assert jax.grad(losses.binary_log_loss)(1.0, 1.0) == -1


def test_the_slope_at_a_kink_is_the_smallest():
    assert jax.grad(losses.absolute_error)(2.0, 2.0) == 0
    assert jax.grad(losses.hinge)(1.0, 1.0) == 0


@pytest.mark.parametrize(
    ("prediction", "delta", "want"),
    [(0.0, 1.0, [0, 0, 1]), (-3.0, 1.0, [2.5, -1, 0]), (3.0, INF, [4.5, 3, 1])],
)
def test_huber_is_quadratic_then_linear(prediction, delta, want):
    def loss(f):
        return losses.huber(f, 0.0, delta=delta)

    assert_array_equal([*jax.value_and_grad(loss)(prediction), jax.hessian(loss)(prediction)], want)


def test_integers_neither_wrap_nor_merge():
    assert losses.squared_error(np.uint8([0]), np.uint8([200])) == 40_000
    assert losses.zero_one([2**24], [2**24 + 1]) == 1
    assert_allclose(losses.softmax_cross_entropy(np.zeros(300), np.uint8(255)), np.log(300), rtol=1e-6)


def test_integer_targets_do_not_widen_the_result(x64):
    assert losses.hinge(np.float32([1]), np.int64([1])).dtype == np.float32


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        *((function, [0.5, 1], [0.5, NAN]) for function in ELEMENTWISE),
        *((function, [0.5, 1], [NAN, 1]) for function in ELEMENTWISE),
        (losses.hinge, [0.5, 1], [0.5, 0]),
        (losses.binary_log_loss, [0.5, 1], [1.5, 1]),
        (losses.sigmoid_binary_cross_entropy, [0.5, 1], [0.5, -1]),
        (losses.softmax_cross_entropy, [[1, 2], [0, 1]], [[1, 2], [-0.5, 1.5]]),
        (losses.softmax_cross_entropy, [[1, 2], [0, 1]], [[NAN, 2], [0, 1]]),
        (lambda z: losses.softmax_cross_entropy(z, [1, 1], label_smoothing=0.1), [[1, 2]], [[NAN, 2]]),
        (lambda z: losses.softmax_cross_entropy(z, [1, 0]), [[1, 2]], [[NAN, 2]]),
        (lambda z: losses.softmax_cross_entropy(z, [1, -1]), [[1, 2]], [[1, 2]]),
        (lambda z: losses.softmax_cross_entropy(z, [1, 2]), [[1, 2]], [[1, 2]]),
        (lambda p: losses.log_loss(p, [1, 1]), [[0, 1]], [[-0.5, 0.5]]),
        (lambda p: losses.log_loss(p, [1, 2]), [[0, 1]], [[0, 1]]),
    ],
)
def test_a_wrong_value_spoils_its_example_alone(function, good, bad):
    assert_spoils_its_row_alone(function, good, bad)


def test_a_nan_logit_is_seen_in_a_large_array():
    logits = jnp.zeros((256, 1000)).at[[3, 4, 5], [0, 500, 999]].set(NAN)
    values = losses.softmax_cross_entropy(logits, np.full(256, 7))
    assert_array_equal(np.flatnonzero(np.isnan(values)), [3, 4, 5])


@pytest.mark.parametrize("targets", [1, [0.25, 0.75, 0]], ids=str)
def test_the_hessian_survives_a_scan(targets):
    def scanned(z):
        def step(_, shift):
            return None, losses.softmax_cross_entropy(z + shift, targets, label_smoothing=0.1)

        return jax.lax.scan(step, None, jnp.zeros(2))[1].mean()

    p = np.array([0.25, 0.75, 0])
    assert_close(jax.jit(jax.hessian(scanned))(jnp.log(p)), np.diag(p) - np.outer(p, p), 1e-5)


@pytest.mark.parametrize("function", ELEMENTWISE)
def test_a_column_against_a_vector_is_an_error(function):
    with pytest.raises(ValueError, match=r"targets must have the shape of \w+, \(3, 1\), got \(3,\)"):
        function(np.ones((3, 1)), np.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z: losses.softmax_cross_entropy(z, [[0], [1]]), r"labels of shape \(2,\) or .*got \(2, 1\)"),
        (lambda z: losses.softmax_cross_entropy(z, [0.0, 1.0]), "targets must be integers .* got float32"),
        (lambda z: losses.softmax_cross_entropy(z, z, label_smoothing=1.5), "between 0 and 1, got 1.5"),
        (lambda z: losses.log_loss(z, [0, 1, 2]), r"labels must have the shape \(2,\).* got \(3,\)"),
        (lambda z: losses.huber(z, z, delta=0), "delta must be positive, got 0"),
        (lambda z: losses.huber(z, z, delta="one"), "delta must be positive, got 'one'"),
        (lambda z: losses.sigmoid_binary_cross_entropy(z, z, positive_weight=-1), "at least 0, got -1"),
        (
            lambda z: losses.sigmoid_binary_cross_entropy(z, z, positive_weight=[1, 2]),
            r"\(2, 3\), got \(2,\)",
        ),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3)))

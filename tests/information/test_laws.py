import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial.distance
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from jaxconcepts import information
from tests.exact import assert_close, assert_spoils_its_row_alone, halves

INF, NAN = np.inf, np.nan
P, Q = np.random.default_rng(0).dirichlet(np.full(5, 0.5), (2, 200)).astype(np.float32)
OF_ONE = [information.softmax, information.log_softmax, information.entropy_from_logits]
OF_TWO = [information.kl_from_logits, information.js_from_logits]


def test_kl_is_cross_entropy_minus_entropy():
    difference = information.cross_entropy(P, Q) - information.entropy(P)
    assert_allclose(information.kl_divergence(P, Q), difference, atol=1e-5)


def test_kl_is_never_negative_even_one_rounding_apart():
    for q in (Q, P, np.nextafter(P, Q)):
        assert (information.kl_divergence(P, q) >= 0).all()
        assert (information.kl_from_logits(np.log(P), np.log(q)) >= 0).all()


def test_kl_is_asymmetric_but_js_is_symmetric_and_at_most_a_bit():
    assert np.median(np.abs(information.kl_divergence(P, Q) - information.kl_divergence(Q, P))) > 0.1
    assert_allclose(information.js_divergence(P, Q), information.js_divergence(Q, P), rtol=1e-5)
    disjoint = np.c_[P, 0 * P], np.c_[0 * Q, Q]
    assert information.js_divergence(*disjoint, base=2).min() > 0.999999
    assert information.js_divergence(*disjoint, base=2).max() <= 1


def test_counts_and_logits_agree_with_scipy_along_any_axis_and_in_any_base():
    p, q, options = 7 * P.T, 3 * Q.T, {"axis": 0, "base": 2}
    entropy, kl = scipy.stats.entropy(p, **options), scipy.stats.entropy(p, q, **options)
    js = scipy.spatial.distance.jensenshannon(p, q, **options) ** 2
    for got, want in [
        (information.entropy(p, **options), entropy),
        (information.entropy_from_logits(np.log(p), **options), entropy),
        (information.cross_entropy(p, q, **options), entropy + kl),
        (information.kl_divergence(p, q, **options), kl),
        (information.kl_from_logits(np.log(p), np.log(q), **options), kl),
        (information.js_divergence(p, q, **options), js),
        (information.js_from_logits(np.log(p), np.log(q), **options), js),
        (information.softmax(p, axis=0), scipy.special.softmax(p, axis=0)),
        (information.log_softmax(p, axis=0), scipy.special.log_softmax(p, axis=0)),
    ]:
        assert_close(got, want, 1e-5)


def test_mutual_information_is_the_entropy_that_the_marginals_share():
    joint = np.random.default_rng(1).poisson(1.0, (6, 3, 4))
    joint[:, 1] = 0
    tables = joint.sum(1), joint.sum(2), joint.reshape(6, -1)
    columns, rows, both = (scipy.stats.entropy(table, axis=1) for table in tables)
    assert_allclose(information.mutual_information(joint), rows + columns - both, rtol=1e-5)
    assert np.isfinite(jax.grad(lambda j: information.mutual_information(j).sum())(np.float32(joint))).all()


def test_kl_is_infinite_only_where_q_alone_is_zero():
    p, q = np.array([[1, 1, 0], [1, 1, 0], [1, 1, 1e-30]]), np.array([[1, 1, 0], [1, 1, 2], [1, 1, 0]])
    assert_allclose(information.kl_divergence(p, q), [0, np.log(2), INF], rtol=1e-6)
    assert information.kl_from_logits([0.0, -200.0], [0.0, -INF]) == INF


def test_kl_keeps_its_slope_in_q_at_a_shared_zero():
    slope = jax.grad(information.kl_divergence, 1)(jnp.array([1.0, 1, 0]), jnp.array([1.0, 3, 0]))
    assert_allclose(slope, [1 / 4 - 1 / 2, 1 / 4 - 1 / 6, 1 / 4], rtol=1e-6)


@pytest.mark.parametrize("function", [information.entropy_from_logits, *OF_TWO])
def test_where_removes_classes_whatever_they_hold(function):
    logits = np.float32([[[1, NAN, 2]], [[0, INF, 3]]])[: 2 if function in OF_TWO else 1]
    want = function(*logits[..., ::2])
    assert_allclose(function(*logits, where=[True, False, True]), want, rtol=1e-6)


@pytest.mark.parametrize("function", OF_ONE + OF_TWO)
def test_a_fully_masked_row_is_constant(function):
    def of(z):
        return function(*[z, z][: 2 if function in OF_TWO else 1], temperature=2.0)

    masked = jnp.full(3, -INF)
    assert_array_equal(of(masked), -INF if function is information.log_softmax else 0)
    assert_array_equal(jax.jit(jax.jacrev(of))(masked), 0)


def test_an_infinite_logit_is_certainty():
    assert_array_equal(information.softmax([[INF, 1, -INF], [INF, 1, INF]]), [[1, 0, 0], [0.5, 0, 0.5]])
    assert_array_equal(information.log_softmax([INF, 1]), [0, -INF])
    value, slopes = jax.value_and_grad(information.kl_from_logits, (0, 1))(jnp.array([INF, 1]), jnp.zeros(2))
    assert_allclose([value, *np.ravel(slopes)], [np.log(2), 0, 0, -0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("position", [0, 500, 999])
def test_a_nan_logit_is_seen_in_a_large_array(position):
    """At this size XLA's CPU maximum skips NaN."""
    logits = jnp.zeros((256, 1000)).at[3, position].set(NAN)
    assert_array_equal(np.flatnonzero(np.isnan(information.entropy_from_logits(logits))), [3])
    assert_array_equal(np.flatnonzero(np.isnan(information.entropy(logits + 1))), [3])


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        *((function, [[1, 2]], [[NAN, 2]]) for function in OF_ONE),
        *((function, [[1, 2], [0, 3]], [[1, 2], [0, NAN]]) for function in OF_TWO),
        (information.kl_from_logits, [[1, 2], [0, 3]], [[-INF, -INF], [0, 3]]),
        *((information.entropy, [[1, 0]], [row]) for row in ([-1, 2], [0, 0], [INF, 1], [NAN, 1])),
        (information.cross_entropy, [[1, 0], [1, 0]], [[1, 2], [-1, -2]]),
        (information.kl_divergence, [[1, 0], [1, 3]], [[-1, 2], [1, 2]]),
        (information.js_divergence, [[1, 0], [0, 3]], [[1, 2], [NAN, 2]]),
        (information.mutual_information, [[[1, 0], [2, 3]]], [[[1, -1], [2, 3]]]),
        (information.gaussian_kl, [0, 0, 1, 1], [0, NAN, 1, 1]),
    ],
)
def test_a_wrong_value_spoils_its_row_alone(function, good, bad):
    assert_spoils_its_row_alone(function, good, bad)


def test_a_wrong_traced_option_gives_nan():
    assert np.isnan(information.softmax([1.0, 2.0], temperature=jnp.array(-1.0))).all()
    assert np.isnan(information.entropy([1.0, 2.0], base=jnp.array(1.0)))


@pytest.mark.parametrize(
    "function",
    [
        information.entropy_from_logits,
        lambda x: information.kl_from_logits(*halves(x)),
        lambda x: information.js_from_logits(*halves(x)),
        lambda x: information.kl_divergence(*halves(jnp.exp(x))),
    ],
    ids=["entropy", "kl", "js", "kl of counts"],
)
def test_the_hessian_survives_a_scan(function):
    """There JAX 0.10 differentiates the bodies of `custom_jvp` functions in place of their rules."""

    def scanned(x):
        return jax.lax.scan(lambda _, shift: (None, function(x + shift) ** 2), None, jnp.zeros(2))[1].mean()

    x = jnp.array([1, 0.2, -INF, 0.8, 0.3, -INF])
    want = jax.jit(jax.hessian(lambda x: function(x) ** 2))(x)
    assert_close(jax.jit(jax.hessian(scanned))(x), np.asarray(want), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: information.kl_divergence(P, Q[:, :1]),
            r"q must have the shape of p, \(200, 5\), got \(200, 1\)",
        ),
        (lambda: information.js_from_logits(P, Q[0]), r"q_logits must have the shape of p_logits"),
        (lambda: information.softmax(P, axis=2), r"axis must .* of logits \(200, 5\), got 2"),
        (lambda: information.entropy(np.ones((2, 0))), "p must have at least one class"),
        (lambda: information.softmax(P, temperature=0), "temperature must be positive and finite, got 0"),
        (lambda: information.softmax(P, temperature=P[0]), r"temperature must be a scalar, got shape \(5,\)"),
        (lambda: information.softmax(P, where=P), "where must be boolean"),
        (lambda: information.softmax(P[0], where=P > 0), r"where must broadcast to the shape \(5,\)"),
        (lambda: information.softmax([1j, 2]), "logits must be real"),
        (lambda: information.entropy(P, base=1), "base must be finite and above 1, got 1"),
        (lambda: information.mutual_information(P[0]), r"joint must have the shape \(..., X, Y\)"),
        (lambda: information.gaussian_kl(P[:, :1], 0, P[:, 0], 0), r"mean_q must broadcast to .*\(200, 1\)"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

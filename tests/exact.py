"""Formulas as on paper, in 120-digit arithmetic, to hold float32 values, gradients and Hessians against."""

import functools
import itertools

import jax
import mpmath as mp
import numpy as np

from tests.compiler import OPTIONS

TOLERANCES = {"value": 3e-5, "gradient": 1e-4, "Hessian": 1e-4}


def normalized(counts):
    return [count / mp.fsum(counts) for count in counts]


def softmax(logits, temperature=1):
    return normalized([mp.exp(logit / temperature) for logit in logits])


def cross_entropy(p, q):
    return -mp.fsum(a * mp.log(b) for a, b in zip(p, q, strict=True) if a)


def entropy(p):
    return cross_entropy(p, p)


def kl(p, q):
    return cross_entropy(p, q) - entropy(p)


def js(p, q):
    return entropy([(a + b) / 2 for a, b in zip(p, q, strict=True)]) - (entropy(p) + entropy(q)) / 2


def halves(x):
    return x[: len(x) // 2], x[len(x) // 2 :]


def logit_regimes(seed):
    """Four logits of each kind that hurts a plain formula."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=4)
    return {
        "ordinary": 2 * z,
        "uniform": np.zeros(4),
        "tied": np.array([3, 3, z[2] - 1, z[3] - 1]),
        "confident": z + np.array([14, 0, 0, 0]),
        "very confident": z + np.array([rng.uniform(30, 45), 0, 0, 0]),
        "offset": z + 1e4,
        "masked": np.append(z[:3], -np.inf),
    }


def derivatives(formula, x):
    """Value, gradient and Hessian by central differences. Infinite entries have none."""
    with mp.workdps(120):
        point, step = [mp.mpf(float(entry)) for entry in x], mp.mpf(10) ** -35

        @functools.cache
        def at(*moves):
            return formula([v + step * sum(s for j, s in moves if j == i) for i, v in enumerate(point)])

        gradient, hessian = np.zeros(len(x)), np.zeros((len(x), len(x)))
        for i, j in itertools.combinations_with_replacement(np.flatnonzero(np.isfinite(x)), 2):
            gradient[i] = (at((i, 1)) - at((i, -1))) / (2 * step)
            both = at((i, 1), (j, 1)) + at((i, -1), (j, -1))
            each = at((i, 1)) + at((i, -1)) + at((j, 1)) + at((j, -1))
            hessian[i, j] = hessian[j, i] = (both - each + 2 * at()) / (2 * step**2)
        return float(at()), gradient, hessian


def optimised(function):
    """Compiled as it is for users, with the fused multiply-adds that change its rounding."""
    return jax.jit(function, compiler_options={name: usual for name, (_, usual) in OPTIONS.items()})


def assert_close(got, want, tolerance, message=""):
    """The largest error, relative to the largest true entry."""
    error = np.max(np.abs(np.asarray(got, float) - want)) / max(np.max(np.abs(want)), 1e-30)
    assert error <= tolerance, f"{message}: relative error {error:.1e}"


def assert_exact(function, formula, points):
    """`function` of a float32 vector matches `formula` to second order at each of the named points."""
    orders = optimised(lambda x: (*jax.value_and_grad(function)(x), jax.hessian(function)(x)))
    for name, point in points.items():
        x = np.asarray(point, np.float32)
        for order, got, want in zip(TOLERANCES, orders(x), derivatives(formula, x), strict=True):
            assert_close(got, want, TOLERANCES[order], f"{order} at {name}")


def assert_spoils_its_row_alone(function, good, bad):
    """A `bad` row beside a `good` one is NaN, and without a cotangent it has no gradient."""
    arrays = [np.array(rows, np.float32) for rows in zip(good, bad, strict=True)]
    values = function(*arrays)
    assert np.isfinite(values[0]).all() and np.isnan(values[1]).all()
    for gradient in jax.jit(jax.grad(lambda arrays: function(*arrays)[0].sum()))(arrays):
        assert np.isfinite(gradient[0]).all()
        np.testing.assert_array_equal(gradient[1], 0)

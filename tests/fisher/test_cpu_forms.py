"""The CPU's forms of convolutions and pooling have the values and derivatives of JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxconcepts._network import TracedModel
from tests.fisher.reference import assert_close


def assert_same_derivatives(function, *leaves):
    def rewritten(*leaves):
        model = TracedModel(lambda leaves, _: (function(*leaves),), list(leaves), leaves[0])
        return model.apply(leaves, leaves[0])[0]

    @jax.jit
    def derivatives(*leaves):
        results = []
        for own in (rewritten, function):
            value, pullback = jax.vjp(own, *leaves)
            results.append((value, pullback(jnp.cos(value))))
        return results

    assert_close(*derivatives(*leaves), 1e-12)


def random_window(rng, rank):
    size, stride, dilation, input_dilation = (
        rng.choice(choices, rank).tolist()
        for choices in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2], [1, 1, 1, 2])
    )
    return size, stride, dilation, input_dilation, rng.integers(-1, 5, (rank, 2)).tolist()


@pytest.mark.parametrize("seed", range(24))
def test_convolution(seed, x64):
    rng, rank = np.random.default_rng(seed), 1 + seed % 2
    size, stride, dilation, input_dilation, padding = random_window(rng, rank)
    groups, inputs, outputs = [(1, 1, 2), (1, 5, 2), (1, 12, 2), (1, 32, 1), (3, 1, 1), (2, 2, 3)][seed // 4]

    def convolve(image, kernel):
        options = {"feature_group_count": groups}
        return lax.conv_general_dilated(image, kernel, stride, padding, input_dilation, dilation, **options)

    image = rng.normal(size=(2, groups * inputs, *rng.integers(11, 15, rank)))
    assert_same_derivatives(convolve, image, rng.normal(size=(groups * outputs, inputs, *size)))


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(2, 2, "VALID"), (2, 2, "SAME"), (3, 2, "SAME"), (2, 1, "VALID"), (2, 3, "SAME")],
)
@pytest.mark.parametrize(("start", "operation"), [(-np.inf, lax.max), (0.0, lax.add)], ids=["max", "sum"])
def test_pooling_with_ties(size, stride, padding, start, operation, x64):
    def pool(x):
        return lax.reduce_window(x, start, operation, (1, size, size, 1), (1, stride, stride, 1), padding)

    assert_same_derivatives(pool, np.random.default_rng(0).integers(-3, 0, (2, 5, 7, 2)) * 1.0)

"""Fisher matrices by brute force: the whole Jacobian, then float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree


def flat(tree):
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def random_like(params, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), params)


def jacobian(model, params, inputs):
    """The outputs, and their Jacobian with a last axis of parameters. Reverse mode, for `custom_vjp`."""
    vector, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf.astype(float), params))

    def twice(vector):
        outputs = model(unravel(vector), inputs)
        return outputs, outputs

    derivatives, outputs = jax.jit(jax.jacrev(twice, has_aux=True))(vector)
    return np.asarray(outputs, float), np.asarray(derivatives, float)


def softmax(logits):
    terms = np.exp(logits - logits.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def categorical_gradients(logits, derivatives, labels):
    """Each example's gradient of its summed loss."""
    residuals = softmax(logits) - np.eye(logits.shape[-1])[labels]
    return (residuals[..., None] * derivatives).reshape(len(logits), -1, derivatives.shape[-1]).sum(1)


def clipped(gradients, max_norm):
    return max_norm / np.maximum(np.linalg.norm(gradients, axis=1), max_norm) @ gradients


def noise_scale(gradients):
    noise = np.var(gradients, axis=0, ddof=1).sum()
    signal = np.sum(gradients.mean(0) ** 2) - noise / len(gradients)
    return noise / signal if signal > 0 else np.inf


def categorical_fisher(model, params, inputs, weights=None, labels=None):
    """The exact matrix or, given labels, the empirical one."""
    return fisher_of(*jacobian(model, params, inputs), weights, labels)


def fisher_of(logits, derivatives, weights=None, labels=None):
    p = softmax(logits)
    weights = np.ones(len(p)) if weights is None else np.asarray(weights, float)
    weights = np.broadcast_to(
        weights.reshape(weights.shape + (1,) * (p.ndim - 1 - weights.ndim)), p.shape[:-1]
    )
    # Differences from each class's row, since 1 − p of a confident model is lost even to float64.
    centred = np.einsum("...d,...cdp->...cp", p, derivatives[..., :, None, :] - derivatives[..., None, :, :])
    if labels is None:
        rows = np.sqrt(weights[..., None] * p)[..., None] * centred
    else:
        scores = np.take_along_axis(centred, np.asarray(labels)[..., None, None], -2)[..., 0, :]
        rows = (np.sqrt(weights)[..., None] * scores).reshape(len(p), -1, scores.shape[-1]).sum(1)
    rows = rows.reshape(-1, rows.shape[-1])
    return rows.T @ rows / weights.sum()


def blocks(params):
    """Each leaf's rows and columns in a dense matrix."""
    ends = np.cumsum([np.size(leaf) for leaf in jax.tree.leaves(params)])
    return [(slice(start, end),) * 2 for start, end in zip([0, *ends], ends, strict=False)]


def assert_close(got, want, tolerance=2e-5):
    """Relative to the largest entry."""
    got, want = flat(got), flat(want)
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.max(np.abs(want)))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape))


def mlp(params, x):
    return jnp.tanh(x @ params["hidden"] + params["bias"][(None,) * (x.ndim - 1)]) @ params["output"]


def mlp_params(outputs=3):
    return {"hidden": normal(4, 5), "bias": normal(5), "output": normal(5, outputs)}

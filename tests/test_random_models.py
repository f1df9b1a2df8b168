"""Whatever takes a model gives the brute-force result, or refuses one whose examples interact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import block_diag

import jaxconcepts as jc
from tests.fisher.reference import (
    assert_close,
    categorical_gradients,
    clipped,
    fisher_of,
    flat,
    jacobian,
    noise_scale,
    softmax,
)

SIZE, CATEGORICAL = 6, jc.likelihoods.categorical()
OFFSETS = np.linspace(-1, 1, SIZE)[:, None, None]

# Each keeps the shape (examples, 3, 3).
SEPARATE = [
    lambda x: x.at[:, 0].set(0),
    lambda x: jnp.squeeze(x[:, None]).sum(1, keepdims=True) + x,  # On one example it sums another axis.
    lambda x: jax.nn.softmax(x @ x.mT) @ x,
    lambda x: x[jnp.arange(len(x))][:, ::-1],
    lambda x: jax.lax.scan(lambda total, row: (jnp.sin(total + row),) * 2, x[:, 0], x.swapaxes(0, 1))[
        1
    ].swapaxes(0, 1),
    lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 1), (1, 1, 1), "SAME"),
]
INTERACTING = [
    lambda x: x - x.mean(0, keepdims=True),
    lambda x: x + jnp.roll(x, 1, 0) / 2,  # A graph, whose nodes without weight are still read.
    jax.jit(lambda x: x + OFFSETS[: len(x)]),
    lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape),
]


def compose(seed):
    """The first seeds give each interaction once. Padding holds NaN where no other example reads it."""
    rng, interacts = np.random.default_rng(seed), seed < len(INTERACTING)
    steps = [INTERACTING[seed] if interacts else SEPARATE[rng.integers(6)], SEPARATE[seed % 6]]
    steps, leaves = rng.permutation(steps), rng.integers(2, size=2)

    def model(params, x, tap=lambda leaf, x: 0):
        for step, leaf in zip(steps, leaves, strict=True):
            x = step(jnp.tanh(x @ params[leaf] + tap(leaf, x) + params[2][None, None]))
        return x.reshape(-1, 3, 3).sum(1)

    params = [rng.normal(size=shape) for shape in ((3, 3), (3, 3), (3,))]
    inputs, labels = rng.normal(size=(SIZE, 3, 3)), rng.integers(3, size=SIZE)
    weights = rng.uniform(0.5, 2, SIZE) * (np.arange(SIZE) % 4 > 0) if seed % 3 else np.ones(SIZE)
    padded = inputs if interacts else np.where(weights[:, None, None] > 0, inputs, np.nan)
    batch = (padded, np.where(weights > 0, labels, -1), weights) if seed % 3 else (inputs, labels)
    return model, params, batch, (inputs, labels, weights), interacts


def kronecker_of(model, params, inputs, weights):
    """K-FAC's blocks of the two kernels, from each row's inputs and the Jacobian in its outputs."""
    seen = []
    logits = model(params, inputs, lambda leaf, x: seen.append((leaf, x)) or 0)

    def shifted(shifts, x):
        uses = iter(shifts)
        return model(params, x, lambda *_: next(uses))

    slopes = jacobian(shifted, np.zeros((2, 1, 3, 3)), inputs)[1].reshape(SIZE, 3, 2, 3, 3)
    blocks = []
    for leaf in (0, 1):
        uses = [use for use, (own, _) in enumerate(seen) if own == leaf]
        left = sum(np.einsum("n,nri,nrj->ij", weights, seen[use][1], seen[use][1]) for use in uses)
        right = sum(fisher_of(logits, slopes[:, :, use, row], weights) for use in uses for row in range(3))
        blocks.append(np.kron(left / (3 * len(uses) * weights.sum()), right) if uses else np.zeros((9, 9)))
    return blocks


@pytest.mark.parametrize("seed", range(7))
def test_brute_force_or_a_refusal(seed, x64):
    model, params, batch, (inputs, labels, weights), interacts = compose(seed)
    logits, derivatives = jacobian(model, params, inputs)
    truth = fisher_of(logits, derivatives, weights)
    gradients = weights[:, None] * categorical_gradients(logits, derivatives, labels)
    inverse, arguments = np.linalg.inv(truth + 0.1 * np.eye(21)), (model, CATEGORICAL, params, batch)

    def log_likelihood(logits):
        return weights @ np.log(softmax(np.asarray(logits))[np.arange(SIZE), labels])

    value, gradient = jax.value_and_grad(jc.risk.nll, 2)(*arguments)
    assert_close(
        (value, gradient), np.append(-log_likelihood(logits), gradients.sum(0)) / weights.sum(), 1e-10
    )
    matrix = jc.fisher.dense(*arguments, chunk_size=4)
    assert_close(matrix.to_dense(), truth, 1e-10)
    for structure in (jc.fisher.operator, jc.fisher.low_rank):
        assert_close(structure(*arguments, chunk_size=4).matvec(params), truth @ flat(params), 1e-10)
    fit = jc.inference.maximum_likelihood(*arguments, max_steps=2)
    assert_close(fit.log_likelihood, log_likelihood(model(fit.params, inputs)), 1e-8)

    if seed % 3 == 1:
        state = (
            inverter := jc.optim.scale_by_fisher(model, CATEGORICAL, batch, structure="dense", damping=0.1)
        ).init(params)
        assert_close(inverter.update(gradient, state, params, batch=batch)[0], inverse @ flat(gradient), 1e-9)
        natural = jc.optim.natural_gradient(model, CATEGORICAL, batch, structure="dense", damping=0.1)
        extras = {"batch": batch, "value_fn": lambda params: jc.risk.nll(model, CATEGORICAL, params, batch)}
        step, state = natural.update(gradient, natural.init(params), params, **extras)
        assert state.step_size > 0
        assert_close(step, -state.step_size * inverse @ flat(gradient), 1e-9)

    posterior = jc.inference.posterior(*arguments, prior_precision=0.1 * weights.sum())
    scores, with_matrix = gradients @ inverse @ gradients.T, (model, CATEGORICAL, params, matrix)
    splitting = [
        (lambda: jc.fisher.diagonal(*arguments).diagonal(), np.diag(truth)),
        (lambda: jc.fisher.ekfac(*arguments).trace(), np.trace(truth)),
        (
            lambda: jc.fisher.kfac(*arguments).to_dense(),
            interacts
            or block_diag(*kronecker_of(model, params, inputs, weights), np.diag(np.diag(truth)[18:])),
        ),
        (lambda: jc.gradients.norms(*arguments), np.linalg.norm(gradients, axis=1)),
        (lambda: jc.gradients.clipped_sum(*arguments, max_norm=0.5), clipped(gradients, 0.5)),
        (
            lambda: 1 / (1 + jc.gradients.noise_scale(*arguments)),
            1 / (1 + noise_scale(gradients[weights > 0])),
        ),
        (lambda: jc.gradients.influence(*with_matrix, batch, batch, damping=0.1), scores),
        (lambda: jc.gradients.self_influence(*with_matrix, batch, damping=0.1), np.diag(scores)),
        (
            lambda: posterior.predict(model, inputs),
            (logits, np.einsum("ncp,pq,ncq->nc", derivatives, inverse, derivatives) / weights.sum()),
        ),
    ]
    for call, want in splitting:
        if interacts:
            with pytest.raises(ValueError, match="examples interact"):
                call()
        else:
            assert_close(call(), want, 1e-9)

"""Per-example gradients in every form of call. The collection of models is in `tests/fisher/test_zoo.py`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxconcepts as jc
from tests.fisher.reference import (
    assert_close,
    categorical_gradients,
    clipped,
    flat,
    jacobian,
    mlp,
    mlp_params,
    noise_scale,
    normal,
)

CATEGORICAL, PARAMS = jc.likelihoods.categorical(), mlp_params()
INPUTS, LABELS, WEIGHTS = (
    normal(8, 4),
    np.array([0, 0, 1, 0, 0, 2, 0, 0]),
    np.array([1, 2, 0, 1, 0.5, 1, 1, 3]),
)
BATCH, ARGUMENTS = (INPUTS, LABELS, WEIGHTS), (mlp, CATEGORICAL, PARAMS)


@pytest.fixture(scope="module")
def gradients():
    return WEIGHTS[:, None] * categorical_gradients(*jacobian(mlp, PARAMS, INPUTS), LABELS)


def test_weights_padding_and_overlapping_chunks(gradients):
    batch = INPUTS.at[2].set(jnp.nan), LABELS, WEIGHTS
    assert_close(jc.gradients.norms(*ARGUMENTS, batch, chunk_size=3), np.linalg.norm(gradients, axis=1))
    assert_close(jc.gradients.clipped_sum(*ARGUMENTS, batch, max_norm=2, chunk_size=3), clipped(gradients, 2))
    halves = [jax.tree.map(lambda leaf, part=part: leaf[part], batch) for part in (slice(4), slice(4, 8))]
    assert_close(
        jc.gradients.noise_scale(*ARGUMENTS, halves, chunk_size=3), noise_scale(gradients[WEIGHTS > 0]), 1e-4
    )


def test_clipping_keeps_its_bound_whatever_an_example_holds(gradients):
    inputs = INPUTS.at[0].set(jnp.nan).at[1, 0].set(jnp.inf).at[3].set(1e30)
    batch = inputs, np.where(np.arange(8) == 4, 7, LABELS), WEIGHTS
    got = flat(jc.gradients.clipped_sum(*ARGUMENTS, batch, max_norm=2, chunk_size=3))
    assert np.linalg.norm(got - clipped(gradients[5:], 2)) <= 2 * (1 + 1e-6)  # Only the fourth is finite.
    norms = jc.gradients.norms(*ARGUMENTS, batch, chunk_size=3)
    assert np.isnan(np.delete(norms, 3)).tolist() == [1, 1, 0, 1, 0, 0, 0]  # The fourth's squares overflow.


@pytest.mark.parametrize("structure", ["dense", "operator", "low_rank", "diagonal", "kfac"])
def test_influence_in_every_structure_under_a_mask(structure, gradients):
    matrix = getattr(jc.fisher, structure)(
        *ARGUMENTS, BATCH, mask={"bias": False, "hidden": True, "output": True}
    )
    free = gradients[:, 5:]
    want = free @ np.linalg.solve(np.float64(matrix.to_dense()) + 0.1 * np.eye(35), free.T)
    assert_close(jc.gradients.influence(*ARGUMENTS, matrix, BATCH, BATCH, damping=0.1), want, 1e-3)
    assert_close(jc.gradients.self_influence(*ARGUMENTS, matrix, BATCH, damping=0.1), np.diag(want), 1e-3)


@pytest.mark.parametrize("structure", ["dense", "kfac"])
def test_influence_that_rounding_has_destroyed_is_refused(structure):
    rng, gaussian = np.random.default_rng(0), jc.likelihoods.gaussian(1.0)
    batch = np.float32(np.c_[np.ones(50), rng.uniform(2000, 2001, 50)]), np.float32(rng.normal(size=50))
    arguments = jnp.inner, gaussian, jnp.zeros(2)
    matrix = getattr(jc.fisher, structure)(*arguments, batch)
    for function, data in ((jc.gradients.self_influence, [batch]), (jc.gradients.influence, [batch, batch])):
        scores = functools.partial(function, *arguments, matrix, *data, damping=1e-8)
        with pytest.raises(ValueError, match="rounding has destroyed"):
            scores()
    assert np.isnan(jax.jit(scores)()).any()


def test_a_measured_spectrum_takes_the_least_damping():
    rng = np.random.default_rng(0)
    x, w, labels = (
        np.float32(rng.normal(size=(8, 20))),
        np.float32(rng.normal(size=(20, 3)) / 4),
        np.arange(8) % 3,
    )
    arguments = lambda w, x: x @ w, CATEGORICAL, w
    matrix = jc.fisher.ekfac(*arguments, (x[:4], None))
    got = jc.gradients.self_influence(*arguments, matrix, (x, labels), damping=1e-7)
    # All but a millionth of a held-out score comes from the inputs that the matrix has never seen.
    unseen = x[4:] - x[4:] @ np.linalg.pinv(np.float64(x[:4])) @ x[:4]
    residuals = jax.nn.softmax(x[4:] @ w) - np.eye(3)[labels[4:]]
    np.testing.assert_allclose(got[4:], (unseen**2).sum(1) * (residuals**2).sum(1) / 1e-7, rtol=1e-3)


def test_influence_with_blocks_of_queries_and_a_loader_that_runs_once(gradients, monkeypatch):
    monkeypatch.setattr("jaxconcepts.gradients._influence.chunk_entries", lambda: 40)
    matrix = jc.fisher.Diagonal(jax.tree.map(jnp.ones_like, PARAMS), jnp.ones(()))
    loader = ([leaf[start : start + 4] for leaf in BATCH] for start in (0, 4))
    got = jc.gradients.influence(*ARGUMENTS, matrix, BATCH, loader, damping=1)
    assert_close(got, gradients @ gradients.T / 2)


def test_heads_add_within_an_example_and_terms_keep_their_own():
    def two_heads(w, x):
        return {"a": x @ w, "b": 2 * x @ w}

    w, x, gaussian = normal(4), np.float64(INPUTS), jc.likelihoods.gaussian()
    model, likelihood = (
        {"heads": two_heads, "plain": lambda w, x: x @ w},
        {"heads": {"a": gaussian, "b": gaussian}, "plain": gaussian},
    )
    batch = {"heads": (x, {"a": np.zeros(8), "b": np.ones(8)}), "plain": (np.eye(4), np.zeros(4))}
    want = {"heads": (5 * x @ w - 2)[:, None] * x, "plain": np.diag(w)}
    assert_close(
        jc.gradients.norms(model, likelihood, w, batch), [np.linalg.norm(g, axis=1) for g in want.values()]
    )
    identity = jc.fisher.Diagonal(jnp.ones(4), jnp.ones(()))
    scores = jc.gradients.influence(model, likelihood, w, identity, batch, batch, damping=0)
    assert_close(scores["plain"]["heads"], want["plain"] @ want["heads"].T)


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_sharded_batch(axis_name, gradients):
    def both(params, batch):
        arguments = mlp, CATEGORICAL, params, batch
        total = jc.gradients.clipped_sum(*arguments, max_norm=2, chunk_size=1, axis_name=axis_name)
        return total, jc.gradients.noise_scale(*arguments, axis_name=axis_name)

    mesh = jax.make_mesh((4,), ("data",))
    function = jax.shard_map(both, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()) if axis_name else both
    sharded = (
        jax.device_put(PARAMS, NamedSharding(mesh, P())),
        jax.device_put(BATCH, NamedSharding(mesh, P("data"))),
    )
    program = jax.jit(function).lower(*sharded).compile()
    assert_close(program(*sharded), (clipped(gradients, 2), noise_scale(gradients[WEIGHTS > 0])), 1e-4)
    assert "all-gather" not in program.as_text()


def test_memory_does_not_grow_as_examples_times_parameters():
    def working_memory(size):
        def total(w, batch):
            return jc.gradients.clipped_sum(lambda w, x: x @ w, CATEGORICAL, w, batch, max_norm=1)

        batch = jax.ShapeDtypeStruct((size, 8, 300), "f"), jax.ShapeDtypeStruct((size, 8), "i")
        lowered = jax.jit(total).lower(jax.ShapeDtypeStruct((300, 300), "f"), batch)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_memory(20_000) < 1.3 * working_memory(2_000) < 2_000 * 300 * 300 * 4 / 10


def test_refusals():
    with pytest.raises(ValueError, match="must hold targets"):
        jc.gradients.norms(*ARGUMENTS, (INPUTS, None))
    with pytest.raises(ValueError, match="max_norm must be in"):
        jc.gradients.clipped_sum(*ARGUMENTS, BATCH, max_norm=-1)
    with pytest.raises(ValueError, match=r"batch must be a batch .* or an iterable"):
        jc.gradients.noise_scale(*ARGUMENTS, INPUTS)
    with pytest.raises(ValueError, match="matrix's parameters"):
        jc.gradients.self_influence(*ARGUMENTS, jc.fisher.Diagonal(jnp.ones(3), 1.0), BATCH, damping=1)

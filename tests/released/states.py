"""One small state of each kind that users store.

`0.1.0.msgpack` and `0.1.0.orbax.zip` hold them as that release wrote them. To add a release, install it
and run `python tests/released/states.py VERSION`. The files of a release never change.
"""

import functools
import pathlib
import shutil
import sys
import tempfile

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint

import jaxconcepts as jc

FOLDER = pathlib.Path(__file__).parent
CATEGORICAL = jc.likelihoods.categorical()
MATRICES = ["dense", "diagonal", "kfac", "ekfac"]

X = np.sin(np.arange(48, dtype="f") ** 2).reshape(12, 4)
BATCH = X, np.arange(12, dtype="i") % 3
PARAMS = {"w": np.cos(np.arange(12, dtype="f")).reshape(4, 3) / 2, "b": np.zeros(3, "f")}


def model(params, x):
    return x @ params["w"] + params["b"][None]


objective = functools.partial(jc.risk.nll, model, CATEGORICAL)


def optimizer(name):
    match name.split():
        case ["natural_gradient", structure]:
            return jc.optim.natural_gradient(model, CATEGORICAL, BATCH, structure=structure)
        case ["scale_by_fisher", structure]:
            scale = jc.optim.scale_by_fisher(model, CATEGORICAL, BATCH, structure=structure, damping=0.1)
            return optax.chain(scale, optax.scale(-0.3))
        case ["gradient_descent"]:
            return jc.optim.gradient_descent(0.1, momentum=0.9)
        case ["proximal_gradient"]:
            prox = functools.partial(jc.penalties.prox_l1, strength=0.1)
            return jc.optim.proximal_gradient(0.1, prox, accelerate=True)


def train(name, steps, **options):
    return jc.train.fit(objective, PARAMS, optimizer(name), BATCH, steps=steps, **options)


def train_with_state(steps, **options):
    """Mini-batches, batch norm, dropout and an optax chain."""

    def noisy_objective(params, batch, statistics, key):
        x, statistics = jc.layers.batch_norm(batch[0], params[1], statistics, training=True)
        return objective(params[0], (jc.layers.dropout(key, x, 0.2, training=True), batch[1])), statistics

    norm, statistics = jc.layers.batch_norm_init(4)
    options |= {"batch_size": 5, "key": jax.random.key(0), "model_state": statistics}
    return jc.train.fit(noisy_objective, (PARAMS, norm), optax.adam(0.1), BATCH, steps=steps, **options)


def matrix(structure):
    return getattr(jc.fisher, structure)(model, CATEGORICAL, PARAMS, BATCH)


def estimate():
    targets = X @ np.arange(4, dtype="f") + np.cos(np.arange(12, dtype="f"))
    return jc.inference.maximum_likelihood(jnp.inner, jc.likelihoods.gaussian(), jnp.zeros(4), (X, targets))


OPTIMIZERS = ["gradient_descent", "proximal_gradient"] + [
    f"{name} {structure}"
    for name in ("natural_gradient", "scale_by_fisher")
    for structure in [*MATRICES, "operator"]
]


def write(version):
    matrices = {structure: matrix(structure) for structure in MATRICES}
    posterior = jc.inference.laplace(matrices["kfac"], PARAMS)
    result = train_with_state(4)
    states = {name: train(name, 4) for name in OPTIMIZERS} | matrices
    states |= {"posterior": posterior, "estimate": estimate(), "fit": result}
    states["batch_norm"] = result.params[1], result.model_state
    # What that release made of them.
    states["expected"] = {structure: own.to_dense() for structure, own in matrices.items()} | {
        "posterior": posterior.predict(model, X[:2])[1],
        "fit": train_with_state(4, resume=result).losses,
    }
    (FOLDER / f"{version}.msgpack").write_bytes(flax.serialization.to_bytes(states))
    with tempfile.TemporaryDirectory() as folder, orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/states", states)
        checkpointer.wait_until_finished()
        shutil.make_archive(str(FOLDER / f"{version}.orbax"), "zip", f"{folder}/states")


if __name__ == "__main__":
    write(sys.argv[1])

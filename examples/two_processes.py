"""Train with the natural gradient on a batch that is split between processes.

Run it once for each process, all with the same port:

    python -m examples.two_processes --port 9911 --process 0 &
    python -m examples.two_processes --port 9911 --process 1
"""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

import jaxconcepts as jc


def model(params: list[jax.Array], x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ params[0]) @ params[1]


def train(steps: int = 10) -> list[float]:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    # Each process hands over only its own rows.
    pixels, labels = load_digits(return_X_y=True)
    own = np.array_split(np.arange(512), jax.process_count())[jax.process_index()]
    rows = NamedSharding(mesh, PartitionSpec("data"))
    batch = jax.make_array_from_process_local_data(
        rows, (np.float32(pixels[own] / 16), np.int32(labels[own]))
    )

    likelihood, rng = jc.likelihoods.categorical(), np.random.default_rng(0)
    params = [np.float32(rng.normal(size=shape) / 8) for shape in [(64, 32), (32, 10)]]
    objective = functools.partial(jc.risk.nll, model, likelihood)
    optimizer = jc.optim.natural_gradient(model, likelihood, batch)

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(objective)(params, batch)
        updates, state = optimizer.update(grads, state, params, batch=batch, value=value, value_fn=objective)
        return optax.apply_updates(params, updates), state, value

    params, state = jax.device_put((params, optimizer.init(params)), NamedSharding(mesh, PartitionSpec()))
    losses = []
    for _ in range(steps):
        params, state, value = step(params, state, batch)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--process", type=int, required=True)
    args = parser.parse_args()
    address = f"127.0.0.1:{args.port}"
    jax.distributed.initialize(
        address, num_processes=2, process_id=args.process, coordinator_bind_address=address
    )
    print(train())

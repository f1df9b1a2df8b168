"""Poisson's equation solved by a network: the low-rank natural gradient beside SOAP and L-BFGS."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxconcepts as jc
from experiments.benchmarks.optimizers import soap
from experiments.benchmarks.tasks import perceptron
from experiments.benchmarks.timing import work_clock

SOAP_STEPS = 3000
network, init = perceptron(2, 48, 48, 48, 1)


def solution(x: Any) -> jax.Array:
    return jnp.prod(jnp.sin(np.pi * x), -1, keepdims=True)


def laplacian(params: Any, x: jax.Array) -> jax.Array:
    def along(function: Any, unit: np.ndarray) -> Any:
        return lambda x: jax.jvp(function, (x,), (jnp.broadcast_to(unit, x.shape),))[1]

    u = functools.partial(network, params)
    return jnp.asarray(sum(along(along(u, unit), unit)(x) for unit in np.eye(2, dtype="f")))


def main() -> None:
    rng, model = np.random.default_rng(0), {"inside": laplacian, "edge": network}
    inside, edge, anywhere = (np.float32(rng.uniform(-1, 1, (count, 2))) for count in (512, 128, 4000))
    edge[::2, 0], edge[1::2, 1] = np.sign(edge[::2, 0]), np.sign(edge[1::2, 1])
    batch = {
        "inside": (inside, -2 * np.pi**2 * solution(inside)),
        "edge": (edge, solution(edge), np.full(128, 4.0)),
    }
    start = init(rng)

    def objective(params: Any) -> jax.Array:
        """Without the Gaussian's constant, which would hide it in float32."""
        return jnp.asarray(
            sum(jnp.mean((model[name](params, x) - y) ** 2) for name, (x, y, *_) in batch.items())
        )

    def run(
        name: str, optimizer: Any, steps: float = np.inf, seconds: float = np.inf, **extras: Any
    ) -> float:
        @jax.jit
        def step(params: Any, state: Any) -> tuple[Any, Any]:
            value, grads = jax.value_and_grad(objective)(params)
            update = optax.with_extra_args_support(optimizer).update
            updates, state = update(
                grads, state, params, value=value, grad=grads, value_fn=objective, **extras
            )
            return optax.apply_updates(params, updates), state

        point = start, optimizer.init(start)
        jax.block_until_ready(step(*step(*point)))
        began = work_clock()
        for count in itertools.count(1):
            point, took = jax.block_until_ready(step(*point)), work_clock() - began
            if count >= steps or took >= seconds:
                break
        error = np.linalg.norm(network(point[0], anywhere) - solution(anywhere)) / np.linalg.norm(
            solution(anywhere)
        )
        print(f"{name:18}relative error {error:.1e} after {count} steps, {took:.1f} s", flush=True)
        return took

    seconds = run("SOAP", soap(SOAP_STEPS, 0.01, 0.95, 4), steps=SOAP_STEPS)
    run("L-BFGS", optax.lbfgs(memory_size=30), seconds=seconds)
    natural = jc.optim.natural_gradient(model, jc.likelihoods.gaussian(), batch, structure="low_rank")
    run("natural gradient", natural, seconds=seconds, batch=batch)


if __name__ == "__main__":
    main()

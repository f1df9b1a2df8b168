"""Do cross-entropy and KL train alike? The targets are smoothed, so that their entropy is not zero."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

RATE = 0.05  # One rate for both, since the claim is that the runs are the same.
TARGETS = np.float32(0.9 * np.eye(digits.CLASSES) + 0.1 / digits.CLASSES)


def kl(logits: Array, targets: Array) -> Array:
    return jc.information.kl_from_logits(jnp.log(targets), logits)


def network(params: PyTree, x: Array) -> Array:
    # At a ReLU's kink one rounding error can switch a unit, and two runs then part.
    return digits.dense(params[1], jnp.tanh(digits.dense(params[0], x)))


@functools.partial(jax.jit, static_argnames=["loss", "steps"])
def train(loss: Callable, params: PyTree, data: digits.Splits, seed: int, steps: int) -> lab.Results:
    def objective(params: PyTree, batch: digits.Batch) -> Array:
        return jc.risk.empirical(loss(network(params, batch[0]), jnp.asarray(TARGETS)[batch[1]]))

    result = digits.fit(objective, params, data.training, seed, steps, RATE)
    scores = digits.scores(functools.partial(network, result.params), data)
    return scores | {
        "curve": result.losses,
        "last_loss": result.losses[-1],
        "params": ravel_pytree(result.params)[0],
    }


def main(options: lab.Options) -> lab.Results:
    steps = options.pick(500, 100)

    def run(loss: Callable, seed: int) -> lab.Results:
        return train(loss, digits.mlp_init(seed), digits.load(seed), seed, steps)

    losses = {"cross-entropy": jc.losses.softmax_cross_entropy, "KL": kl}
    found = {
        name: lab.sweep(name, functools.partial(run, loss), options.seeds()) for name, loss in losses.items()
    }
    lab.table("loss", found, "last_loss", "test_error")
    first, second = found.values()
    gap, entropy = first["curve"] - second["curve"], jc.information.entropy(TARGETS[0])
    distance = np.max(
        np.linalg.norm(first["params"] - second["params"], axis=1) / np.linalg.norm(first["params"], axis=1)
    )
    print(f"The losses differ by {gap.min():.6f} to {gap.max():.6f}. The targets' entropy is {entropy:.6f}.")
    lab.answer(f"Are the final weights the same (largest relative distance {distance:.1e})?", distance < 1e-4)

    figure, axes = lab.panels("Cross-entropy is KL plus a constant, so both take the same steps", 1)
    curves = lab.column(found, "curve") | {"their difference": gap}
    axes.axhline(entropy, color="k", linestyle=":", label="entropy of the targets", zorder=3)
    lab.bands(axes, range(steps), curves, xlabel="step", ylabel="batch loss (nats)", ylim=(0, 2))
    lab.save(figure, options, __file__)
    return {"gap": gap, "distance": distance}


if __name__ == "__main__":
    main(lab.command_line(__doc__))

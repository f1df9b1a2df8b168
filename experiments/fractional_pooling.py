"""Does fractional max pooling overfit less than 2×2 pooling, and is it the randomness that helps?"""

import functools

import jax
import jax.numpy as jnp

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree

CHANNELS, VOTES = 8, 4
# The side after pooling a 10×10 map, and whether the windows move. At half the side they cannot.
CONTENDERS = {"2×2": (5, False), "fractional, fixed windows": (7, False), "fractional": (7, True)}


@functools.partial(jax.jit, static_argnames=["side", "steps"])
def train(
    params: PyTree, data: digits.Splits, seed: int, rate: float, side: int, moving: bool, steps: int
) -> lab.Results:
    def network(params: PyTree, x: Array, key: Array) -> Array:
        x = digits.convolve(params[0], x)
        x = jc.layers.fractional_max_pool(jnp.where(moving, key, jax.random.key(seed)), x, (side, side))
        return digits.dense(params[1], jax.nn.relu(x).reshape(len(x), -1))

    def objective(params: PyTree, batch: digits.Batch, state: tuple, key: Array) -> tuple[Array, tuple]:
        return digits.log_loss(network(params, batch[0], key), batch[1]), state

    params = digits.fit(objective, params, data.training, seed, steps, rate, model_state=()).params
    keys = jax.random.split(jax.random.key(seed), VOTES)
    scores = digits.scores(
        lambda x: jax.lax.map(lambda key: network(params, x, key), keys).mean(axis=0), data
    )
    one_pass = network(params, data.test[0], keys[0]).argmax(axis=-1)
    return scores | {"error_of_one_pass": digits.percent_wrong(one_pass, data.test[1])}


def main(options: lab.Options) -> lab.Comparison:
    steps, rates = options.pick((200, [0.01, 0.03, 0.1]), (60, [0.05]))

    def run(side: int, moving: bool, rate: float, seed: int) -> lab.Results:
        params = digits.initialize(seed, [(5, 5, 1, CHANNELS), (side * side * CHANNELS, digits.CLASSES)])
        return train(params, digits.load(seed, 500), seed, rate, side, moving, steps)

    found = {
        name: lab.tune(name, functools.partial(run, *how), rates, options.seeds())
        for name, how in CONTENDERS.items()
    }
    lab.table("pooling", found, "setting", "training_error", "test_loss", "test_error", "error_of_one_pass")
    errors = lab.column(found, "test_error")
    for rival in list(found)[:2]:
        lab.answer(
            f"Does fractional pooling beat {rival}?", lab.clearly_below(errors["fractional"], errors[rival])
        )

    figure, axes = lab.panels("Pooling in a small convolutional network on 500 digits", 1)
    errors[f"fractional, mean of {VOTES} passes"] = errors.pop("fractional")
    errors["fractional, one pass"] = found["fractional"]["error_of_one_pass"]
    lab.dots(axes, errors, xlabel="test error (%)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

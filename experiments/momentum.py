"""What do momentum and a multi-step schedule add to mini-batch descent?"""

import functools

import jax

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab

CONTENDERS = {"plain": (0.0, 1.0), "momentum": (0.9, 1.0), "schedule": (0.0, 0.1), "both": (0.9, 0.1)}


@functools.partial(jax.jit, static_argnames="epochs")
def train(
    params: digits.PyTree,
    data: digits.Splits,
    seed: int,
    rate: float,
    momentum: float,
    gamma: float,
    epochs: int,
) -> lab.Results:
    steps_per_epoch = len(data.training[0]) / digits.BATCH_SIZE
    milestones = [epochs // 2, 3 * epochs // 4]
    schedule = jc.optim.multi_step_schedule(rate, milestones, gamma, steps_per_epoch=steps_per_epoch)
    optimizer = jc.optim.gradient_descent(schedule, momentum=momentum)

    def observe(result: jc.train.FitResult) -> jax.Array:
        return result.losses.mean()

    result, curve = digits.fit_and_watch(
        digits.mlp_loss, params, optimizer, data.training, seed, epochs, observe=observe
    )
    return digits.scores(functools.partial(digits.mlp, result.params), data) | {"curve": curve}


def main(options: lab.Options) -> lab.Comparison:
    epochs, speeds = options.pick((12, [0.05, 0.1, 0.2, 0.4, 0.8, 1.6]), (4, [0.1]))

    def run(momentum: float, gamma: float, rate: float, seed: int) -> lab.Results:
        return train(digits.mlp_init(seed, (64, 64)), digits.load(seed), seed, rate, momentum, gamma, epochs)

    found = {}
    for name, (momentum, gamma) in CONTENDERS.items():
        # Momentum β lengthens steps by 1/(1 − β). Undoing that lets all contenders try the same speeds.
        rates = [speed * (1 - momentum) for speed in speeds]
        found[name] = lab.tune(name, functools.partial(run, momentum, gamma), rates, options.seeds())
    lab.table("descent", found, "setting", "training_loss", "test_loss", "test_error")
    errors = lab.column(found, "test_error")
    for name in list(found)[1:]:
        lab.answer(
            f"Is the test error lower with {name} than plain?",
            lab.clearly_below(errors[name], errors["plain"]),
        )

    figure, (curves, ends) = lab.panels("Momentum and a multi-step schedule, each at its best rate", 2)
    x = range(1, epochs + 1)
    lab.bands(curves, x, lab.column(found, "curve"), xlabel="epoch", ylabel="training loss", yscale="log")
    lab.dots(ends, errors, xlabel="test error (%)")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

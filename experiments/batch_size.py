"""Does a mini-batch gradient's error fall as 1/√size, and what does each size cost?"""

import functools

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from experiments import _digits as digits
from experiments import _harness as lab
from experiments.benchmarks.timing import take_turns

EXAMPLES = 2500


@jax.jit
def gradient(params: digits.PyTree, batch: digits.Batch) -> jax.Array:
    return ravel_pytree(jax.grad(digits.mlp_loss)(params, batch))[0]


def relative_error(size: int, draws: int, seed: int) -> lab.Results:
    """The root mean square distance from the full gradient, over that gradient's length."""
    (pixels, labels), params = digits.load(seed).training, jax.device_put(digits.mlp_init(seed))
    full, rng = np.asarray(gradient(params, (pixels, labels))), np.random.default_rng(seed)
    batches = (rng.choice(EXAMPLES, size, replace=False) for _ in range(draws))
    errors = [np.asarray(gradient(params, (pixels[rows], labels[rows]))) - full for rows in batches]
    return {"relative_error": np.sqrt(np.mean(np.square(errors)) / np.mean(full**2))}


def main(options: lab.Options) -> lab.Comparison:
    sizes, draws = options.pick([1, 4, 16, 64, 256, 1024, 2048], [1, 64, 2048]), options.pick(100, 40)
    found = {
        size: lab.sweep(f"size {size}", functools.partial(relative_error, size, draws), options.seeds())
        for size in sizes
    }
    params, (pixels, labels) = jax.device_put(digits.mlp_init(0)), digits.load(0).training
    calls = {
        str(size): functools.partial(gradient, params, jax.device_put((pixels[:size], labels[:size])))
        for size in sizes
    }
    for size, seconds in zip(sizes, take_turns(calls, draws).values(), strict=True):
        law = found[1]["relative_error"] / np.sqrt(size)
        # Drawing without replacement: a batch of all the data has no error.
        finite = law * np.sqrt((EXAMPLES - size) / (EXAMPLES - 1))
        found[size] |= {"1/√size": law, "corrected": finite, "µs": 1e6 * seconds}
        found[size]["µs_an_example"] = 1e6 * seconds / size
    lab.table("size", found, "relative_error", "1/√size", "corrected", "µs", "µs_an_example")

    def series(name: str) -> np.ndarray:
        return np.array(list(lab.column(found, name).values()))

    close = np.abs(np.mean(series("relative_error") / series("1/√size"), axis=1) - 1) < 0.1
    lab.answer(
        "Is the error within 10% of 1/√size up to a tenth of the data?", all(close[np.less(sizes, 250)])
    )
    lab.answer("And at every size?", all(close))

    figure, (errors, costs) = lab.panels("The error and the cost of a mini-batch gradient (MLP on digits)", 2)
    errors.loglog(sizes, np.median(series("1/√size"), axis=1), "k--", label="1/√size")
    errors.loglog(
        sizes, np.median(series("corrected"), axis=1), "k:", label="corrected for 2,500 examples in all"
    )
    measured = {"measured": series("relative_error").T}
    lab.bands(errors, sizes, measured, xlabel="batch size", ylabel="error / length of the full gradient")
    costs.loglog(sizes, series("µs"), "o-", label="a batch")
    costs.loglog(sizes, series("µs_an_example"), "o-", label="an example")
    costs.set(xlabel="batch size", ylabel="microseconds")
    costs.legend(fontsize="small")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

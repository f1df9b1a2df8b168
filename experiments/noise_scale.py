"""Does the gradient noise scale predict the batch size at which gains stop?"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import jaxconcepts as jc
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, Batch, PyTree

CATEGORICAL, HIDDEN, DRAWS = jc.likelihoods.categorical(), (32,), 4000


@functools.partial(jax.jit, static_argnames="size")
def descend(params: PyTree, data: Batch, seed: int, rates: Array, stops: Array, size: int) -> PyTree:
    """Plain descent on batches drawn with replacement: the weights and the loss at each rate and stop."""

    def step(rate: Array, index: Array, params: PyTree) -> PyTree:
        rows = jax.random.randint(jax.random.fold_in(jax.random.key(seed), index), size, 0, len(data[1]))
        gradient = jax.grad(digits.mlp_loss)(params, (data[0][rows], data[1][rows]))
        return optax.tree.add_scale(params, -rate, gradient)

    def stage(rate: Array, params: PyTree, span: PyTree) -> tuple[PyTree, PyTree]:
        params = jax.lax.fori_loop(*span, functools.partial(step, rate), params)
        return params, (params, digits.mlp_loss(params, data))

    spans = jnp.append(0, stops[:-1]), stops
    return jax.vmap(lambda rate: jax.lax.scan(functools.partial(stage, rate), params, spans)[1])(rates)


def steps_to(target: float, stops: np.ndarray, losses: np.ndarray) -> float:
    """When the loss first falls to the target, interpolated between stops."""
    after = np.argmax(losses <= target)
    if not losses[after] <= target:
        return np.inf
    return np.interp(target, losses[[after, after - 1]], stops[[after, after - 1]])


def mean_scale(scales: np.ndarray, steps: np.ndarray, size: int) -> float:
    """Weighted by progress, a step being worth `1 / (1 + scale / size)` of one without noise."""
    return np.sum(steps * size / (1 + size / scales)) / np.sum(steps / (1 + scales / size))


def critical_size(sizes: list[int], steps: np.ndarray) -> float:
    """The `B` of the best fit `steps = fewest·(1 + B / size)`. At that size a run takes twice the fewest."""

    def misfit(log_critical: float) -> float:
        return np.var(np.log(steps / (1 + np.exp(log_critical) / np.array(sizes))))

    return np.exp(optimize.minimize_scalar(misfit, bounds=(-5, 15)).x)


def run(options: lab.Options, targets: list[float], seed: int, size: int) -> lab.Results:
    """For each target loss, the steps at the best rate, and the noise scale along that run."""
    data, rng = digits.load(seed, options.pick(2500, 500)).training, np.random.default_rng(seed)
    rates = 2 ** np.linspace(-2.5, 1, options.pick(8, 4)) / (1 + 30 / size)
    last = options.pick(250, 40) * (1 + 60 / size)
    stops = np.append(0, np.geomspace(last / 100, last, options.pick(50, 20))).astype(np.int32)
    path, losses = jax.device_get(descend(digits.mlp_init(seed, HIDDEN), data, seed, rates, stops, size))

    @functools.cache
    def scale_at(rate: int, stop: int) -> float:
        # The population is the training set, so the estimate too draws from it with replacement.
        rows, params = rng.integers(len(data[1]), size=DRAWS), jax.tree.map(lambda own: own[rate, stop], path)
        return float(
            jc.gradients.noise_scale(digits.mlp, CATEGORICAL, params, (data[0][rows], data[1][rows]))
        )

    def reach(target: float) -> tuple[float, float, float]:
        steps = [steps_to(target, stops, own) for own in losses]
        rate = np.argmin(steps)
        scales = np.array([scale_at(rate, stop) for stop in np.flatnonzero(stops < steps[rate])])
        spans = np.diff(np.append(stops[: len(scales)], steps[rate]))
        return steps[rate], mean_scale(scales, spans, size), rate in (0, len(rates) - 1)

    return dict(
        zip(("steps", "noise_scale", "at_an_edge"), np.array(list(map(reach, targets))).T, strict=True)
    )


def main(options: lab.Options) -> lab.Comparison:
    sizes, targets = (
        options.pick([2, 8, 32, 128, 512], [2, 128]),
        options.pick([1.0, 0.5, 0.3, 0.2], [1.0, 0.5]),
    )
    runs = lab.sweep("descent", functools.partial(run, options, targets), options.seeds(3), sizes)
    found = {}
    for index, target in enumerate(targets):
        steps, scales = runs["steps"][..., index], runs["noise_scale"][..., index]
        critical = np.array([critical_size(sizes, own) for own in steps])
        found[target] = {"steps": steps, "noise_scale": scales, "critical_size": critical}
        found[target] |= {f"scale_at_{size}": own for size, own in zip(sizes, scales.T, strict=True)}
    lab.table("to a loss of", found, "critical_size", *(f"scale_at_{size}" for size in sizes))
    print(f"The best rate is at an end of its grid in {runs['at_an_edge'].mean():.0%} of the runs.")
    ratios = np.array([own["noise_scale"].mean(0) / own["critical_size"].mean() for own in found.values()])
    print(f"The noise scale is {ratios.min():.2f} to {ratios.max():.2f} times the critical size.")
    for factor in 2, 10:
        lab.answer(
            f"Is it always right within a factor of {factor}?", np.all(abs(np.log(ratios)) < np.log(factor))
        )

    figure, (costs, scales) = lab.panels("The critical batch size and the noise scale (MLP on digits)", 2)
    curves = {f"to a loss of {target}": own["steps"] for target, own in found.items()}
    lab.bands(
        costs, sizes, curves, xscale="log", yscale="log", xlabel="batch size", ylabel="steps at the best rate"
    )
    critical = np.array([np.median(own["critical_size"]) for own in found.values()])
    scales.plot(targets, critical, "k*--", label="critical batch size")
    curves = {f"noise scale, batches of {size}": runs["noise_scale"][:, i] for i, size in enumerate(sizes)}
    lab.bands(scales, targets, curves, yscale="log", xlabel="target loss", ylabel="examples")
    scales.invert_xaxis()
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

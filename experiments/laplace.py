"""Does a Laplace posterior calibrate a classifier as well as a temperature, and when is it refused?"""

import functools
from collections.abc import Callable

import jax

import jaxconcepts as jc
from experiments import _calibration as calibration
from experiments import _digits as digits
from experiments import _harness as lab
from experiments._digits import Array, PyTree


def cnn(params: PyTree, x: Array) -> Array:
    features = jax.nn.relu(digits.convolve(params[0], x, stride=3))
    return digits.mlp(params[1:], features.reshape(len(x), -1))


NETWORKS = {
    "MLP": (digits.mlp, [(196, 64), (64, 10)]),
    "CNN": (cnn, [(5, 5, 1, 8), (128, 24), (24, 10)]),
    "narrow MLP": (digits.mlp, [(196, 4), (4, 10)]),
}


def last_layer(params: PyTree) -> list[bool]:
    return [layer is params[-1] for layer in params]


@functools.partial(jax.jit, static_argnames=("model", "steps"))
def train(model: Callable[..., Array], params: PyTree, data: digits.Batch, seed: int, steps: int) -> PyTree:
    loss = functools.partial(jc.risk.nll, model, calibration.CATEGORICAL)
    return digits.fit(loss, params, data, seed, steps, rate=0.03, weight_decay=1e-4).params


def run(options: lab.Options, network: str, seed: int) -> lab.Comparison:
    (model, shapes), splits = NETWORKS[network], digits.load(seed)
    sizes = options.pick((2500, 300, 1500), (500, 100, 300))
    data = tuple((x[:size], y[:size]) for (x, y), size in zip(splits, sizes, strict=True))
    params = train(model, digits.initialize(seed, shapes), data[0], seed, options.pick(2000, 600))
    masks = options.pick({"all weights": None, "last layer": last_layer}, {"all weights": None})
    return calibration.compare(model, params, data, masks)


def main(options: lab.Options) -> dict[str, lab.Comparison]:
    found = {
        network: lab.sweep(network, functools.partial(run, options, network), options.seeds(3))
        for network in options.pick(list(NETWORKS), ["MLP"])
    }
    calibration.report(found)

    figure, panels = lab.panels("Laplace posteriors on digits, by uncertain weights and choice of prior", 3)
    for axes, (network, comparison) in zip(panels, found.items(), strict=False):
        calibration.reliability(axes, comparison, network)
        axes.get_legend().remove()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize="small")
    lab.save(figure, options, __file__)
    return found


if __name__ == "__main__":
    main(lab.command_line(__doc__))

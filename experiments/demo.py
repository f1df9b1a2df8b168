"""Learn to read handwritten digits with a small network, and plot how it went."""

import argparse
import functools
import itertools
import pathlib
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jaxconcepts as jc

WIDTHS = [64, 256, 128, 10]  # 8×8 pixels in, a logit for each digit out.
BATCH_SIZE, DROPOUT_RATE = 64, 0.2

Array = jax.Array
PyTree = Any
Batch = tuple[Array, Array]


# 1. Data are arrays with the examples along axis 0. A batch is (inputs, targets).
def load() -> tuple[Batch, Batch]:
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, labels, test_size=0.25, stratify=labels, random_state=0)
    train_pixels, held_out_pixels, train_labels, held_out_labels = map(jnp.asarray, parts)
    return (train_pixels, train_labels), (held_out_pixels, held_out_labels)


# 2. Parameters are any pytree. Batch norm's running statistics are not learnt by gradient, so they live
# apart, in the model's state.
def initialize(key: Array) -> tuple[PyTree, PyTree]:
    shapes = list(itertools.pairwise(WIDTHS))
    keys = jax.random.split(key, len(shapes))
    kernels = list(map(jax.nn.initializers.he_normal(), keys, shapes))
    norms, statistics = zip(*map(jc.layers.batch_norm_init, WIDTHS[1:-1]), strict=True)
    return {"kernels": kernels, "norms": norms, "bias": jnp.zeros(WIDTHS[-1])}, statistics


# 3. A network is a pure function. Its state, its randomness and its mode are all arguments.
def network(
    params: PyTree, x: Array, statistics: PyTree, key: Array, *, training: bool
) -> tuple[Array, PyTree]:
    updated = []
    for layer, running in enumerate(statistics):
        x = x @ params["kernels"][layer]
        x, running = jc.layers.batch_norm(x, params["norms"][layer], running, training=training)
        x = jc.layers.dropout(jax.random.fold_in(key, layer), jax.nn.relu(x), DROPOUT_RATE, training=training)
        updated.append(running)
    return x @ params["kernels"][-1] + params["bias"], tuple(updated)


# 4. A loss scores each example, and a risk makes one number of the scores.
def objective(params: PyTree, batch: Batch, statistics: PyTree, key: Array) -> tuple[Array, PyTree]:
    pixels, labels = batch
    logits, statistics = network(params, pixels, statistics, key, training=True)
    return jc.risk.empirical(jc.losses.softmax_cross_entropy(logits, labels)), statistics


@jax.jit
def evaluate(params: PyTree, batch: Batch, statistics: PyTree) -> tuple[Array, Array]:
    """The cross-entropy and the error rate, without dropout and with the running statistics."""
    pixels, labels = batch
    logits, _ = network(params, pixels, statistics, jax.random.key(0), training=False)
    mistakes = jc.losses.zero_one(logits.argmax(axis=-1), labels)
    return jc.risk.empirical(jc.losses.softmax_cross_entropy(logits, labels)), jc.risk.empirical(mistakes)


# 5. An optimizer is an optax transformation. This one decays only the kernels, and cuts its rate twice.
def momentum(epochs: int, steps_per_epoch: int) -> optax.GradientTransformation:
    rate = jc.optim.multi_step_schedule(0.1, [epochs // 2, 3 * epochs // 4], steps_per_epoch=steps_per_epoch)
    decayed = {"kernels": True, "norms": False, "bias": False}
    return jc.optim.gradient_descent(rate, momentum=0.9, weight_decay=5e-4, mask=decayed)


# 6. The natural gradient has no rate to choose. It needs the model and the likelihood behind the objective,
# and `fit` hands it the network with each step's own statistics and dropout key.
def logits_in_training(params: PyTree, x: Array, statistics: PyTree, key: Array) -> Array:
    return network(params, x, statistics, key, training=True)[0]


def natural_gradient(data: Batch) -> optax.GradientTransformation:
    key = jax.random.key(0)
    model = functools.partial(logits_in_training, statistics=initialize(key)[1], key=key)
    return jc.optim.natural_gradient(model, jc.likelihoods.categorical(), data)


class Curves(NamedTuple):
    """After each epoch: the steps, the seconds since the first (which compiles), and the held-out results."""

    steps: np.ndarray
    seconds: np.ndarray
    loss: np.ndarray
    error: np.ndarray


# 7. `fit` runs its steps in one compiled loop. A callback pauses it after each epoch, to look at the
# held-out data.
def train(
    name: str, key: Array, optimizer: optax.GradientTransformation, data: Batch, held_out: Batch, epochs: int
) -> Curves:
    initial_key, training_key = jax.random.split(key)
    params, statistics = initialize(initial_key)
    steps_per_epoch, rows = len(data[0]) // BATCH_SIZE, []

    def validate(so_far: jc.train.FitResult) -> None:
        loss, error = jax.device_get(evaluate(so_far.params, held_out, so_far.model_state))
        rows.append((so_far.position.step, time.perf_counter(), loss, error))
        bar.set_postfix(held_out_loss=f"{loss:.3f}", accuracy=f"{1 - error:.1%}", refresh=False)
        bar.update()

    with tqdm(desc=name, total=epochs, unit="epoch") as bar:
        jc.train.fit(
            objective,
            params,
            optimizer,
            data,
            steps=epochs * steps_per_epoch,
            batch_size=BATCH_SIZE,
            key=training_key,
            model_state=statistics,
            model_fn=logits_in_training,
            callback=validate,
            callback_every=steps_per_epoch,
        )
    steps, clock, loss, error = np.array(rows).T
    return Curves(steps, clock - clock[0], loss, error)


def plot(runs: dict[str, Curves], path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    losses, errors = figure.subplots(2, 2, sharex="col", sharey="row")
    for column, axis in enumerate(["steps", "seconds"]):
        for name, curves in runs.items():
            losses[column].plot(getattr(curves, axis), curves.loss, label=name)
            errors[column].plot(getattr(curves, axis), 100 * curves.error)
        errors[column].set(xlabel=axis, ylim=(0, None))
    losses[0].set(ylabel="held-out cross-entropy (nats)", ylim=(0, None))
    errors[0].set(ylabel="held-out error (%)")
    losses[0].legend()
    figure.suptitle("Handwritten digits: an MLP with batch norm and dropout")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the batches and dropout")
    parser.add_argument("--quick", action="store_true", help="train for 8 epochs, not 30")
    parser.add_argument("--out", type=pathlib.Path, default="results", help="the folder for the figure")
    args = parser.parse_args()

    data, held_out = load()
    epochs = 8 if args.quick else 30
    optimizers = {
        "momentum": momentum(epochs, len(data[0]) // BATCH_SIZE),
        "natural gradient": natural_gradient(data),
    }
    runs = {}
    for name, optimizer in optimizers.items():
        runs[name] = curves = train(name, jax.random.key(args.seed), optimizer, data, held_out, epochs)
        print(f"{name}: held-out cross-entropy {curves.loss[-1]:.4f}, accuracy {1 - curves.error[-1]:.2%}")
    plot(runs, args.out / "demo.png")
    print(f"saved {args.out / 'demo.png'}")


if __name__ == "__main__":
    main()

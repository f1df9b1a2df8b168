"""Learn to read handwritten digits with a small network, and plot how it went."""

import argparse
import functools
import itertools
import pathlib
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


class Curves(NamedTuple):
    """After each epoch: the steps so far, the mean batch loss, and the held-out loss and error rate."""

    steps: np.ndarray
    training_loss: np.ndarray
    held_out_loss: np.ndarray
    held_out_error: np.ndarray


# 6. `fit` runs its steps in one compiled loop. One call could do them all; resuming after each epoch gives
# the same run, with a pause to look at the held-out data.
def train(
    key: Array, optimizer: optax.GradientTransformation, data: Batch, held_out: Batch, epochs: int, steps: int
) -> Curves:
    initial_key, training_key = jax.random.split(key)
    params, statistics = initialize(initial_key)
    fit = functools.partial(jc.train.fit, objective, params, optimizer, data, model_state=statistics)

    result, rows = None, []
    for _ in (bar := tqdm(range(epochs), unit="epoch")):
        result = fit(steps=steps, batch_size=BATCH_SIZE, key=training_key, resume=result)
        loss, error = evaluate(result.params, held_out, result.model_state)
        rows.append((result.position.step, result.losses.mean(), loss, error))
        bar.set_postfix(held_out_loss=f"{loss:.3f}", accuracy=f"{1 - error:.1%}", refresh=False)
    return Curves(*np.array(rows).T)


def plot(curves: Curves, path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, errors = figure.subplots(1, 2)
    losses.semilogy(curves.steps, curves.training_loss, label="training batches, with dropout")
    losses.semilogy(curves.steps, curves.held_out_loss, label="held out")
    losses.set(xlabel="steps", ylabel="cross-entropy (nats)")
    losses.legend()
    errors.plot(curves.steps, 100 * curves.held_out_error, color="C1")
    errors.set(xlabel="steps", ylabel="held-out error (%)", ylim=(0, None))
    figure.suptitle("Handwritten digits: an MLP with batch norm and dropout")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the batches and dropout")
    parser.add_argument("--quick", action="store_true", help="train for 8 epochs, not 40")
    parser.add_argument("--out", type=pathlib.Path, default="results", help="the folder for the figure")
    args = parser.parse_args()

    data, held_out = load()
    epochs, steps = 8 if args.quick else 40, len(data[0]) // BATCH_SIZE
    curves = train(jax.random.key(args.seed), momentum(epochs, steps), data, held_out, epochs, steps)
    print(
        f"held-out cross-entropy {curves.held_out_loss[-1]:.4f}, accuracy {1 - curves.held_out_error[-1]:.2%}"
    )
    plot(curves, args.out / "demo.png")
    print(f"saved {args.out / 'demo.png'}")


if __name__ == "__main__":
    main()

"""How well a classifier knows when it is right: as trained, with a temperature and with a posterior."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from scipy import optimize, special

import jaxconcepts as jc
from experiments import _harness as lab
from experiments._digits import Array, Batch, PyTree

CATEGORICAL, BINS = jc.likelihoods.categorical(), 10
COLUMNS = "test_loss", "over_the_best_temperature's", "calibration_error", "prior_precision", "%_refused"


def log_loss(log_probabilities: np.ndarray, labels: np.ndarray) -> float:
    return -log_probabilities[np.arange(len(labels)), labels].mean()


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    def loss(temperature: float) -> float:
        return log_loss(special.log_softmax(logits / temperature, axis=1), labels)

    return optimize.minimize_scalar(loss, bounds=(0.1, 20)).x


def overconfidence(log_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Confidence minus accuracy, in points, for equal shares of the examples in order of confidence."""
    confidence, right = np.exp(log_probabilities.max(axis=1)), log_probabilities.argmax(axis=1) == labels
    gaps = (confidence - right)[np.argsort(confidence)]
    return 100 * np.array([part.mean() for part in np.array_split(gaps, BINS)])


def compare(
    model: Callable[..., Array], params: PyTree, data: tuple[Batch, Batch, Batch], masks: Mapping[str, Any]
) -> lab.Comparison:
    """The test scores of each way to predict, with two posteriors for each mask of uncertain weights."""
    training, validation, (inputs, labels) = data
    tuning, logits = (np.float64(jax.jit(model)(params, x)) for x in (validation[0], inputs))

    def tempered(temperature: float) -> np.ndarray:
        return special.log_softmax(logits / temperature, axis=1)

    # The yardstick is a hard one: this temperature has seen the test labels.
    lowest = log_loss(tempered(best_temperature(logits, labels)), labels)

    def judge(log_probabilities: np.ndarray) -> lab.Results:
        loss, gaps = log_loss(log_probabilities, labels), overconfidence(log_probabilities, labels)
        return {
            "test_loss": loss,
            "over_the_best_temperature's": loss / lowest,
            "overconfidence": gaps,
            "calibration_error": np.abs(gaps).mean(),
        }

    def judge_posterior(posterior: jc.inference.Laplace) -> lab.Results:
        probabilities = posterior.probabilities(jax.random.key(0), model, inputs)
        with np.errstate(divide="ignore"):
            return judge(np.log(np.float64(probabilities))) | {"prior_precision": posterior.prior_precision}

    found = {
        "as trained": judge(tempered(1)),
        "temperature": judge(tempered(best_temperature(tuning, validation[1]))),
    }
    for name, mask in masks.items():
        arguments = model, CATEGORICAL, params, training
        validated = jc.inference.posterior(*arguments, mask=mask, validation=validation)
        try:
            by_evidence, refused = jc.inference.posterior(*arguments, mask=mask), False
        except ValueError as error:
            if "validation must be given" not in str(error):
                raise
            # This is what the refusal has withheld.
            by_evidence, refused = jc.inference.laplace(validated.matrix, params), True
        found[f"{name}, validation"] = judge_posterior(validated)
        found[f"{name}, evidence"] = judge_posterior(by_evidence) | {"%_refused": 100.0 * refused}
    return found


def report(found: Mapping[str, lab.Comparison]) -> None:
    """Print a table for each network, and the verdicts on every run."""
    for network, comparison in found.items():
        rows = {name: dict.fromkeys(COLUMNS, "") | runs for name, runs in comparison.items()}
        lab.table(network, rows, *COLUMNS)

    def gather(prior: str, name: str) -> np.ndarray:
        rows = [runs for own in found.values() for label, runs in own.items() if label.endswith(prior)]
        return np.concatenate([runs[name] for runs in rows])

    ratios = gather("validation", "over_the_best_temperature's")
    errors, refused = gather("evidence", "calibration_error"), gather("evidence", "%_refused") > 0
    print(f"\nWith validation, {ratios.min():.3f} to {ratios.max():.3f} times the best temperature's loss.")
    for name, own in {"refused": errors[refused], "given": errors[~refused]}.items():
        if len(own):
            print(f"Without it, the {len(own)} {name} are {own.min():.1f} to {own.max():.1f} points off.")
    lab.answer("With validation, always within 15% of the best temperature?", ratios.max() <= 1.15)
    lab.answer("Without it, always refused or within 10 points of calibrated?", all(refused | (errors <= 10)))


def reliability(axes: Axes, comparison: lab.Comparison, title: str) -> None:
    axes.axhline(0, color="k", linestyle=":")
    lab.bands(
        axes,
        range(1, BINS + 1),
        lab.column(comparison, "overconfidence"),
        title=title,
        xlabel="tenth of the test digits, by confidence",
        ylabel="confidence − accuracy (points)",
    )

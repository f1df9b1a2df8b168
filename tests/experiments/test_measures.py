"""The experiments' yardsticks, on cases whose answers are known."""

import numpy as np
import pytest
from scipy import special, stats

from experiments import _calibration as calibration
from experiments import influence, noise_scale


def test_the_best_temperature_is_the_one_that_made_the_labels_and_is_calibrated():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 6, (50_000, 4))
    labels = np.argmax(logits / 3 + rng.gumbel(size=logits.shape), axis=1)
    assert calibration.best_temperature(logits, labels) == pytest.approx(3, rel=0.03)
    right, sharp = (calibration.overconfidence(special.log_softmax(logits / t, 1), labels) for t in (3, 1))
    assert np.abs(right).max() < 2 < sharp.min()


def test_the_datamodeling_score_is_spearmans_correlation_over_subsets():
    rng = np.random.default_rng(0)
    scores, margins = rng.normal(size=(3, 20)), rng.normal(size=(15, 3))
    subsets = np.stack([rng.permutation(20)[:10] for _ in margins])
    expected = [
        stats.spearmanr([scores[q, rows].sum() for rows in subsets], margins[:, q])[0] for q in range(3)
    ]
    np.testing.assert_allclose(influence.datamodeling_score(scores, subsets, margins), expected, atol=1e-12)


def test_the_critical_size_is_recovered_from_its_own_law():
    sizes = [2, 16, 512]
    assert noise_scale.critical_size(sizes, 70 * (1 + 40 / np.array(sizes))) == pytest.approx(40, rel=1e-3)


def test_the_mean_scale_counts_each_stretch_by_its_progress():
    # At a batch of 10, both stretches are worth five steps without noise.
    assert noise_scale.mean_scale(np.array([10.0, 90.0]), np.array([10, 50]), 10) == pytest.approx(50)


def test_a_target_is_reached_at_its_first_crossing_or_never():
    stops, losses = np.array([0, 10, 20, 30]), np.array([3.0, 1.0, 2.5, np.nan])
    assert noise_scale.steps_to(2.0, stops, losses) == 5
    assert noise_scale.steps_to(0.5, stops, losses) == np.inf

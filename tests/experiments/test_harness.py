"""The rules that make the experiments' comparisons fair."""

import numpy as np
import pytest
from scipy import stats

from experiments import _digits as digits
from experiments import _harness as lab


def test_tuning_reads_the_validation_error_alone_and_passes_over_nan():
    def run(setting, seed):
        return {"validation_error": {1: np.nan, 2: 5.0, 3: 9.0}[setting] + seed, "test_error": seed - setting}

    found = lab.tune("", run, [1, 2, 3], range(2))
    assert found["setting"] == 2
    np.testing.assert_array_equal(found["test_error"], [-2, -1])


def test_clearly_below_is_the_paired_t_test():
    pairs = np.random.default_rng(0).normal(size=(100, 2, 5)) + np.array([[0], [1]])
    expected = [stats.ttest_rel(a, b, alternative="less").pvalue < 0.05 for a, b in pairs]
    assert [lab.clearly_below(a, b) for a, b in pairs] == expected
    assert 0 < sum(expected) < 100


def test_no_seed_trains_or_tunes_on_a_test_digit():
    first, second = (
        [{row.tobytes() for row in pixels} for pixels, _ in digits.load(seed)] for seed in (0, 1)
    )
    assert first[2] == second[2]
    assert first[0] != second[0]
    assert len(set.union(*first)) == len(set.union(*second)) == 5000


def test_different_seed_options_share_no_repeat():
    assert not set(lab.Options(seed=0).seeds()) & set(lab.Options(seed=1).seeds())


def test_a_negative_seed_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["script", "--seed", "-1"])
    with pytest.raises(SystemExit):
        lab.command_line("")
    assert "--seed must be at least 0" in capsys.readouterr().err

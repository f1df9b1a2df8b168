"""Each experiment runs with `--quick`, saves its figure, and finds what theory or its full run finds."""

import importlib
import pathlib
import re

import numpy as np
import pytest

from experiments import __main__ as everything
from experiments import demo
from experiments._harness import column, command_line


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name):
        monkeypatch.setattr("sys.argv", [name, "--quick", "--out", str(tmp_path / "figures")])
        found = importlib.import_module(f"experiments.{name}").main(command_line(name))
        assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return found

    return run


def means(comparison, name):
    return {contender: np.mean(values) for contender, values in column(comparison, name).items()}


def test_running_everything_leaves_out_only_the_demo_the_downloads_and_the_peer():
    scripts = {path.stem for path in pathlib.Path(everything.__file__).parent.glob("[!_]*.py")}
    assert scripts - {"demo", "distilgpt2", "distilgpt2_influence", "resnet18", "influence_peer"} == {
        name for names in everything.GROUPS.values() for name in names
    }


@pytest.mark.usefixtures("third_party_broadcasting")
def test_the_demo_reads_digits_with_both_optimizers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", "--quick", "--out", str(tmp_path)])
    demo.main()
    accuracies = re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 96
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_every_kind_of_descent_reaches_the_minimum_and_noise_lengthens_the_path(run):
    found = run("descent_paths")
    for runs in found.values():
        np.testing.assert_allclose(runs["path"][:, -1], [[3, 4]] * 3, atol=1e-3)
    full, mini, single = means(found, "path_length").values()
    assert full < mini < single


def test_a_gradients_error_follows_the_finite_population_law(run):
    found = run("batch_size")
    for size in 64, 2048:
        assert found[size]["relative_error"].mean() == pytest.approx(
            found[size]["corrected"].mean(), rel=0.15
        )
    assert found[2048]["relative_error"].mean() < 0.6 * found[2048]["1/√size"].mean()


def test_single_samples_lose_per_step_and_win_per_example(run):
    full, per_step, per_example = means(run("stuck"), "loss").values()
    assert per_example < full < per_step


def test_at_equal_speeds_momentum_changes_little_and_a_schedule_slows_the_fit(run):
    found = run("momentum")
    assert max(means(found, "test_error").values()) < 15
    losses = means(found, "training_loss")
    assert losses["momentum"] == pytest.approx(losses["plain"], rel=0.5)
    assert losses["plain"] < losses["schedule"]


def test_momentum_helps_against_ill_conditioning_and_a_schedule_against_noise(run):
    full, noisy = (means(comparison, "excess_loss") for comparison in run("momentum_regression").values())
    assert full["momentum"] < full["plain"] / 1000
    assert noisy["schedule"] < noisy["plain"]


def test_batch_norm_survives_a_high_rate_and_small_weights(run):
    plain, normalized = run("batch_norm").values()
    assert normalized["highest_rate"] > plain["highest_rate"]
    assert normalized["worst_gain's_error"].max() < 20 < 80 < plain["worst_gain's_error"].min()


def test_dropout_and_l2_restrain_the_fit_with_and_without_batch_norm(run):
    losses = means(run("batch_norm_replaces"), "training_loss")
    for network in "plain", "batch norm":
        assert losses[f"{network}, alone"] < min(losses[f"{network}, dropout"], losses[f"{network}, L2"])


def test_response_norm_acts_but_moves_the_error_little(run):
    found = run("response_norm")
    errors, losses = means(found, "test_error"), means(found, "test_loss")
    assert losses["both"] != losses["batch norm"]
    assert abs(errors["both"] - errors["batch norm"]) < 2
    assert max(errors.values()) < 15


def test_batches_of_one_class_ruin_batch_norm_alone(run):
    errors = means(run("shuffling"), "test_error")
    assert errors["batch norm, sorted by class"] > 2 * errors["plain, sorted by class"]
    assert abs(errors["batch norm, shuffled once"] - errors["batch norm, reshuffled"]) < 2


def test_the_risks_meet_and_a_penalty_helps_on_few_samples(run):
    medians = {name: np.median(values, axis=0) for name, values in run("sample_size").items()}
    assert abs(medians["gap"][-1]) < 0.02 < 1 < medians["gap"][0]
    assert medians["expected"][-1] == pytest.approx(1 - 0.5177, abs=0.01)  # The data set's known R².
    assert medians["structural"][0] < 0.7 * medians["expected"][0]


def test_the_absolute_loss_resists_outliers_in_the_targets_only(run):
    found = run("outliers")
    clean, targets = means(found, "clean"), means(found, "10% targets")
    assert targets["absolute"] < 1.1 * clean["absolute"] < targets["squared"] / 1.3
    assert means(found, "10% targets and an input")["absolute"] > 1.2 * clean["absolute"]


def test_the_zero_one_loss_gives_descent_nothing_to_follow(run):
    found = run("zero_one")
    assert np.all(found["0-1, descent"]["distance_moved"] == 0)
    assert found["log, descent"]["test_error"].max() < 6


def test_huffman_codes_lie_within_a_bit_above_the_entropy(run):
    found = run("entropy")
    excess = found["Huffman code"] - found["entropy"]
    assert np.all((excess >= 0) & (excess < 1))
    assert 3 < found["entropy"].max() < np.log2(17)


def test_forward_kl_matches_moments_and_reverse_kl_can_pick_a_mode(run):
    forward, reverse = run("kl_asymmetry").values()
    np.testing.assert_allclose(forward["std"][:, -1], np.hypot(1, 5), rtol=0.01)
    on_a_mode = np.isclose(reverse["|mean|"][:, -1], 5, atol=0.01)
    assert on_a_mode.any()
    np.testing.assert_allclose(reverse["KL"][on_a_mode, -1], np.log(2), atol=1e-3)


def test_cross_entropy_and_kl_differ_by_the_entropy_and_end_at_the_same_weights(run):
    found = run("cross_entropy_and_kl")
    np.testing.assert_allclose(found["gap"], -0.91 * np.log(0.91) - 0.09 * np.log(0.01), atol=1e-5)
    assert found["distance"] < 1e-5


def test_temperature_changes_the_entropy_and_the_loss_but_no_prediction(run):
    found = run("temperature")
    entropy, losses = means(found, "entropy_in_bits"), means(found, "test_loss")
    assert entropy["coldest"] < entropy["as trained"] < entropy["hottest"] < np.log2(10)
    assert losses["tuned"] < losses["as trained"]
    assert len(set(means(found, "test_error").values())) == 1


def test_one_hot_codes_beat_integers(run):
    one_hot, integer = run("one_hot").values()
    assert 2 * one_hot["test_error"].max() < integer["test_error"].min()
    assert one_hot["sea_RMS_error"].max() < integer["sea_RMS_error"].min()


def test_the_scores_laws_hold_under_the_model_and_not_under_another(run):
    found = run("score")
    mean, model = means(found, "mean_score"), found["the model"]
    assert abs(mean["the model"]) < 0.03 < 0.3 < mean["another scale"]
    for name in "variance", "curvature":
        assert model[name].mean() == pytest.approx(model["closed_form"], rel=0.05)


def test_estimates_reach_the_bound_in_large_samples_only(run):
    found = run("cramer_rao")
    ratios = means(found, "variance_/_bound")
    assert ratios[944] == pytest.approx(1, abs=0.15)
    assert ratios[30] > 2
    assert found[944]["%_covered"].mean() == pytest.approx(95, abs=2)


def test_the_empirical_fisher_is_right_only_at_a_noisy_optimum(run):
    true, empirical = run("empirical_fisher").values()
    assert empirical["trace_at_the_optimum"] == pytest.approx(true["trace_at_the_optimum"], rel=0.5)
    assert 100 * empirical["at_a_perfect_fit"] < true["far_away"] < empirical["far_away"] / 100
    assert true["distances"][:, 1].max() < 1e-3 < empirical["distances"][:, 1].min()


def test_unit_balls_have_their_known_areas_and_corners_make_zeros(run):
    found = run("unit_balls")
    areas, sparse = means(found, "area"), means(found, "%_sparse")
    np.testing.assert_allclose(
        [areas[f"p = {p}"] for p in (0.5, 1, 2, "inf")], [2 / 3, 2, np.pi, 4], rtol=0.01
    )
    assert sparse["p = 0.5"] > sparse["p = 1"] > 40 > 1 > sparse["p = 2"]


def test_l1_and_the_elastic_net_reach_exact_zeros_and_l2_none(run):
    nonzero = column(run("sparsity"), "nonzero")
    assert np.all(nonzero["L2"] == 40)
    assert np.all(nonzero["L1"][:, -1] == 0)
    assert nonzero["L1"].sum() < nonzero["elastic net"].sum() < nonzero["L2"].sum()


def test_regularisers_help_against_random_labels(run):
    noisy = run("overfitting")["20% random labels"]
    errors = means(noisy, "test_error")
    assert noisy["none"]["training_error"].max() < 5
    assert max(errors["weight decay"], errors["dropout"]) < errors["none"]


def test_only_moving_windows_make_passes_differ(run):
    found = run("fractional_pooling")
    for name, runs in found.items():
        assert np.array_equal(runs["test_error"], runs["error_of_one_pass"]) == (name != "fractional")
        assert runs["test_error"].max() < 25


def test_ewc_keeps_the_first_task(run):
    found = run("ewc")
    first, overall = means(found, "first_task"), means(found, "test_error")
    assert first["EWC"] < first["no penalty"] - 5
    assert overall["EWC"] < overall["no penalty"]


def test_a_validated_posterior_is_calibrated_and_the_evidences_is_rightly_refused(run):
    trained, _, validated, by_evidence = run("laplace")["MLP"].values()
    assert validated["test_loss"].mean() < trained["test_loss"].mean()
    assert validated["over_the_best_temperature's"].mean() < 1.15
    assert np.all(by_evidence["%_refused"] == 100) and by_evidence["calibration_error"].min() > 10


def test_influence_predicts_retraining_and_finds_flipped_labels(run):
    found = run("influence")
    ekfac, products = means(found["retraining"], "datamodeling_score").values()
    assert ekfac > max(0.3, products)
    assert found["flips"]["self-influence"]["%_in_the_first_tenth"].mean() > 30  # Chance finds 10.


def test_the_noise_scale_grows_with_the_critical_batch_size_and_stays_near_it(run):
    early, late = run("noise_scale").values()
    for name in "noise_scale", "critical_size":
        assert early[name].mean() < late[name].mean()
    for found in early, late:
        assert 0.3 < found["noise_scale"].mean() / found["critical_size"].mean() < 3

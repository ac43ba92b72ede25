"""Paired figures and their intervals, over patients and over seeds."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, norm, ttest_rel
from sklearn.metrics import roc_auc_score

from ciffnet.evaluation import intervals
from ciffnet.evaluation.comparison import WITHIN, Comparison, with_intervals
from ciffnet.evaluation.metrics import mean_curve
from experiments.coverage import false_gains

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"patient_id": np.arange(2000), "label": np.arange(2000) % 2})
QUALITY = np.array([[0.6], [1.0], [1.5]])
CONTROLS = RNG.normal(size=2000) + QUALITY * ROWS["label"].to_numpy()
MODELS = CONTROLS + np.array([[0.1], [0.3], [0.2]]) * ROWS["label"].to_numpy()


def cohort(seed, patients=60, lesions=4, folds=3, share=0.2):
    rng, patient = np.random.default_rng(seed), np.repeat(np.arange(patients), lesions)
    label = (rng.random(len(patient)) < share).astype(int)
    rows = pd.DataFrame({"patient_id": patient, "fold": patient % folds, "label": label})
    return rows, rng.normal(label), rng


def wins(rows, scores):
    """For each positive (a row) and negative (a column): 1 if in order, a half if tied."""
    positive = rows["label"].to_numpy() == 1
    return (np.sign(scores[positive][:, None] - scores[~positive]) + 1) / 2


def by_pairs(rows, scores):
    fold, positive = rows["fold"].to_numpy(), rows["label"].to_numpy() == 1
    return wins(rows, scores)[fold[positive][:, None] == fold[~positive]].mean()


@pytest.mark.parametrize("seed", range(6))
def test_figures_equal_a_count_of_all_pairs(seed):
    rows, first, rng = cohort(seed)
    rows["fold"] = rng.choice([2, 7, 9], len(rows)) if seed % 2 else rows["fold"]  # These split patients.
    rows.loc[:3, ["fold", "label"]] = 11, 1  # This fold has no pair.
    scores = {"a": first.round(seed % 3) + rows["fold"].to_numpy(), "b": rng.normal(first).round(1)}
    compared = Comparison(rows, scores, 100)
    for name, values in scores.items():
        assert compared.figures(name)["auc"] == pytest.approx(roc_auc_score(rows["label"], values))
        assert compared.figures(name)[WITHIN] == pytest.approx(by_pairs(rows, values))
    expected = by_pairs(rows, scores["a"]) - by_pairs(rows, scores["b"])
    assert compared.gain("a", "b")["gain"] == pytest.approx(expected)


def test_intervals_equal_delongs_on_independent_images():
    rows, first, rng = cohort(0, patients=1500, lesions=1, folds=1)
    second = rng.normal(first, 0.7)

    def delong(pairs):
        variance = sum(pairs.mean(axis=axis).var(ddof=1) / pairs.shape[1 - axis] for axis in (0, 1))
        return norm.interval(0.95, pairs.mean(), np.sqrt(variance))

    compared = Comparison(rows, {"a": first, "b": second}, 2000)
    assert compared.figures("a")["auc_ci"] == pytest.approx(delong(wins(rows, first)), abs=0.003)
    expected = delong(wins(rows, first) - wins(rows, second))
    assert compared.gain("a", "b")["gain_ci"] == pytest.approx(expected, abs=0.001)


def test_copies_of_a_patients_images_do_not_narrow_an_interval():
    rows, scores, _ = cohort(0, patients=200, lesions=1)
    once, copied = (
        with_intervals(pd.concat([rows.assign(score=scores)] * copies), 200, 0) for copies in (2, 8)
    )
    assert copied["auc_ci"] == pytest.approx(once["auc_ci"])


def test_patients_are_resampled_within_their_fold():
    fold = np.arange(70) % 3
    stratum = intervals.strata(np.arange(70), fold)
    weights, in_blocks = (np.hstack(list(intervals.patient_weights(stratum, 500, 0, n))) for n in (500, 7))
    np.testing.assert_array_equal(weights, in_blocks)
    assert [set(weights[fold == k].sum(axis=0)) for k in range(3)] == [{24}, {23}, {23}]
    assert weights.mean(axis=1) == pytest.approx(np.ones(70), abs=0.2)


def test_leaving_one_patient_out_does_not_claim_certainty():
    rows, scores, _ = cohort(0, folds=60)
    rows["score"] = scores
    assert (
        with_intervals(rows, 200, 0)["auc_ci"] == with_intervals(rows.drop(columns="fold"), 200, 0)["auc_ci"]
    )


def test_a_share_of_independent_trials_gets_clopper_and_pearsons_interval():
    expected = binomtest(45, 50).proportion_ci()
    half_width = norm.ppf(0.975) * np.sqrt(0.9 * 0.1 / 50)
    assert intervals.share_interval(0.9, half_width, 50) == pytest.approx(list(expected))
    low, high = intervals.share_interval(1, 0, 10)
    assert 0.85 < low < 0.95 and high == 1


@pytest.mark.parametrize("rare", [0, 1])
@pytest.mark.parametrize("patients", [1, 2, 3, intervals.FEWEST_PATIENTS - 1])
def test_few_patients_of_a_class_give_no_interval(patients, rare):
    rows, scores, _ = cohort(0, folds=1)
    rows["label"] = np.where(rows["patient_id"] < patients, rare, 1 - rare)
    compared = Comparison(rows, {"a": scores, "b": -scores}, 100)
    expected = roc_auc_score(rows["label"], scores)
    assert compared.gain("a", "b") == {"gain": pytest.approx(2 * expected - 1), "gain_ci": None}
    assert compared.figures("a")["auc_ci"] is None


def aucs(scores):
    return np.array([roc_auc_score(ROWS["label"], own) for own in scores])


def test_a_gain_pairs_each_seed_with_its_own_control():
    compared = Comparison(ROWS, {"model": MODELS, "control": CONTROLS}, 200)
    assert compared.figures("model")["auc"] == pytest.approx(aucs(MODELS).mean())
    # The patients add next to nothing here, so the interval is that of a paired t test.
    expected = ttest_rel(aucs(MODELS), aucs(CONTROLS)).confidence_interval()
    assert compared.gain("model", "control")["gain_ci"] == pytest.approx(expected, abs=3e-4)
    assert np.ptp(compared.gain("model", "control", pair_seeds=False)["gain_ci"]) > 5 * np.ptp(expected)


def test_seeds_that_agree_add_nothing_to_an_interval():
    alone, thrice = (Comparison(ROWS, {"model": scores}, 200) for scores in (MODELS[0], MODELS[[0, 0, 0]]))
    assert thrice.figures("model")["auc_ci"] == pytest.approx(alone.figures("model")["auc_ci"])


def test_noisy_training_gives_false_gains_only_where_the_seeds_are_ignored():
    found = false_gains(seeds=3, noise=0.1, trials=150)
    assert found["patients and seeds"] <= 0.05 and found["patients alone"] > 0.3


def test_the_area_under_the_mean_curve_is_the_mean_auc_with_ties_too():
    coarse = MODELS.round()
    false, true = mean_curve(ROWS["label"], coarse)
    assert np.trapezoid(true / 1000, false / 1000) == pytest.approx(aucs(coarse).mean())

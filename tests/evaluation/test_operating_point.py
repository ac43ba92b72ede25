"""Thresholds, on coarse scores of which many lie just at the threshold."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_score, recall_score, roc_curve

from ciffnet.evaluation.calibration import Calibration
from ciffnet.evaluation.metrics import at_half
from ciffnet.evaluation.operating_point import Decisions, threshold_metrics


@pytest.fixture
def rows():
    rng, patient = np.random.default_rng(0), np.arange(300) // 3
    label = (rng.random(300) < 0.3).astype(int)
    score = (rng.integers(0, 7, 300) + 4 * label) / 10
    return pd.DataFrame({"patient_id": patient, "fold": patient % 3, "label": label, "score": score})


def shares_of(labels, flagged):
    return {
        "sensitivity": recall_score(labels, flagged),
        "specificity": recall_score(labels, flagged, pos_label=0),
        "ppv": precision_score(labels, flagged),
        "npv": precision_score(labels, flagged, pos_label=0),
    }


@pytest.mark.parametrize("wanted", [0.5, 0.8, 1.0])
def test_each_fold_is_flagged_from_the_point_of_the_others_roc_curve_that_is_sensitive_enough(rows, wanted):
    thresholds = []
    for fold in range(3):
        others = rows[rows["fold"] != fold]
        _, sensitivities, cuts = roc_curve(others["label"], others["score"], drop_intermediate=False)
        thresholds.append(cuts[sensitivities >= wanted][0])
    found = Decisions.cross_fitted(rows, wanted).at_sensitivity(rows, 100, 0)
    expected = shares_of(rows["label"], rows["score"] >= np.take(thresholds, rows["fold"]))
    assert found["thresholds"] == thresholds
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_score_that_equals_a_given_threshold_is_flagged(rows):
    expected = shares_of(rows["label"], rows["score"] > 0.45)
    given = Decisions.calibrated(rows, Calibration(1, 0, 0.3, 0.9, threshold=0.5, positives=90))
    for found in at_half(rows), given.at_sensitivity(rows, 100, 0):
        for name in ("sensitivity", "specificity"):
            assert found[name] == pytest.approx(expected[name])


def test_threshold_metrics_are_the_tables_shares_with_binomial_intervals_that_widen_for_clustered_lesions():
    cells = {(1, True): 40, (1, False): 10, (0, True): 160, (0, False): 790}
    label, flagged = np.repeat(list(cells), list(cells.values()), axis=0).T
    rows = pd.DataFrame({"label": label, "patient_id": np.arange(1000)})
    found = threshold_metrics(rows, flagged == 1, 2000, 0)
    for name, counts in {
        "sensitivity": (40, 50),
        "specificity": (790, 950),
        "ppv": (40, 200),
        "npv": (790, 800),
    }.items():
        assert found[name] == counts[0] / counts[1]
        assert found[f"{name}_ci"] == pytest.approx(binomtest(*counts).proportion_ci(), abs=0.012)
    assert found["flagged_per_positive"] == 5
    clustered = threshold_metrics(rows.assign(patient_id=rows.index // 5), flagged == 1, 2000, 0)
    assert np.ptp(clustered["sensitivity_ci"]) > 1.8 * np.ptp(found["sensitivity_ci"])

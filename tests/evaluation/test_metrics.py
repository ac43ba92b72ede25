"""Metrics against scikit-learn and worked cases."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from ciffnet.evaluation.calibration import in_bins
from ciffnet.evaluation.metrics import Ranking, at_half, auc, within_patient
from ciffnet.evaluation.operating_point import Decisions


@pytest.mark.parametrize("seed", range(20))
def test_ranking_measures_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(200) < rng.integers(10, 100)
    scores, weights = (rng.normal(labels) * 2).round(seed % 3), rng.integers(0, 4, 200)
    # ISIC 2024's score: the area under 20% false positives with the classes swapped, less McClish's scaling.
    scaled = roc_auc_score(~labels, -scores, sample_weight=weights, max_fpr=0.2)
    assert Ranking(labels.repeat(weights), scores.repeat(weights)).measure() == pytest.approx(
        {
            "auc": roc_auc_score(labels, scores, sample_weight=weights),
            "average_precision": average_precision_score(labels, scores, sample_weight=weights),
            "pauc": 0.02 + 0.36 * (scaled - 0.5),
        }
    )


def test_worked_cases():
    assert Ranking([0, 0, 1], [1e-9, 2e-9, 3e-9]).measure() == pytest.approx(
        {"auc": 1, "average_precision": 1, "pauc": 0.2}
    )
    assert Ranking([0, 0, 0, 1], [1, 1, 1, 1]).measure() == pytest.approx(
        {"auc": 0.5, "average_precision": 0.25, "pauc": 0.02}
    )
    assert auc([0, 0], [0.1, 0.2]) is None


ROWS = pd.DataFrame(
    {
        "image_name": list("abcdefgh"),
        "patient_id": list("ppppqqqq"),
        "fold": [0, 0, 0, 0, 1, 1, 1, 1],
        "label": [1, 1, 0, 0, 1, 1, 0, 0],
        "score": [0.9, 0.6, 0.6, 0.1, 0.7, 0.3, 0.4, 0.2],
        "count": 4,
    }
)


def test_a_threshold_comes_from_the_other_patients():
    found = Decisions.cross_fitted(ROWS, 1.0).at_sensitivity(ROWS, 1000, 0)
    assert found["thresholds"] == [0.3, 0.6]
    assert (found["sensitivity"], found["specificity"]) == (0.75, 0.75)
    assert at_half(ROWS) == {"accuracy": 0.75, "sensitivity": 0.75, "specificity": 0.75}


def test_ranks_within_a_patient_and_calibration():
    found = within_patient(ROWS)
    assert [one["rank"] for one in found["ranks"]] == [1, 3, 1, 3]
    assert (found["first"], found["first_by_chance"]) == (0.5, 0.25)
    calibration = in_bins(ROWS, ROWS["score"])
    assert calibration["brier"] == pytest.approx(brier_score_loss(ROWS["label"], ROWS["score"]))
    assert calibration["ece"] == pytest.approx((0.1 + 0.2 + 0.7 + 0.4 + 2 * 0.1 + 0.3 + 0.1) / 8)

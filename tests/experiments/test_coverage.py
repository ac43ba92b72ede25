import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from ciffnet.evaluation.intervals import FEWEST_PATIENTS
from experiments import coverage


def test_the_truth_is_that_of_a_large_sample():
    labels = np.arange(200_000) < 20_000
    scores = np.random.default_rng(0).normal(labels * coverage.separation(0.9))
    truth = coverage.truth(0.9, 0.1)
    assert truth["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=0.003)
    assert truth["average_precision"] == pytest.approx(average_precision_score(labels, scores), abs=0.006)
    scaled = roc_auc_score(~labels, -scores, max_fpr=0.2)
    assert truth["pauc"] == pytest.approx(0.02 + 0.36 * (scaled - 0.5), abs=0.002)


def test_intervals_hold_the_truth_with_several_images_of_each_lesion():
    found = coverage.several_images(80, 40)
    assert found["with lesion ids"] >= 0.9 and found["without"] < 0.8


def test_intervals_hold_the_truth_at_the_fewest_patients_that_get_one():
    for found in coverage.simulate(FEWEST_PATIENTS, 150).values():
        assert min(found.values()) >= 0.9

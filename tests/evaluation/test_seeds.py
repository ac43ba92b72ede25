import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel
from sklearn.metrics import roc_auc_score

from ciffnet.evaluation.comparison import Comparison
from ciffnet.evaluation.metrics import mean_curve
from experiments.coverage import false_gains

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"patient_id": np.arange(2000), "label": np.arange(2000) % 2})
QUALITY = np.array([[0.6], [1.0], [1.5]])
CONTROLS = RNG.normal(size=2000) + QUALITY * ROWS["label"].to_numpy()
MODELS = CONTROLS + np.array([[0.1], [0.3], [0.2]]) * ROWS["label"].to_numpy()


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

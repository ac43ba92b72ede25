import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn.calibration import _sigmoid_calibration

from ciffnet.evaluation import risk
from ciffnet.evaluation.risk import Calibration


def cohort(size, prevalence, seed=0):
    """Scores from a model that was trained as if half of the lesions were positive, and is overconfident."""
    rng = np.random.default_rng(seed)
    label = (rng.random(size) < prevalence).astype(int)
    x = rng.normal(1.5 * label - 0.75)
    rows = pd.DataFrame({"label": label, "score": expit(3 * x), "patient_id": np.arange(size)})
    return rows.assign(fold=rows.index % 5, truth=expit(1.5 * x + logit(prevalence)))


def test_calibration_is_platts_and_finds_the_true_risks_at_any_prevalence():
    rows, elsewhere = cohort(40_000, 0.02), cohort(1000, 0.3, seed=1)
    fitted = Calibration.fit(rows, 0.9)
    slope, intercept = _sigmoid_calibration(logit(rows["score"].to_numpy()), rows["label"].to_numpy())
    assert fitted[:2] == pytest.approx((-slope, -intercept), abs=1e-3)
    np.testing.assert_allclose(fitted.at(0.3).risk(elsewhere["score"]), elsewhere["truth"], atol=0.03)
    found = rows["score"][rows["label"] == 1]
    assert (found >= fitted.threshold).mean() >= 0.9 > (found > fitted.threshold).mean()


def test_a_folds_risks_ignore_its_own_labels_and_never_fall_with_the_score():
    rows = cohort(500, 0.1)
    own = rows["fold"] == 0
    flipped = rows.assign(label=rows["label"].mask(own, 1 - rows["label"]))
    np.testing.assert_array_equal(risk.cross_fitted(rows)[own], risk.cross_fitted(flipped)[own])
    assert Calibration.fit(rows.assign(score=1 - rows["score"]), 0.9).slope > 0
    assert np.isfinite(Calibration.fit(rows.assign(score=rows["label"]), 0.9)[:2]).all()
    assert Calibration.fit(rows.assign(label=0), 0.9) is None


def test_calls_are_the_tables_shares_with_binomial_intervals_that_widen_for_clustered_lesions():
    cells = {(1, True): 40, (1, False): 10, (0, True): 160, (0, False): 790}
    label, flagged = np.repeat(list(cells), list(cells.values()), axis=0).T
    rows = pd.DataFrame({"label": label, "patient_id": np.arange(1000)})
    found = risk.calls(rows, flagged == 1, 2000, 0)
    for name, counts in {
        "sensitivity": (40, 50),
        "specificity": (790, 950),
        "ppv": (40, 200),
        "npv": (790, 800),
    }.items():
        assert found[name] == counts[0] / counts[1]
        assert found[f"{name}_ci"] == pytest.approx(binomtest(*counts).proportion_ci(), abs=0.012)
    assert found["flagged_per_positive"] == 5
    clustered = risk.calls(rows.assign(patient_id=rows.index // 5), flagged == 1, 2000, 0)
    assert np.ptp(clustered["sensitivity_ci"]) > 1.8 * np.ptp(found["sensitivity_ci"])


def test_net_benefit_by_hand():
    curve = risk.decision_curve(np.array([1, 1, 0, 0, 0]), np.array([0.8, 0.1, 0.5, 0.3, 0.1]))
    point = next(one for one in curve if one["risk"] == pytest.approx(0.45))
    assert (point["model"], point["all"]) == pytest.approx(((1 - 0.45 / 0.55) / 5, (2 - 3 * 0.45 / 0.55) / 5))

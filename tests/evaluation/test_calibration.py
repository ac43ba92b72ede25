"""Calibration against statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import brier_score_loss

from ciffnet.evaluation import calibration
from ciffnet.evaluation.calibration import Calibration


@pytest.fixture
def rows():
    """Risks that are too extreme and too high, of patients who differ in more than their risks tell."""
    rng, patient = np.random.default_rng(0), np.arange(3000) // 10
    truth = rng.normal(-2, 1, 3000)
    label = rng.random(3000) < expit(truth + rng.normal(size=300)[patient])
    return pd.DataFrame({"patient_id": patient, "label": label.astype(int), "risk": expit(1.5 * truth + 2)})


def test_slope_and_intercept_are_statsmodels_with_its_clustered_intervals(rows):
    found = calibration.slope_and_intercept(rows, rows["risk"], 4000, 0)
    logits, clustered = logit(rows["risk"].to_numpy()), {"groups": rows["patient_id"]}
    models = {
        "calibration_slope": sm.GLM(rows["label"], sm.add_constant(logits), sm.families.Binomial()),
        "calibration_intercept": sm.GLM(rows["label"], np.ones(3000), sm.families.Binomial(), offset=logits),
    }
    for name, model in models.items():
        fitted = model.fit(cov_type="cluster", cov_kwds=clustered)
        assert found[name] == pytest.approx(fitted.params.iloc[-1], abs=1e-5)
        assert found[f"{name}_ci"] == pytest.approx(fitted.conf_int().iloc[-1].tolist(), abs=0.008)
    assert found["calibration_slope_ci"][1] < 1 and found["calibration_intercept_ci"][1] < 0


def test_risks_that_part_the_classes_or_never_vary_have_no_slope(rows):
    for risks in 0.2 + 0.6 * rows["label"], np.full(len(rows), 0.1):
        found = calibration.slope_and_intercept(rows, risks, 100, 0)
        assert found["calibration_slope"] is found["calibration_slope_ci"] is None
    assert found["calibration_intercept"] == pytest.approx(logit(rows["label"].mean()) - logit(0.1), abs=1e-5)
    one_class = calibration.slope_and_intercept(rows.assign(label=0), rows["risk"], 100, 0)
    assert set(one_class.values()) == {None}


def test_seeds_brier_score_is_their_mean_and_not_their_ensembles(rows):
    seeds = np.array([rows["risk"], rows["risk"] ** 2])
    found = calibration.in_bins(rows, seeds)
    assert found["brier"] == pytest.approx(np.mean([brier_score_loss(rows["label"], own) for own in seeds]))
    assert [one["images"] for one in found["bins"]] == [300] * 10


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
    np.testing.assert_array_equal(
        calibration.cross_fitted_risks(rows)[own], calibration.cross_fitted_risks(flipped)[own]
    )
    assert Calibration.fit(rows.assign(score=1 - rows["score"]), 0.9).slope > 0
    assert np.isfinite(Calibration.fit(rows.assign(score=rows["label"]), 0.9)[:2]).all()
    assert Calibration.fit(rows.assign(label=0), 0.9) is None


def test_net_benefit_by_hand():
    curve = calibration.decision_curve(np.array([1, 1, 0, 0, 0]), np.array([0.8, 0.1, 0.5, 0.3, 0.1]))
    point = next(one for one in curve if one["risk"] == pytest.approx(0.45))
    assert (point["model"], point["all"]) == pytest.approx(((1 - 0.45 / 0.55) / 5, (2 - 3 * 0.45 / 0.55) / 5))

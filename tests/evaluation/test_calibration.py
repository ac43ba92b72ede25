import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn.metrics import brier_score_loss

from ciffnet.evaluation import calibration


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

"""The verdict on simulated scores. `python -m experiments.verdicts` checks it on trained models."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ciffnet import api
from ciffnet.evaluation import controls
from experiments.false_verdicts import USELESS


def simulated(seed, count_matters):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2, 4, 20], 400)
    rows = pd.DataFrame({"patient_id": np.repeat(np.arange(400), sizes), "count": np.repeat(sizes, sizes)})
    label = rng.random(len(rows)) < (1 / rows["count"] if count_matters else 0.12)
    rows = rows.assign(label=label.astype(int), fold=rows["patient_id"] % 5, sex="male", site="", age=np.nan)
    return rows, rng, rng.normal(rows["label"])


def judged(rows, model, alone, **others):
    scores = {"model": model, "no_context": alone, "swapped": alone, "phase_1": alone} | others
    scores = {name: np.asarray(values) for name, values in scores.items()}
    compared = controls.compare(
        rows, scores | controls.plus_metadata(rows, scores["model"], scores["no_context"]), 200, 0
    )
    return compared, controls.verdict(compared, True)


@pytest.mark.parametrize("answer", ["helps", "no evidence", "count", "hurts"])
def test_verdict(answer):
    rows, rng, alone = simulated(0, answer == "count")
    noise = rng.normal(size=len(rows))
    added = {
        "helps": noise + rows["label"],
        "no evidence": noise / 50,
        "count": -np.log(rows["count"]),
        "hurts": 2 * noise,
    }
    assert judged(rows, alone + added[answer], alone)[1]["answer"] == answer


@pytest.mark.parametrize(
    ("level_with", "words"), [("swapped", "another patient's lesions"), ("phase_1", "phase 1")]
)
def test_beating_the_control_is_not_enough(level_with, words):
    rows, rng, alone = simulated(0, False)
    model = alone + rng.normal(rows["label"])
    compared, verdict = judged(rows, model, alone, **{level_with: model + rng.normal(0, 0.01, len(rows))})
    assert compared["no_context"]["gain_ci"][0] > 0 and compared["no_context_plus_metadata"]["gain_ci"][0] > 0
    assert verdict["answer"] == "no evidence" and words in verdict["sentence"].split(". ")[1]


def test_patients_dealt_at_random_do_not_get_helps_for_the_context_layers_capacity(tmp_path):
    table, features = USELESS["positives more spread"](0)
    records = api.prepare(features=features, table=table, out=tmp_path / "records", folds=2)
    result = api.evaluate(api.train(records.path, tmp_path / "run", controls=True).path, resamples=200)
    assert result["controls"]["no_context"]["gain_ci"][0] > 0 and result["verdict"]["answer"] == "no evidence"


def test_context_is_not_denied_because_count_helps_more():
    rows, rng, alone = simulated(0, True)
    compared, verdict = judged(rows, alone + 0.25 * rng.normal(rows["label"]), alone)
    assert compared["model"]["auc"] < compared["no_context_plus_metadata"]["auc"]
    assert verdict["answer"] == "helps"


def recalibrated(rows, scores, rng):
    """The scores under another increasing function in each fold."""
    functions = [np.exp, expit, np.cbrt, np.sinh, lambda x: x**3]
    changed = scores.copy()
    for fold, choice in enumerate(rng.permutation(5)):
        own = rows["fold"] == fold
        changed[own] = rng.uniform(0.1, 5) * functions[choice](scores[own]) + rng.normal(0, 3)
    return changed


@pytest.mark.parametrize("seed", range(2))
def test_no_folds_calibration_changes_the_verdict(seed):
    rows, rng, alone = simulated(seed, seed % 2)
    alone = alone.round(1 + seed)
    model = (alone + 0.2 * rng.normal(seed * rows["label"])).round(1 + seed)
    before = judged(rows, model, alone)
    after = judged(rows, recalibrated(rows, model, rng), recalibrated(rows, alone, rng))
    assert after[1] == before[1] and after[0]["model"]["auc"] != before[0]["model"]["auc"]
    compared, verdict = judged(rows, recalibrated(rows, alone, rng), alone)
    assert compared["no_context"]["gain_ci"] == compared["no_context_plus_metadata"]["gain_ci"] == [0, 0]
    assert verdict["answer"] == "no evidence" and "rank the lesions identically" in verdict["sentence"]


def test_no_evidence_comes_with_the_smallest_gain_that_could_have_shown():
    plain, informed = {"gain": 0.01, "gain_ci": [-0.01, 0.03]}, {"gain": 0.0, "gain_ci": [-0.035, 0.035]}
    verdict = controls.verdict(
        dict.fromkeys(["no_context", "swapped", "phase_1"], plain) | {"no_context_plus_metadata": informed},
        True,
    )
    assert (verdict["answer"], verdict["smallest_gain"]) == ("no evidence", 0.035)
    assert "0.035" in verdict["sentence"].split(". ")[-1]


def test_three_positive_patients_get_no_verdict():
    rows, rng, alone = simulated(0, False)
    rows["label"] = (rows["patient_id"] < 3).astype(int)
    verdict = judged(rows, rows["label"].to_numpy() + alone / 100, alone)[1]
    assert verdict["answer"] == "untested" and "even 90% of the time" in verdict["sentence"]


def test_the_metadata_control_never_sees_its_own_folds_labels():
    rows, _, alone = simulated(0, True)
    own = rows["fold"] == 0
    flipped = rows.assign(label=rows["label"].mask(own, 1 - rows["label"]))
    before, after = (controls.with_metadata(one, expit(alone)) for one in (rows, flipped))
    np.testing.assert_array_equal(before[own], after[own])
    assert not np.allclose(before[~own], after[~own])

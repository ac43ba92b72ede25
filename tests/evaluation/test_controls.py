"""The verdict on simulated scores. `python -m experiments.verdicts` checks it on trained models."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ciffnet.evaluation import controls


def simulated(seed, count_matters):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2, 4, 20], 400)
    rows = pd.DataFrame({"patient_id": np.repeat(np.arange(400), sizes), "count": np.repeat(sizes, sizes)})
    label = rng.random(len(rows)) < (1 / rows["count"] if count_matters else 0.12)
    rows = rows.assign(label=label.astype(int), fold=rows["patient_id"] % 5, sex="male", site="", age=np.nan)
    return rows, rng, rng.normal(rows["label"])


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
    scores = {"model": alone + added[answer], "no_context": alone}
    scores["no_context_plus_metadata"] = controls.with_metadata(rows, expit(alone))
    assert controls.verdict(controls.compare(rows, scores, 300, 0), True)["answer"] == answer


def test_the_metadata_control_never_sees_its_own_folds_labels():
    rows, _, alone = simulated(0, True)
    own = rows["fold"] == 0
    flipped = rows.assign(label=rows["label"].mask(own, 1 - rows["label"]))
    before, after = (controls.with_metadata(one, expit(alone)) for one in (rows, flipped))
    np.testing.assert_array_equal(before[own], after[own])
    assert not np.allclose(before[~own], after[~own])

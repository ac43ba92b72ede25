import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from ciffnet import api
from tests.making import make_records, odd_vectors


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return make_records(tmp_path_factory.mktemp("clinic"), 12, seed=5, prefix="CLINIC")


def test_no_epochs_give_the_old_scores_and_the_new_run_needs_the_old_no_longer(trained, clinic, tmp_path):
    parent = shutil.copytree(trained.path, tmp_path / "parent")
    before = api.predict(parent, records=clinic.path, fold=0).set_index("image_name")["target"]
    run = api.train(
        clinic.path, tmp_path / "run", fine_tune=parent, epochs=(0, 0, 0), fold=1, monitor="inner"
    )
    held_out = run.predictions(3)  # The parent's fold 0 has gone further than its fold 1.
    np.testing.assert_allclose(held_out["target"], before[held_out["image_name"]], atol=1e-5)
    assert run.config.learning_rates == (1e-4, 1e-4, 1e-4) and run.config.width == 16
    shutil.rmtree(parent)
    after = api.train(run=run.path, epochs=(1, 1, 1), fold=1).predictions(3)
    moves = logit(after["target"]) - logit(held_out["target"])  # All may move alike, to the new prevalence.
    assert 1e-4 < np.abs(moves - moves.mean()).max() < 1
    with pytest.raises(api.InputError, match="trained on all the patients.*the run that it fine-tunes"):
        api.evaluate(run.path, test=trained.find(trained.description.records).path)


def test_each_fold_starts_from_a_model_that_never_saw_its_patients(trained, cohort, tmp_path, capsys):
    table = trained.images.assign(fold=1 - trained.images["fold"])
    api.prepare(cohort / "images", table, tmp_path / "swapped", size=32)
    api.train(tmp_path / "swapped", tmp_path / "run", fine_tune=trained.path, epochs=(0, 0, 0), phase=1)
    said = capsys.readouterr().err
    assert "Fold 0 starts from phase 2 of fold 1" in said and "Fold 1 starts from phase 3 of fold 0" in said
    api.prepare(cohort / "images", cohort / "table.csv", tmp_path / "mixed", size=32, folds=3)
    with pytest.raises(
        api.InputError,
        match=f"has seen some of the patients that fold 0.*They are: .*{table['patient_id'][0]}",
    ):
        api.train(tmp_path / "mixed", tmp_path / "refused", fine_tune=trained.path)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 8}, "width = 16, not 8"),
        ({"controls": True}, "fair control"),
        ({"init_from": "."}, "no run"),
    ],
)
def test_what_cannot_be_done_is_refused_first(trained, clinic, tmp_path, arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.train(clinic.path, tmp_path / "run", fine_tune=trained.path, **arguments)
    assert not (tmp_path / "run").exists()


def test_a_short_fine_tuning_keeps_the_fusion_and_a_test_leaves_known_patients_out(tmp_path):
    table, vectors = odd_vectors(260, 8)
    parts = {
        "old": table["patient_id"] < 200,
        "new": table["patient_id"] >= 200,
        "both": table["patient_id"] >= 190,
    }
    for name, own in parts.items():
        api.prepare(features=vectors[own], table=table[own], out=tmp_path / name, folds=2)
    parent = api.train(tmp_path / "old", tmp_path / "parent", epochs=(0, 6, 0), controls=True)
    result = api.evaluate(parent.path, test=tmp_path / "both", resamples=100)
    scores = api.predict(parent.path, records=tmp_path / "new", details=True)
    labels = table["target"][parts["new"]].to_numpy()
    assert result["seen_in_training"] == parts["both"].sum() - parts["new"].sum() > 0
    assert (
        result["auc"] == pytest.approx(roc_auc_score(labels, scores["target"]), abs=1e-3)
        and result["auc"] > 0.9
    )
    assert result["at_sensitivity"]["sensitivity"] == scores["flagged"][labels == 1].mean()
    assert result["risk"]["brier"] == pytest.approx(np.mean((scores["risk"] - labels) ** 2), abs=1e-5)
    assert result["verdict"]["answer"] == "helps" and result["cohorts"]["test"]["prevalence"] == labels.mean()
    tuned = api.train(tmp_path / "new", tmp_path / "run", fine_tune=parent.path, epochs=(0, 1, 0))
    assert pd.Series([tuned.summary(fold, 3)["auc"] for fold in (0, 1)]).mean() > result["auc"] - 0.03

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data.splits import make_split
from ciffnet.models.backbones import fetch_backbone
from ciffnet.runs.networks import load_network, starting_backbone
from tests.making import ENGINE, SMALL, make_records
from tfrecords_tools.records import Records


def values(layer, moving):
    return np.concatenate([v.numpy().ravel() for v in layer.weights if v.name.startswith("moving") == moving])


def test_each_phase_leaves_its_files_and_traces_once(trained):
    held_out = trained.images.query("fold == 0")
    for phase in (1, 2, 3):
        files = {path.name for path in trained.phase(0, phase).iterdir()}
        assert files >= {"weights.npz", "history.csv", "curves.png", "predictions.csv"}
        scored = trained.predictions(phase).query("fold == 0")
        assert scored["image_name"].tolist() == held_out["image_name"].tolist()
        assert trained.summary(0, phase)["auc"] == pytest.approx(
            roc_auc_score(held_out["target"], scored["target"])
        )
        assert trained.history(0, phase)["traces"].tolist() == [1, 1]
        assert trained.summary(0, phase)["engine"] == ENGINE


def test_frozen_weights_stay_frozen_and_the_extractors_diverge_in_phase_3(trained):
    first, third = (load_network(trained, 0, phase) for phase in (1, 3))
    before = first.layers["backbone"]
    stored = [{key.partition("/")[0] for key in trained.phase_weights(0, phase)} for phase in (1, 2)]
    assert stored[0] == {"backbone", "mksa", "classifier"} and stored[0].isdisjoint(stored[1])
    for name in ("backbone", "context_backbone"):
        np.testing.assert_array_equal(values(third.layers[name], True), values(before, True))
        assert (values(third.layers[name], False) != values(before, False)).mean() > 0.5
    assert (
        values(third.layers["backbone"], False) != values(third.layers["context_backbone"], False)
    ).mean() > 0.5
    # Training's own predictions show that it, too, had phase 1's extractor throughout phase 2.
    scores = api.predict(
        trained.path, records=trained.find(trained.description.records).path, fold=0, phase=2
    )
    both = trained.predictions(2).query("fold == 0").merge(scores, on="image_name")
    np.testing.assert_allclose(both["target_x"], both["target_y"], atol=1e-5)


def test_phase_2_begins_where_phase_1_ended_and_the_warm_up_holds_the_backbone(cohort, tmp_path):
    recipe = {"fold": 0, "phase": 2, "epochs": (1, 0, 0), "warmup_epochs": 1, "imbalance": "oversample"}
    start = fetch_backbone(Config(backbone="tiny", weights="none", size=32))[0]
    start.layers[-1].save_weights(tmp_path / "start.weights.h5")
    run = api.train(
        cohort / "records", tmp_path / "run", weights=str(tmp_path / "start.weights.h5"), **recipe, **SMALL
    )
    np.testing.assert_allclose(run.predictions(1)["target"], run.predictions(2)["target"], atol=1e-6)
    for moving in (False, True):
        np.testing.assert_array_equal(
            values(load_network(run, 0, 1).layers["backbone"], moving), values(start, moving)
        )
        np.testing.assert_array_equal(values(starting_backbone(run), moving), values(start, moving))


def test_more_epochs_replace_later_phases_and_use_no_stale_cache(trained, cohort, tmp_path):
    shutil.copytree(trained.path, tmp_path / "longer")
    longer = api.train(run=tmp_path / "longer", fold=0, phase=2, epochs=(3, 2, 2))
    fresh = api.train(cohort / "records", tmp_path / "fresh", fold=0, phase=2, **longer.config.model_dump())
    np.testing.assert_allclose(
        longer.predictions(2).query("fold == 0")["target"], fresh.predictions(2)["target"], atol=1e-6
    )
    assert longer.last_phase(0) == 2 and (longer.fold(0) / "superseded/0/phase3/weights.npz").exists()
    assert [(c["setting"], c["to"]) for c in longer.description.changes] == [("epochs", [3, 2, 2])]


def test_extra_records_train_phase_1_alone_less_the_folds_patients_and_twins(cohort, tmp_path):
    records = Records(cohort / "records")
    make_records(tmp_path, 4, seed=6, prefix="EXTRA")
    table, held = pd.read_csv(tmp_path / "table.csv"), records.rows.query("fold == 0")
    table.loc[table["patient_id"] == "EXTRA_P0000", "patient_id"] = held["patient_id"].iloc[0]
    table.to_csv(tmp_path / "table.csv", index=False)
    twin = table["image_name"][table["patient_id"] == "EXTRA_P0001"].iloc[0]
    shutil.copy(cohort / "images" / f"{held['image_name'].iloc[-1]}.jpg", tmp_path / "images" / f"{twin}.jpg")
    extra = api.prepare(tmp_path / "images", tmp_path / "table.csv", tmp_path / "extra", size=48, folds=1)
    split = make_split(records, [extra], 0, Config(monitor="train"))
    assert set(extra.rows["patient_id"][split.single_images[len(split.train) :] - len(records)]) == {
        "EXTRA_P0002",
        "EXTRA_P0003",
    }
    assert set(split.train) == set(records.rows.index[records.rows["fold"] == 1])
    run = api.train(
        records.path, tmp_path / "run", extra=extra.path, fold=0, phase=1, epochs=(1, 0, 0), **SMALL
    )
    assert len(run.predictions(1)) == len(held)


def test_the_inner_split_is_a_seventh_of_whole_training_patients_if_it_has_20_positives(cohort, tmp_path):
    assert make_split(Records(cohort / "records"), [], 0, Config(monitor="inner")).monitor == "train"
    records = make_records(tmp_path, 150, folds=5, size=16)
    split = make_split(records, [], 0, Config(monitor="inner"))
    parts = [
        set(records.rows["patient_id"][rows]) for rows in (split.train, split.validation, split.held_out)
    ]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 150
    assert split.monitor == "inner" and len(split.validation) / len(split.train) == pytest.approx(
        1 / 6, abs=0.02
    )

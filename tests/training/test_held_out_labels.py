"""A fold's labels are for judging its model. Nothing in its training may depend on them."""

import numpy as np
import pandas as pd
import pytest

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data.sampling import CachedFeatures, PatientGroups, SingleImages
from tests.making import odd_vectors


def with_fold_0_flipped(table):
    return table.assign(target=table["target"].mask(table["fold"] == 0, 1 - table["target"]))


def assert_same_weights_and_opposite_auc(run, flipped):
    for phase in run.phases:
        ours, theirs = run.summary(0, phase), flipped.summary(0, phase)
        assert ours["weights_digest"] == theirs["weights_digest"], f"phase {phase}"
        assert ours["auc"] == pytest.approx(1 - theirs["auc"])


def test_flipping_them_changes_no_weight_trained_on_images(trained, cohort, tmp_path):
    table = with_fold_0_flipped(trained.images)
    records = api.prepare(cohort / "images", table, tmp_path / "records", size=trained.config.size)
    flipped = api.train(records.path, tmp_path / "run", fold=0, **trained.config.model_dump())
    assert_same_weights_and_opposite_auc(trained, flipped)


def test_flipping_them_changes_no_weight_trained_on_features_with_an_inner_split(tmp_path):
    table, vectors = odd_vectors(240, 4)
    table["fold"] = np.minimum(table["patient_id"] % 5, 1)

    def train(name, table):
        records = api.prepare(features=vectors, table=table, out=tmp_path / name / "records")
        recipe = {"epochs": (2, 3, 0), "imbalance": "weights", "batch_size": 256, "bfus": 1, "width": 8}
        return api.train(records.path, tmp_path / name / "run", fold=0, **recipe)

    run, flipped = train("plain", table), train("flipped", with_fold_0_flipped(table))
    assert run.summary(0, 2)["monitor"] == "auto"
    assert run.summary(0, 2)["weight_decay"] == round(1280 / table.query("fold != 0")["target"].sum(), 1)
    assert_same_weights_and_opposite_auc(run, flipped)
    for phase in (1, 2):  # Other losses could have chosen the same epoch by chance.
        assert run.history(0, phase)["val_loss"].equals(flipped.history(0, phase)["val_loss"])


@pytest.mark.parametrize("imbalance", ["weights", "oversample"])
@pytest.mark.parametrize("kind", [SingleImages, CachedFeatures, PatientGroups])
def test_flipping_them_changes_no_kind_of_batch_and_no_class_weight(kind, imbalance):
    row = np.arange(120)
    table = pd.DataFrame({"patient": row // 6, "lesion": row, "fold": row // 6 % 2, "record_set": 0})
    table["target"] = (row % 7 == 0).astype(int)

    def drawn(table):
        training, config = row[table["fold"] != 0], Config(imbalance=imbalance)
        sampler = kind(training, table, config, uses_context=kind is not SingleImages)
        return sampler.class_weights, sampler.epoch(np.random.default_rng(0))

    np.testing.assert_equal(drawn(table), drawn(with_fold_0_flipped(table)))

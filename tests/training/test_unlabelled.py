"""A lesion with no label is its siblings' context, and counts in no loss and no figure."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data.sampling import CachedFeatures, PatientGroups
from ciffnet.data.splits import all_rows
from ciffnet.data.synthetic import generate
from ciffnet.models import compound_loss
from tests.making import SMALL


def one_label_each(patients, seed, dimensions=16, is_odd=True):
    """Each patient's first lesion has a label. If `is_odd`, a melanoma is like another patient's lesion."""
    rng, patient = np.random.default_rng(seed), np.repeat(np.arange(patients), 8)
    target = np.where(np.arange(len(patient)) % 8, np.nan, rng.random(len(patient)) < 0.3)
    vectors = rng.normal(size=(patients, dimensions))[patient]
    if is_odd:
        vectors[target == 1] = rng.normal(size=((target == 1).sum(), dimensions))
    table = pd.DataFrame({"patient_id": [f"P{seed}-{n}" for n in patient], "target": target})
    table["image_name"] = [f"SYNTHETIC_{seed}_{n}" for n in table.index]
    return {"table": table, "features": vectors + rng.normal(0, 0.3, vectors.shape)}


@pytest.fixture(scope="module")
def on_features(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled")
    records = api.prepare(**one_label_each(300, 0), out=folder / "records", folds=2)
    return api.train(records.path, folder / "run", controls=True)


def test_with_one_label_for_each_patient_the_defaults_find_context(on_features, tmp_path):
    result = api.evaluate(on_features.path, out=tmp_path, resamples=100)
    assert result["auc"] > 0.9 and result["controls"]["no_context"]["auc"] < 0.65
    assert (result["images"], result["verdict"]["answer"]) == (300, "helps")
    assert list(result["breakdown"]["lesion_count"]) == ["6-10"]
    flow = pd.read_csv(tmp_path / "flow.csv").set_index("step")
    assert flow["images"].to_dict() == {"in the table": 2400, "no label (context only)": 300, "analysed": 300}
    [described] = json.loads((tmp_path / "provenance.json").read_text())["runs"]
    assert sum(part["positives"] for part in described["splits"]["0"].values()) == result["positives"]


def test_held_out_scores_are_those_that_predict_gives_beside_the_unlabelled_lesions(on_features):
    stored = on_features.predictions(3).query("fold == 0").set_index("image_name")["target"]
    scores = api.predict(on_features.path, records=on_features.path.with_name("records"), fold=0)
    assert len(scores) == 2400
    np.testing.assert_allclose(scores.set_index("image_name")["target"][stored.index], stored, atol=1e-5)


def test_test_records_are_scored_beside_their_unlabelled_lesions(on_features, tmp_path):
    new = one_label_each(60, 1)
    result = api.evaluate(
        on_features.path, test=api.prepare(**new, out=tmp_path / "test").path, resamples=100
    )
    scores, labels = api.predict(on_features.path, **new)["target"], new["table"]["target"].dropna()
    assert result["images"] == 60 and result["auc"] == pytest.approx(
        roc_auc_score(labels, scores[labels.index])
    )
    assert result["auc"] > 0.9


def test_a_probe_that_knows_its_patients_by_heart_does_not_reveal_them_by_their_siblings(tmp_path):
    records = api.prepare(**one_label_each(200, 2, 400, is_odd=False), out=tmp_path / "records", folds=2)
    run = api.train(records.path, tmp_path / "run", fold=0, epochs=(0, 1, 0))
    assert run.summary(0, 1)["training_auc"] > 0.9 > 0.7 > run.summary(0, 2)["check"]["auc_after"]


def test_the_compound_loss_takes_the_mean_of_the_labelled_siblings_alone():
    labels, logits = np.array([1.0, 0.0]), np.array([0.3, -1.0])
    of_context, index = np.array([2.0, -0.5, 40.0]), np.array([[0, 1, 2], [2, -1, -1]])
    found = compound_loss(labels, logits, np.array([0.0, 1.0, -1.0]), of_context, index)
    own, siblings = np.log1p(np.exp([-0.3, -1.0])), np.log1p(np.exp([2.0, 0.5])).mean()
    np.testing.assert_allclose(found, 0.8 * own + 0.2 * np.array([siblings, 0]), rtol=1e-5)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Records in which two thirds of the benign lesions, and all of one patient's, have no label."""
    folder = tmp_path_factory.mktemp("partly")
    table = pd.read_csv(generate(folder, 24))
    known = ((table["target"] == 1) | (table.index % 3 == 0)) & (
        table["patient_id"] != table["patient_id"][0]
    )
    table["target"] = table["target"].where(known)
    return api.prepare(folder / "images", table, folder / "records", size=32, folds=2)


@pytest.mark.parametrize("kind", [CachedFeatures, PatientGroups])
@pytest.mark.parametrize("context", [3, 10, 40])
def test_an_epoch_scores_each_labelled_lesion_once_beside_any_sibling(kind, context, images):
    table = all_rows(images, [])
    labelled, patient = np.flatnonzero(table["target"] >= 0), table["patient"].to_numpy()
    sampler = kind(labelled, table, Config(context=context, imbalance="none"), True, False)
    primaries, siblings = [], []
    for batch in sampler.epoch(np.random.default_rng(0)):
        scored = batch["sample_weight"] > 0
        for row, index in zip(batch["primary"][scored], batch["index"][scored], strict=True):
            theirs = batch["context"][index[index >= 0]]
            assert (patient[theirs] == patient[row]).all()
            primaries.append(row)
            siblings += theirs.tolist()
    assert sorted(primaries) == labelled.tolist()
    assert (table["target"][siblings] < 0).mean() == pytest.approx((table["target"] < 0).mean(), abs=0.15)


def test_the_whole_job_runs_on_partly_labelled_images(images, tmp_path):
    run = api.train(images.path, tmp_path / "run", fold=0, epochs=(1, 1, 1), metadata=True, **SMALL)
    labelled = images.rows[images.rows["target"] >= 0]
    held_out = labelled["image_name"][labelled["fold"] == 0].tolist()
    assert run.predictions(3)["image_name"].tolist() == held_out
    assert np.isfinite(run.history(0)["loss"]).all() and (run.history(0)["loss"] > 0).all()
    for scores in api.baselines(run.path).values():
        assert sorted(scores["image_name"]) == sorted(labelled["image_name"])
    result = api.evaluate(run.path, report=tmp_path / "report.html", gallery=True, resamples=100)
    assert (result["images"], len(result["models"])) == (len(held_out), 8)
    card = (api.export(run.path, tmp_path / "model") / "README.md").read_text()
    assert f"{images.manifest.positives} of them positive and {images.manifest.unlabelled} unlabelled" in card


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_dataset_has_unlabelled_lesions_as_context_only(split, images):
    batches = [
        labels for _, labels in api.dataset(images.path, 0, split, 8, monitor="train").as_numpy_iterator()
    ]
    own, of_context = (np.concatenate([one[key] for one in batches]) for key in ("logit", "context_logit"))
    rows = images.rows[(images.rows["fold"] == 0) == (split == "test")]
    assert sorted(own) == sorted(rows["target"][rows["target"] >= 0]) and (of_context == -1).any()

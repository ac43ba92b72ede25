"""What a release stored opens in every later one. Never regenerate a version's fixtures: add a folder."""

import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from ciffnet import api
from tests.making import ENGINE
from tfrecords_tools.records import Records

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=sorted(FIXTURES.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def of_small_patients(stored, path, fewest=30):
    """The stored scores of patients with up to 11 lesions. Larger ones now get other siblings."""
    images = pd.read_csv(stored / "run/images.csv", index_col="image_name")
    lesions = images.groupby("patient_id")["patient_id"].transform("size")
    scores = pd.read_csv(stored / path, index_col="image_name")
    scores = scores[lesions[scores.index] <= 11]
    assert len(scores) >= fewest
    return scores


def scores_of(stored, **options):
    return api.predict(stored / "run", records=stored / "records", **options).set_index("image_name")


def assert_keras_model_scores_as_the_run_did(model, stored):
    expected, found = of_small_patients(stored, "submission.csv")["target"], {}
    for names, inputs in api.model_inputs(stored / "run", records=stored / "records"):
        if names[0] in expected:
            found |= zip(names, np.asarray(model(inputs)["probability"]), strict=True)
    np.testing.assert_allclose(pd.Series(found)[expected.index], expected, atol=1e-4)


def test_a_stored_run_scores_as_it_did(stored):
    Records(stored / "records").verify()
    found = scores_of(stored, details=True)
    assert found.index.tolist() == pd.read_csv(stored / "submission.csv")["image_name"].tolist()
    expected = of_small_patients(stored, "submission.csv")
    found = found.loc[expected.index]
    for column in {"target", "risk"} & set(expected):
        np.testing.assert_allclose(found[column], expected[column], atol=1e-4)
    if "flagged" in expected:
        # The threshold is one image's own score, which another CPU may round to either side of it.
        threshold = json.loads((stored / "run/calibration.json").read_text())["threshold"]
        clear = (expected["target"] - threshold).abs() > 1e-6
        assert (~clear).sum() <= 1 and (found["flagged"] == expected["flagged"])[clear].all()
    assert (
        api.evaluate(stored / "run", resamples=100, report=stored / "report.html", gallery=True)["phase"] == 3
    )
    assert "data:image/jpeg" in (stored / "report.html").read_text()


def test_a_stored_checkpoint_and_config_go_on_training(stored):
    before = pd.read_csv(stored / "run/fold0/phase2/history.csv")["loss"].tolist()
    run = api.train(run=stored / "run", config=stored / "config.toml", fold=0, phase=2, epochs=(2, 3, 1))
    assert run.history(0, 2)["loss"].tolist()[:-1] == pytest.approx(before, rel=1e-12)
    held_out = run.predictions(2)  # The run now has an old phase 1 and a new phase 2.
    np.testing.assert_allclose(
        scores_of(stored)["target"][held_out["image_name"]], held_out["target"], atol=1e-5
    )


def test_a_new_phase_takes_over_the_weights_of_the_stored_ones(stored):
    shutil.rmtree(stored / "run/fold0/phase3")
    api.train(run=stored / "run", fold=0, epochs=(2, 2, 0))
    expected = of_small_patients(stored, "run/fold0/phase2/predictions.csv", fewest=10)["target"]
    np.testing.assert_allclose(scores_of(stored, phase=3)["target"][expected.index], expected, atol=1e-4)


def test_a_stored_run_exports_to_keras(stored):
    model = keras.saving.load_model(api.export(stored / "run", stored / "model.keras", format="keras"))
    assert_keras_model_scores_as_the_run_did(model, stored)


@pytest.mark.skipif(ENGINE != "tensorflow", reason="It loads a SavedModel.")
def test_a_stored_run_exports_to_a_saved_model(stored):
    import tensorflow as tf

    model, records = (
        tf.saved_model.load(api.export(stored / "run", stored / "model")),
        Records(stored / "records"),
    )
    expected = scores_of(stored)["target"]
    for _, own in records.rows.groupby("patient"):
        inputs = {"images": tf.stack([tf.io.decode_jpeg(records.jpeg(row)) for row in own.index])}
        signature = "serving_metadata" if "serving_metadata" in model.signatures else "serving_default"
        if signature == "serving_metadata":
            inputs |= {name: tf.constant(own[name].tolist()) for name in ("age", "sex", "site")}
        found = model.signatures[signature](**inputs)["probability"]
        np.testing.assert_allclose(found, expected[own["image_name"]], atol=1e-5)


def test_stored_records_start_a_new_run_that_knows_them_when_they_are_gone(stored):
    run = api.train(stored / "records", stored / "new", backbone="tiny", epochs=(1, 0, 0), phase=1)
    image = Image.open(io.BytesIO(Records(stored / "records").jpeg(0)))
    shutil.rmtree(stored / "records")
    with pytest.raises(api.InputError, match="trained on these images"):
        api.predict(run.path, images={"renamed": ImageOps.mirror(image)}, features_out=stored / "vectors.npz")


def test_a_released_keras_export_scores_as_its_run_did():
    pytest.importorskip("keras", "3.15")  # That one wrote the file, and earlier ones cannot read it.
    model = keras.saving.load_model(FIXTURES / "exports-v2/model.keras")
    assert_keras_model_scores_as_the_run_did(model, FIXTURES / "v2")

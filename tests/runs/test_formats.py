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
from tfrecords_tools.records import Records

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=sorted(FIXTURES.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_stored_run_scores_as_it_did(stored):
    Records(stored / "records").verify()
    found = api.predict(stored / "run", records=stored / "records", details=True)
    expected = pd.read_csv(stored / "submission.csv")
    assert found["image_name"].equals(expected["image_name"])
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


def test_stored_records_start_a_new_run_that_knows_them_when_they_are_gone(stored):
    run = api.train(stored / "records", stored / "new", backbone="tiny", epochs=(1, 0, 0), phase=1)
    image = Image.open(io.BytesIO(Records(stored / "records").jpeg(0)))
    shutil.rmtree(stored / "records")
    with pytest.raises(api.InputError, match="trained on these images"):
        api.predict(run.path, images={"renamed": ImageOps.mirror(image)}, features_out=stored / "vectors.npz")


def test_a_released_keras_export_scores_as_its_run_did():
    pytest.importorskip("keras", "3.15")  # That one wrote the file, and earlier ones cannot read it.
    stored = FIXTURES / "v2"
    model = keras.saving.load_model(FIXTURES / "exports-v2/model.keras")
    expected = pd.read_csv(stored / "submission.csv").set_index("image_name")["target"]
    for names, inputs in api.model_inputs(stored / "run", records=stored / "records"):
        np.testing.assert_allclose(model(inputs)["probability"], expected[names], atol=1e-4)

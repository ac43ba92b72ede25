"""What `predict` and `export` write besides pages: rows of a submission, and the model card."""

import json
import re
import shutil

import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from ciffnet import api, backend
from ciffnet.inference import saved_model
from tests.evaluation.making import FIXTURES
from tests.making import textured

STORED = FIXTURES / "v1"


def test_a_name_that_is_a_signed_number_stays_as_typed_and_a_formula_does_not(tmp_path):
    names = ["-3205742176803893704", "+17", "-1.5e3", "-1+1", "=A1"]
    for n, name in enumerate(names):
        textured(n).save(tmp_path / f"{name}.png")
    api.predict(
        STORED / "run", images=tmp_path, table=pd.DataFrame({"image": names}), out=tmp_path / "out.csv"
    )
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)["image_name"].tolist()
    assert written == [*names[:3], "'-1+1", "'=A1"]


def test_a_list_of_files_is_scored_in_its_order_as_their_folder_is(tmp_path):
    for shade, name in enumerate("abc"):
        Image.new("L", (32, 32), 100 * shade).save(tmp_path / f"{name}.png")
    expected = api.predict(STORED / "run", images=tmp_path).iloc[[2, 0, 1]].reset_index(drop=True)
    found = api.predict(STORED / "run", images=[tmp_path / f"{name}.png" for name in "cab"])
    pd.testing.assert_frame_equal(found, expected)


def test_a_savedmodel_is_not_written_under_a_keras_files_name(tmp_path):
    with pytest.raises(api.InputError, match="Add --format keras"):
        api.export(FIXTURES / "v2/run", tmp_path / "model.keras")


def test_the_model_card_has_the_aucs_interval_and_the_features_in_order(tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / "v2/run", tmp_path / "run")
    # More positive patients than the stored run has, so that there is an interval.
    for name, label in ("images.csv", "target"), ("fold0/phase3/predictions.csv", "label"):
        rows = pd.read_csv(run / name)
        rows[label] = rows["image_name"].str[-1].isin(list("013")).astype(int)
        rows.assign(patient_id=rows["image_name"]).to_csv(run / name, index=False)
    described = json.loads((run / "run.json").read_text())
    described["records"] |= {"features": 3, "feature_names": ["hue", "area", "edge"]}
    (run / "run.json").write_text(json.dumps(described))
    monkeypatch.setattr(backend, "load", lambda: None)
    monkeypatch.setattr(
        saved_model, "write_saved_model", lambda *arguments: arguments[-1].mkdir(exist_ok=True)
    )

    card = (api.export(run, tmp_path / "model") / "README.md").read_text()
    assert "in this order: `hue`, `area`, `edge`." in card
    found = re.search(r"Held-out AUC:\*\* (\S+) \((\S+) to (\S+)\), with its 95% interval", card)
    auc, low, high = map(float, found.groups())
    assert low < auc == round(roc_auc_score(rows["label"], rows["target"]), 2) < high

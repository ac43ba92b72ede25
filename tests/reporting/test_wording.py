"""What the terminal, the pages and the model card say of their figures."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.inference import saved_model
from ciffnet.reporting import tables

STORED = Path(__file__).parents[1] / "fixtures/v2"


def cohort(positives, images):
    labels = (np.arange(images) < positives).astype(int)
    table = pd.DataFrame({"image_name": [f"i{n}" for n in range(images)], "target": labels})
    scores = 1 / (1 + np.exp(1 - 1.5 * labels - np.random.default_rng(0).normal(size=images)))
    return {"predictions": scores, "table": table, "resamples": 100}


@pytest.mark.parametrize(("positives", "digits"), [(12, 2), (300, 3)])
def test_the_text_has_fewer_digits_on_fewer_melanomas_and_the_data_has_all(positives, digits):
    given = cohort(positives, 5 * positives)
    result = api.evaluate(**given)
    expected = roc_auc_score(given["table"]["target"], given["predictions"])
    assert result["auc"] == pytest.approx(expected, abs=1e-12)
    shown = tables.tables_of(result)
    assert shown["controls"].rows[0][1].startswith(f"{expected:.{digits}f} (")
    assert not re.search(r"\.\d{4}", str([table.rows for table in shown.values()]))


def test_a_sensitivity_that_misses_its_aim_is_explained():
    result = api.evaluate(**cohort(12, 60), sensitivity=0.8)
    reached = result["at_sensitivity"]["sensitivity"]
    [sentence] = [one for one in result["notes"] if "cross-fitted" in one]
    assert f"aims at 80% sensitivity and reaches {reached:.0%}" in sentence


@pytest.mark.parametrize(("age", "doubted"), [(60, False), (720, True)])
def test_ages_that_cannot_be_years_are_doubted(age, doubted):
    given = cohort(12, 60)
    notes = api.evaluate(**given | {"table": given["table"].assign(age=age)})["notes"]
    assert any("Give ages in years" in one for one in notes) == doubted


@pytest.mark.parametrize("name", ["r.pdf", "r.PDF", "r.html.txt", "r.png"])
@pytest.mark.parametrize("command", ["evaluate", "compare", "predict"])
def test_a_report_under_another_formats_ending_is_refused_before_any_work(command, name, tmp_path):
    # Work would begin with these inputs, and would end in another message.
    absent = tmp_path / "absent"
    inputs = {"run": STORED / "run", "images": absent} if command == "predict" else {"run": absent}
    with pytest.raises(api.InputError, match=r"--report writes HTML.* Give --report .*\.html\. "):
        getattr(api, command)(**inputs, report=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_savedmodel_is_not_written_under_a_keras_files_name(tmp_path):
    with pytest.raises(api.InputError, match="Add --format keras"):
        api.export(STORED / "run", tmp_path / "model.keras")


def test_the_model_card_has_the_aucs_interval_and_the_features_in_order(tmp_path, monkeypatch):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    # More positive patients than the stored run has, so that there is an interval.
    for name, label in ("images.csv", "target"), ("fold0/phase3/predictions.csv", "label"):
        rows = pd.read_csv(run / name)
        rows[label] = rows["image_name"].str[-1].isin(list("013")).astype(int)
        rows.assign(patient_id=rows["image_name"]).to_csv(run / name, index=False)
    described = json.loads((run / "run.json").read_text())
    described["records"] |= {"features": 3, "feature_names": ["hue", "area", "edge"]}
    (run / "run.json").write_text(json.dumps(described))
    monkeypatch.setattr(saved_model.engines, "load", lambda: None)
    monkeypatch.setattr(
        saved_model, "write_saved_model", lambda *arguments: arguments[-1].mkdir(exist_ok=True)
    )

    card = (api.export(run, tmp_path / "model") / "README.md").read_text()
    assert "in this order: `hue`, `area`, `edge`." in card
    found = re.search(r"Held-out AUC:\*\* (\S+) \((\S+) to (\S+)\), with its 95% interval", card)
    auc, low, high = map(float, found.groups())
    assert low < auc == round(roc_auc_score(rows["label"], rows["target"]), 2) < high

import io
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api, cli
from ciffnet.inference.saved_model import serving
from ciffnet.runs import networks
from tfrecords_tools._support.program import make_app
from tfrecords_tools.records import Records

V1 = Path(__file__).parents[1] / "fixtures/v1"


def test_images_of_the_runs_records_scored_to_standard_output_under_isic_id(tmp_path, capfd):
    records = Records(V1 / "records")
    for row in range(len(records)):
        (tmp_path / f"copy{row}.jpg").write_bytes(records.jpeg(row))
    (tmp_path / "table.csv").write_text(
        "isic_id,target\n" + "".join(f"copy{n},0\n" for n in range(len(records)))
    )
    arguments = ["predict", "--run", V1 / "run", "--images", tmp_path, "--table", tmp_path / "table.csv"]
    flags = "--out /dev/stdout --name-column isic_id --phase 1 --context 3 --column target=target"
    make_app(*cli.COMMANDS)([*map(str, arguments), *flags.split()], standalone_mode=False)
    out, err = capfd.readouterr()
    written = pd.read_csv(io.StringIO(out))
    assert list(written) == ["isic_id", "target"] and len(written) == len(records)
    assert f"trained on {(records.rows['fold'] != 0).sum()} of these 61 images" in err
    assert "--context has no effect" in err and "--column target has no effect" in err


def test_export_repairs_a_folder_that_lost_files_and_keeps_the_users(tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    out = api.export(V1 / "run", tmp_path / "model", phase=1)
    saved = shutil.copytree(out, tmp_path / "saved", ignore=shutil.ignore_patterns("*.md", "*.json"))
    for name in "README.md", "notes.txt":
        (out / name).write_text("The user's own words.")
    whole = files()
    # Tracing takes seconds, so the repairs reuse the first export's graph.
    monkeypatch.setattr(networks, "load_networks", lambda *given: None)
    monkeypatch.setattr(serving, "save", lambda *given: shutil.copytree(saved, given[-1]))
    for damage in (
        (out / "saved_model.pb").unlink,
        lambda: shutil.rmtree(out / "variables"),
        lambda: next(out.glob("variables/*.data-*")).write_bytes(b""),
    ):
        damage()
        api.export(V1 / "run", out, phase=1)
        assert files() == whole
    monkeypatch.delattr(serving, "save")
    api.export(V1 / "run", out, phase=1)
    for content in b"{", b"\xff\x00\x01":
        (out / "export.json").write_bytes(content)
        with pytest.raises(api.InputError, match="export.json is damaged"):
            api.export(V1 / "run", out, phase=1)


def test_the_model_card_has_the_aucs_interval_and_the_features_in_order(tmp_path, monkeypatch):
    run = shutil.copytree(V1.with_name("v2") / "run", tmp_path / "run")
    # More positive patients than the stored run has, so that there is an interval.
    for name, label in ("images.csv", "target"), ("fold0/phase3/predictions.csv", "label"):
        rows = pd.read_csv(run / name)
        rows[label] = rows["image_name"].str[-1].isin(list("013")).astype(int)
        rows.assign(patient_id=rows["image_name"]).to_csv(run / name, index=False)
    described = json.loads((run / "run.json").read_text())
    described["records"] |= {"features": 3, "feature_names": ["hue", "area", "edge"]}
    (run / "run.json").write_text(json.dumps(described))
    monkeypatch.setattr(networks, "load_networks", lambda *given: None)
    monkeypatch.setattr(serving, "save", lambda *given: given[-1].mkdir(exist_ok=True))

    card = (api.export(run, tmp_path / "model") / "README.md").read_text()
    assert "in this order: `hue`, `area`, `edge`." in card
    found = re.search(r"Held-out AUC:\*\* (\S+) \((\S+) to (\S+)\), with its 95% interval", card)
    auc, low, high = map(float, found.groups())
    assert low < auc == round(roc_auc_score(rows["label"], rows["target"]), 2) < high

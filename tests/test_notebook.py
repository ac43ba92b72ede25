import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from ciffnet.data.synthetic import generate

NOTEBOOK = Path(__file__).parents[1] / "notebooks/kaggle.ipynb"
QUICK = {
    "PREPARE": "--size 32 --folds 2",
    "TRAIN": "--backbone tiny --fold 0 --phase 1 --epochs 1,1,1",
    "PREDICT": "",
}


def run_cells(inputs, output, leave_out="", **settings):
    output.mkdir()
    names = {}
    for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
        if cell["cell_type"] == "code" and cell["id"] != leave_out:
            exec("".join(cell["source"]), names)
        if cell["id"] == "settings":
            names |= {"INPUT": inputs, "OUTPUT": output, **QUICK, **settings}


@pytest.mark.slow
def test_it_submits_stops_in_time_and_resumes_from_attached_output(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    inputs = tmp_path / "input"
    data = inputs / "competitions/melanoma"
    (data / "jpeg").mkdir(parents=True)
    for part, patients, unknown in ("train", 12, []), ("test", 2, ["target"]):
        table = pd.read_csv(generate(tmp_path / part, patients, seed=patients, prefix=part))
        table.drop(columns=unknown).to_csv(data / f"{part}.csv", index=False)
        (tmp_path / part / "images").rename(data / "jpeg" / part)

    run_cells(inputs, tmp_path / "first")
    submission = pd.read_csv(tmp_path / "first/submission.csv")
    assert list(submission) == ["image_name", "target"] and submission["target"].between(0, 1).all()
    assert submission["image_name"].equals(pd.read_csv(data / "test.csv")["image_name"])

    (tmp_path / "first").rename(inputs / "earlier")
    run_cells(inputs, tmp_path / "second", HOURS=0)
    assert "Out of time" in capsys.readouterr().out and not (tmp_path / "second/submission.csv").exists()

    (inputs / "earlier").rename(tmp_path / "first")
    (tmp_path / "second").rename(inputs / "earlier")
    run_cells(inputs, tmp_path / "third", leave_out="predict")
    assert "Fold 0 phase 1 is already done" in capsys.readouterr().out

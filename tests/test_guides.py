"""The pages that take a reader through a whole job are run as they stand."""

import re
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ciffnet import api, cli
from ciffnet.data.synthetic import generate
from ciffnet.evaluation.metrics import auc
from ciffnet_support.program import make_app
from tests.making import SMALL, odd_vectors


def follow(page, scope, *replacement):
    text = (Path(__file__).parents[1] / "docs" / page).read_text().replace(*replacement or ("", ""))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if language == "python":
            exec(code, scope)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            make_app(*cli.COMMANDS)(shlex.split(line)[1:], standalone_mode=False)


class Tensor(SimpleNamespace):
    """The few methods of PyTorch's that the page calls, since the tests do not need PyTorch."""

    def float(self):
        return self

    cpu = eval = float

    def numpy(self):
        return self.values

    def __call__(self, images):
        return Tensor(values=images)


def test_own_features_reveal_the_odd_lesion_from_an_array_to_a_submission(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(inference_mode=nullcontext, Tensor=Tensor))
    table, vectors = odd_vectors(240, 16)
    train, test = table[table["patient_id"] < 200], table[table["patient_id"] >= 200]
    train = train.assign(fold=train["patient_id"] % 2)
    scope = {"train": train, "test": test.drop(columns="target"), "model": Tensor()}
    follow("own-features.md", scope | {"loader": lambda rows: np.array_split(vectors[rows.index], 3)})
    assert "Patient context helps" in capsys.readouterr().out
    alone = pd.read_csv("runs/own/no-context/fold0/phase3/predictions.csv")
    assert auc(alone["label"], alone["target"]) < 0.62
    submission = pd.read_csv("submission.csv")
    assert submission["image_name"].tolist() == test["image_name"].tolist()
    assert auc(test["target"], submission["target"]) > 0.9


def test_a_run_is_validated_fine_tuned_calibrated_and_loaded(cohort, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    api.train(cohort / "records", "runs/isic", fold=0, epochs=(2, 2, 0), controls=True, **SMALL)
    generate(Path("clinic"), 14, seed=3, prefix="SYNTHETIC_CLINIC")
    follow("using-a-run.md", scope := {}, "--size 384", "--size 32")
    said = capsys.readouterr().out
    assert said.count("against the same recipe with no context") == 2 and "The two cohorts" in said
    scores = api.predict("runs/clinic", records="records/clinic", fold=0).set_index("image_name")["target"]
    for found in scope["probability"], scope["again"](scope["inputs"])["probability"]:
        np.testing.assert_allclose(found, scores[scope["names"]], atol=1e-5)
    assert np.load("vectors.npz")["image_name"].tolist() == scores.index.tolist()
    details = pd.read_csv("details.csv")
    assert details["risk"].mean() == pytest.approx(0.03, rel=0.3)
    assert all('class="heat h' in Path(page).read_text() for page in ("clinic.html", "patient.html"))

"""The pages that take a reader through a whole job are run as they stand."""

import ast
import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api, cli
from ciffnet.data.synthetic import generate
from tests.making import odd_vectors, python
from tests.own_parts import small_backbone
from tfrecords_tools._support.program import make_app
from tfrecords_tools.records import Records

ROOT = Path(__file__).parents[1]
# The pages' recipe downloads a backbone and wants real pictures. This one of the same kind takes its place.
SMALL_RECIPE = """
backbone = "tiny"
freeze_backbone = true
mksa = false
probe = true
metadata = true
views = 1
width = 16
bfus = 1
epochs = [0, 1, 0]
"""


def code_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def type_in(line):
    program, *arguments = shlex.split(line.replace("b0_frozen", "small.toml"))
    assert program == "ciffnet"
    if arguments[0] == "prepare":
        arguments += ["--size", "32", "--folds", "2"]
    expanded = []
    for argument in arguments:
        expanded += sorted(map(str, Path().glob(argument))) if "*" in argument else [argument]
    make_app(*cli.COMMANDS)(expanded, standalone_mode=False)


def follow(page, scope, languages=("sh", "python")):
    Path("small.toml").write_text(SMALL_RECIPE)
    for language, code in code_of(page):
        if language == "python" and language in languages:
            exec(code, scope)
        elif language == "sh":
            for line in code.splitlines():
                type_in(line)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Tensor(SimpleNamespace):
    """The few methods of PyTorch's that the page calls, since the tests do not need PyTorch."""

    def float(self):
        return self

    cpu = eval = float

    def numpy(self):
        return self.values

    def __call__(self, images):
        return Tensor(values=images)


def test_own_features_reveal_the_odd_lesion_from_an_array_to_a_submission(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(inference_mode=nullcontext, Tensor=Tensor))
    table, vectors = odd_vectors(240, 16)
    train, test = table[table["patient_id"] < 200], table[table["patient_id"] >= 200]
    train = train.assign(fold=train["patient_id"] % 2)
    scope = {"train": train, "test": test.drop(columns="target"), "model": Tensor()}
    follow("docs/inputs.md", scope | {"loader": lambda rows: np.array_split(vectors[rows.index], 3)})
    assert "Patient context helps" in capsys.readouterr().out
    alone = pd.read_csv("runs/own/no-context/fold0/phase3/predictions.csv")
    assert roc_auc_score(alone["label"], alone["target"]) < 0.62
    submission = pd.read_csv("submission.csv")
    assert submission["image_name"].tolist() == test["image_name"].tolist()
    assert roc_auc_score(test["target"], submission["target"]) > 0.9


def download():
    """Write generated patients in the layout of Kaggle's download, and return the test table."""
    Path("data/jpeg").mkdir(parents=True)
    for seed, (name, patients) in enumerate({"train": 24, "test": 4}.items()):
        table = pd.read_csv(generate(Path(name), patients, seed=seed, prefix=f"SYNTHETIC_{name}"))
        table.drop(columns="target" if name == "test" else []).to_csv(f"data/{name}.csv", index=False)
        Path(name, "images").rename(f"data/jpeg/{name}")
    return table


def test_the_kaggle_guide_goes_from_the_download_to_two_submissions(capsys):
    table = download()
    follow("docs/kaggle.md", scope := {})

    said = capsys.readouterr().out
    assert "over the same recipe with no context" in said and "contrast" in said
    for submission in pd.read_csv("submission.csv"), pd.read_csv("blend/submission.csv"), scope["scores"]:
        assert list(submission) == ["image_name", "target"] and submission["target"].between(0, 1).all()
        assert submission["image_name"].tolist() == table["image_name"].tolist()

    np.testing.assert_allclose(
        api.predict("runs/first", images="data/jpeg/test", table="data/test.csv")["target"],
        scope["scores"]["target"],
        atol=1e-6,
    )


def test_the_paper_is_reproduced_as_a_trial_by_its_guide_and_by_the_readme(capsys):
    download()
    trial = re.search(
        r"`(--backbone tiny [^`]+)`", (ROOT / "docs/reproducing.md").read_text(encoding="utf-8")
    )[1]
    for page in "docs/reproducing.md", "README.md":
        Path("submission.csv").unlink(missing_ok=True)
        for line in "".join(code for _, code in code_of(page)).splitlines():
            type_in(f"{line} {trial}" if "--config" in line else line)
        assert len(pd.read_csv("submission.csv")) == len(pd.read_csv("data/test.csv"))

    tables = {
        name: pd.read_csv(f"ablation/{name}.csv", index_col="row") for name in ("table1", "table2", "phases")
    }
    whole = pd.read_csv("runs/b5/oof.csv")
    aucs = [
        tables["table1"]["auc"].iloc[-1],
        tables["table2"]["auc"]["CIFF-Net"],
        tables["phases"]["auc"]["Phase 3"],
    ]
    assert aucs == pytest.approx([roc_auc_score(whole["label"], whole["score"])] * 3)
    assert tables["table2"]["paper_auc"]["CI-Net"] == 0.92 and tables["table2"]["auc"].count() >= 6
    assert "MB-DCNN was not trained" in capsys.readouterr().out


def test_the_results_page_trains_the_cohort_with_extra_records(cohort):
    shutil.copytree(cohort / "records", "records/cohort")
    api.prepare(
        "more/images", generate(Path("more"), 8, seed=1, prefix="SYNTHETIC_MORE"), "records/enriched", size=32
    )
    follow("docs/results.md", {})
    assert "no_context" in api.evaluate("runs/default")["controls"]


def test_the_manuals_tf_config_names_this_worker_among_two():
    [(_, export)] = code_of("docs/training.md")
    reading = (
        "import tensorflow as tf; r = tf.distribute.cluster_resolver.TFConfigClusterResolver(); "
        "print(r.task_id, r.cluster_spec().num_tasks('worker'))"
    )
    done = subprocess.run(
        ["sh", "-c", f'{export}"$0" -c "$1"', sys.executable, reading],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.split() == ["0", "2"]


def test_no_other_page_has_code():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    tested = {"README", "reproducing", "kaggle", "study", "extending", "inputs", "results", "training"}
    assert {page.stem for page in pages if code_of(page)} == tested


def test_the_study_guide_goes_from_a_table_to_a_paper_a_new_patient_and_onnx(capsys):
    headings = {"age_approx": "age", "anatom_site_general_challenge": "site", "skin_tone": "skin_type"}
    for seed, (name, patients) in enumerate({"clinic": 24, "other": 14, "new": 1}.items()):
        path = generate(Path(name), patients, seed=seed, prefix=f"SYNTHETIC_{name}")
        table = pd.read_csv(path).rename(columns=headings)
        table["diagnosis"] = np.where(table.pop("target"), "melanoma", "nevus")
        table.assign(diameter_mm=np.random.default_rng(0).gamma(4, size=len(table))).to_csv(path, index=False)
    Path("new/images").rename("patient")
    follow("docs/study.md", {}, languages=("sh",))

    said = capsys.readouterr().out
    assert said.count("over patients and 3 seeds") == 2 and "tested on other" in said
    for paper, columns in {"paper": {"skin_type", "diameter_mm"}, "paper-external": {"skin_type"}}.items():
        assert len(list(Path(paper).iterdir())) == 15
        assert columns < set(pd.read_csv(f"{paper}/subgroups.csv")["column"])
    scores = pd.read_csv("scores.csv")
    assert {"risk", "flagged", "rank", "spread", "warning"} < set(scores) and (scores["age"] == 60).all()
    assert Path("patient.html").read_text(encoding="utf-8").count('<article class="card') == len(table)

    [example] = [code for language, code in code_of("docs/study.md") if language == "python"]
    done = python(
        "-c", "import sys; sys.modules.update(ciffnet=None, keras=None, tensorflow=None)\n" + example
    )
    assert done.returncode == 0, done.stderr
    found = pd.Series({Path(file).stem: score for file, score in ast.literal_eval(done.stdout).items()})
    expected = api.predict("runs/seed0", images="patient").set_index("image_name")["target"]
    assert found.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_page_on_extending_fits_a_dataset_and_trains_named_parts(cohort, monkeypatch):
    shutil.copytree(cohort / "records", "records/train")
    shutil.copytree(cohort / "records", "records/test")
    blocks, scope = dict(code_of("docs/extending.md")), {}
    exec(blocks["python"], scope)
    assert scope["logits"].shape == ((Records("records/train").rows["fold"] == 0).sum(),)

    monkeypatch.setattr(sys, "path", sys.path[:])
    small_backbone().save("my_cnn.keras")
    Path("my_parts.py").write_text("from tests.own_parts import *\nclass MyFusion(MeanDistance): pass\n")
    Path("small.toml").write_text("mksa = false\nviews = 1\nwidth = 8\nepochs = [0, 1, 0]\n" + blocks["toml"])
    train, predict = blocks["sh"].splitlines()
    type_in(f"{train} --config small.toml --fold 0 --phase 2")
    type_in(predict)
    assert len(pd.read_csv("submission.csv")) == len(Records("records/test"))
    assert (
        json.loads(Path("runs/default/run.json").read_text())["config"]["optimizer"]["config"]["momentum"]
        == 0.9
    )

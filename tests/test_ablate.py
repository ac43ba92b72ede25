import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api, cli
from tests.making import odd_vectors
from tests.own_parts import small_backbone
from tfrecords_tools._support.program import make_app

QUICK = {"backbone": "tiny", "width": 8, "views": 1, "monitor": "train", "epochs": (1, 1, 0), "fold": 0}


def auc_of(path, column="score"):
    scores = pd.read_csv(path)
    return roc_auc_score(scores["label"], scores[column])


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    table, vectors = odd_vectors(120, 8)
    return api.prepare(
        features=vectors, table=table, out=tmp_path_factory.mktemp("vectors") / "r", folds=2
    ).path


def test_table_1_trains_nine_models_from_two_first_phases_and_resumes(cohort, tmp_path, capsys):
    result = api.ablate("table1", cohort / "records", tmp_path, **QUICK)
    assert capsys.readouterr().err.count("phase 1 epoch 1/1 ") == 2

    table = pd.read_csv(tmp_path / "table1.csv", index_col="row")
    runs = {
        "Baseline": "baseline", "MKSA": "mksa", "CFF": "cff", "CCFF with 1 BFU": "ccff-1-bfu", "CCFF": "ccff",
        "CFF + CCFF": "cff-ccff", "MKSA + CFF": "mksa-cff", "MKSA + CCFF": "mksa-ccff",
        "MKSA + CFF + CCFF": "mksa-cff-ccff",
    }  # fmt: skip
    assert table.index.tolist() == list(runs)
    for row, name in runs.items():
        run = tmp_path / "runs/tiny" / name
        config = json.loads((run / "run.json").read_text())["config"]
        assert {key for key in ("mksa", "cff", "ccff") if config[key]} == set(row.lower().split()) - {
            "baseline", "+", "with", "1", "bfu",
        }  # fmt: skip
        assert (config["bfus"], config["contrast"]) == (1 if "BFU" in row else 3, False)
        assert table.loc[row, "auc"] == pytest.approx(auc_of(run / "oof.csv"))
    np.testing.assert_allclose(table["gain"][1:], table["auc"][1:] - table["auc"]["Baseline"], atol=1e-9)
    assert table["paper_auc"].iloc[[0, -1]].tolist() == [0.932, 0.957]
    assert set(table["paper_model"]) == {"efficientnet-b5"}

    assert api.ablate("table1", cohort / "records", tmp_path, **QUICK) == result
    api.ablate("phases", cohort / "records", tmp_path, **QUICK)
    assert " epoch " not in capsys.readouterr().err
    if shutil.which("pdflatex"):
        subprocess.run(
            ["pdflatex", "-halt-on-error", "table1.tex"], cwd=tmp_path, check=True, capture_output=True
        )


def test_each_backbone_gets_its_own_rows(cohort, tmp_path):
    small_backbone().save(tmp_path / "own.keras")
    settings = QUICK | {"backbone": ["tiny", str(tmp_path / "own.keras")], "epochs": (1, 0, 0)}
    rows = pd.DataFrame(api.ablate("phases", cohort / "records", tmp_path / "out", **settings)["rows"])
    first = rows[rows["row"] == "Phase 1"]
    expected = [auc_of(next(tmp_path.glob(f"out/runs/{name}*/mksa/oof.csv"))) for name in ("tiny", "own")]
    assert first["auc"].tolist() == pytest.approx(expected) and first["backbone"].is_unique


def test_more_context_images_help_where_only_siblings_reveal_a_melanoma(features, tmp_path, capsys):
    make_app(*cli.COMMANDS)(
        ["ablate", "context", "--records", str(features), "--out", str(tmp_path), "--set", "contrast=true"],
        standalone_mode=False,
    )
    assert "paper's AUC" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "context.csv", index_col="row", keep_default_na=False, na_values="")
    stored = pd.concat(map(pd.read_csv, tmp_path.glob("runs/*/cff-ccff/fold*/phase3/predictions.csv")))
    for row, column in {"Masked out": "masked", "Up to 5": "context_5", "Up to 32": "target"}.items():
        assert table.loc[row, "auc"] == pytest.approx(roc_auc_score(stored["label"], stored[column]))
    assert table.loc["Up to 32", "gain_low"] > 0.1
    assert table["paper_auc"].dropna().to_dict() == {"Up to 5": 0.891, "Up to 9": 0.9}

    # A gain counts only the pairs of images within a fold.
    def within_folds(run):
        folds = [one for _, one in pd.read_csv(tmp_path / f"runs/features/{run}/oof.csv").groupby("fold")]
        pairs = [one["label"].sum() * (1 - one["label"]).sum() for one in folds]
        return np.average([roc_auc_score(one["label"], one["score"]) for one in folds], weights=pairs)

    assert table.loc["Up to 32", "gain"] == pytest.approx(within_folds("cff-ccff") - within_folds("baseline"))


@pytest.mark.parametrize(
    ("study", "settings", "cause"),
    [
        ("table3", {}, "no study"),
        ("table1", {"mksa": False}, "mksa"),
        ("table1", {"config": "b0_frozen"}, "no epochs"),
        ("table1", {"backbone": ["tiny", "tiny"]}, "twice"),
        ("table1", {"backbone": ["tiny", "efficientnet-b9"]}, "efficientnet-b9"),
        ("table2", {"backbone": "tiny", "metadata": True}, "metadata"),
        ("context", {"cff": False, "ccff": False}, "cff"),
        ("context", {"architecture": "ci-net"}, "architecture"),
    ],
)
def test_a_study_that_would_mislead_or_fail_is_refused_before_training(
    cohort, tmp_path, study, settings, cause
):
    with pytest.raises(api.InputError, match=cause):
        api.ablate(study, cohort / "records", tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_a_users_file_is_not_replaced(features, tmp_path):
    (tmp_path / "context.csv").write_text("mine")
    with pytest.raises(api.InputError, match=r"context\.csv"):
        api.ablate("context", features, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

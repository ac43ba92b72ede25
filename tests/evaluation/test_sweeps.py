"""`evaluate`, `compare` and `blend` on several runs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.evaluation.sweeps import contrast_values
from tests.evaluation.making import command
from tests.making import odd_vectors


def labels_and_scores(run):
    rows = pd.concat(map(pd.read_csv, run.glob("fold*/phase3/predictions.csv")))
    return rows["label"], rows["target"]


def with_settings(run, copy, **settings):
    shutil.copytree(run, copy)
    described = json.loads((copy / "run.json").read_text())
    described["config"] |= settings
    (copy / "run.json").write_text(json.dumps(described))
    return copy


@pytest.fixture
def runs(study):
    return sorted(study.glob("runs/*"))


def test_figures_are_the_seeds_means_in_any_order_and_the_answer_comes_first(runs, capsys):
    result = api.evaluate(runs, resamples=100)
    aucs = [roc_auc_score(*labels_and_scores(run)) for run in runs]
    assert result["seeds"]["aucs"] == pytest.approx(aucs) and len(set(aucs)) == 3
    assert result["auc"] == result["seeds"]["mean"] == pytest.approx(np.mean(aucs))
    assert result["seeds"]["sd"] == pytest.approx(np.std(aucs, ddof=1))
    alone = [api.evaluate(run, resamples=100) for run in runs]
    for section, key in ("at_sensitivity", "specificity"), ("risk", "calibration_slope"), ("risk", "ece"):
        assert result[section][key] == pytest.approx(np.mean([one[section][key] for one in alone]))
    gains = [one["controls"]["no_context"]["gain"] for one in alone]
    assert result["controls"]["no_context"]["gain"] == pytest.approx(np.mean(gains))

    backwards = api.evaluate(runs[::-1], resamples=100)
    assert backwards["seeds"]["aucs"] == pytest.approx(aucs[::-1])
    assert all(backwards[key] == result[key] for key in result if key not in ("name", "seeds"))

    capsys.readouterr()
    command("evaluate", "--run", *runs, "--resamples", 100)
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith(f"AUC {result['auc']:.2f}") and second == result["verdict"]["sentence"]
    assert "over patients and 3 seeds" in second


def test_each_seed_scores_test_records_with_its_own_threshold(runs, tmp_path):
    table, vectors = odd_vectors(30, 4, seed=1)
    table = table.assign(image_name=table["image_name"] + "b", patient_id=table["patient_id"] + 100)
    test = api.prepare(features=vectors, table=table, out=tmp_path / "test", folds=1).path
    result = api.evaluate(runs[:2], test=test, resamples=100, out=tmp_path / "paper")
    details = [api.predict(run, records=test, details=True) for run in runs[:2]]
    assert result["seeds"]["aucs"] == pytest.approx(
        [roc_auc_score(table["target"], d["target"]) for d in details]
    )
    found = [one["flagged"][table["target"] == 1].mean() for one in details]
    assert result["at_sensitivity"]["sensitivity"] == pytest.approx(np.mean(found))
    for name in "cohort", "flow":
        assert set(pd.read_csv(tmp_path / f"paper/{name}.csv")["data"]) == {"development", "test"}


def test_runs_that_differ_in_more_than_seed_are_refused_with_the_differences(runs, tmp_path):
    other = with_settings(runs[1], tmp_path / "other", dropout=0.5, batch_size=7, precision="float32")
    with pytest.raises(
        api.InputError, match=r"other differs from .*: dropout is 0.5, not .*; batch_size is 7"
    ):
        api.evaluate([runs[0], other])
    with pytest.raises(api.InputError, match="all have seed 0"):
        api.evaluate([runs[0], runs[1], runs[0]])
    unfinished = with_settings(runs[1], tmp_path / "unfinished")
    shutil.rmtree(unfinished / "fold1")
    with pytest.raises(api.InputError, match="trained is phase 3 of fold 0, not phase 3 of folds 0, 1"):
        api.evaluate([runs[0], unfinished])


def test_one_seed_without_its_control_leaves_no_verdict(runs, tmp_path):
    alone = with_settings(runs[1], tmp_path / "alone", cache_dir="elsewhere")
    shutil.rmtree(alone / "no-context")
    verdict = api.evaluate([runs[0], alone], resamples=100)["verdict"]
    assert verdict["answer"] == "untested" and f"--run {alone} --controls" in verdict["sentence"]


def test_a_sweep_is_grouped_by_recipe_with_its_settings_and_partial_auc(runs, tmp_path, capsys):
    for run in runs:
        shutil.copytree(run, tmp_path / f"with-{run.name}")
        shutil.copytree(run / "no-context", tmp_path / f"without-{run.name}")
    (tmp_path / "notes.txt").write_text("not a run")
    command("compare", *sorted(tmp_path.iterdir()), "--json")
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert "notes.txt is left out" in printed.err and len(result["models"]) == 6
    assert result["models"][4]["settings"] == {"cff": False, "ccff": False, "seed": 1}
    ours, theirs = result["recipes"]
    assert theirs["models"] == [f"without-seed{seed}" for seed in range(3)] and "seed" not in ours["settings"]
    gain = api.evaluate(runs)["controls"]["no_context"]
    assert [-end for end in theirs["gain_ci"][::-1]] == pytest.approx(gain["gain_ci"])

    # ISIC 2024's metric is scikit-learn's partial AUC of the reversed problem, less McClish's scaling.
    labels, scores = labels_and_scores(runs[0])
    expected = 0.02 + 0.18 * (roc_auc_score(1 - labels, -scores, max_fpr=0.2) - 0.5) / 0.5
    low, high = result["models"][0]["pauc_ci"]
    assert low < result["models"][0]["pauc"] == pytest.approx(expected) and expected < high

    command("blend", *runs, "--no-metadata", "--out", tmp_path / "blend")
    assert "partial AUC" in capsys.readouterr().out
    assert all(one["pauc_ci"] for one in json.loads((tmp_path / "blend/blend.json").read_text())["blends"])


def test_keras_objects_are_shown_by_their_class_and_by_what_tells_them_apart():
    def serialised(class_name, **config):
        return {"module": "keras", "class_name": class_name, "config": config, "registered_name": None}

    adams = [serialised("Adam", beta_1=beta, amsgrad=False) for beta in (0.9, 0.5)]
    assert contrast_values([None, serialised("SGD", momentum=0.9), *adams]) == [
        "none",
        "SGD",
        "Adam(beta_1=0.9)",
        "Adam(beta_1=0.5)",
    ]


@pytest.mark.parametrize(
    ("folder", "shown"), [("theirs", ["ours", "theirs"]), ("ours", ["ours (1)", "ours (2)"])]
)
def test_other_records_are_shown_by_name_and_numbered_only_if_that_is_the_same(tmp_path, folder, shown):
    table, vectors = odd_vectors(30, 4)
    runs = [tmp_path / "first/run", tmp_path / "second/run"]
    for run, name, features in zip(runs, ("ours", folder), (vectors, vectors[:, ::-1]), strict=True):
        api.prepare(features=features, table=table, out=run.parent / name, folds=2)
        api.train(run.parent / name, run, phase=1)
    assert [one["settings"] for one in api.compare(runs)["models"]] == [{"records": name} for name in shown]

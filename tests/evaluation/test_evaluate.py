"""`evaluate`: its arguments, its JSON and its notes."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from tests.evaluation.making import FILE, FIXTURES, scored
from tests.making import python

RUN = {"run": FIXTURES / "v1/run"}


@pytest.fixture
def scores(cohort):
    table = pd.read_csv(cohort / "table.csv")
    return table[["image_name"]].assign(target=np.random.default_rng(0).normal(table["target"]))


def evaluate(scores, table, folder, **options):
    scores.to_csv(folder / "scores.csv", index=False)
    return api.evaluate(predictions=folder / "scores.csv", table=table, resamples=100, **options)


def test_json_alone_without_tensorflow_and_in_any_row_order(cohort, scores, tmp_path):
    expected, table = evaluate(scores, cohort / "table.csv", tmp_path), pd.read_csv(cohort / "table.csv")
    scores[::-1].to_csv(tmp_path / "scores.csv", index=False, sep=";", decimal=",")
    flags = "--predictions", tmp_path / "scores.csv", "--table", cohort / "table.csv", "--resamples", 100
    done = python("-X", "importtime", "-m", "ciffnet.evaluate", *flags, "--json")
    assert json.loads(done.stdout) == expected and " tensorflow" not in done.stderr
    assert expected["auc"] == pytest.approx(roc_auc_score(table["target"], scores["target"]))
    counts = table.groupby("patient_id")["target"].transform("size")
    assert expected["count_only_auc"] == pytest.approx(roc_auc_score(table["target"], -counts))
    women = table["sex"] == "female"
    assert expected["breakdown"]["sex"]["female"]["auc"] == pytest.approx(
        roc_auc_score(table["target"][women], scores["target"][women])
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s[1:], "no row for 1 of the table's .* images: SYNTHETIC_000000"),
        (lambda s: pd.concat([s, s[:1].assign(image_name="stray")]), "extra rows.*stray"),
        (lambda s: pd.concat([s, s[:1]]), "repeated images: SYNTHETIC_000000"),
        (lambda s: s.assign(target=s["target"].mask(s.index == 2)), "NaN, but SYNTHETIC_000002"),
        (lambda s: s.assign(score=-s["target"]), "one column of scores"),
    ],
)
def test_bad_rows_are_refused_by_name(cohort, scores, tmp_path, damage, message):
    with pytest.raises(api.InputError, match=message):
        evaluate(damage(scores), cohort / "table.csv", tmp_path)


def test_one_class_is_undefined(scores, tmp_path):
    scores.assign(target=0).to_csv(tmp_path / "table.csv", index=False)
    result = evaluate(scores, tmp_path / "table.csv", tmp_path, report=tmp_path / "report.html")
    assert (result["auc"], result["auc_ci"], result["pauc"]) == (None, None, None)
    assert "AUC undefined" in (tmp_path / "report.html").read_text()


def test_a_run_without_its_control_gets_no_verdict(trained):
    result = api.evaluate(trained.path, resamples=100)
    assert result["verdict"]["answer"] == "untested" and "--controls" in result["verdict"]["sentence"]
    assert result["auc"] == trained.summary(0, 3)["auc"] and "Only fold 0 of 2" in result["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (RUN | {"positive": "malignant"}, "holds labels of --positive melanoma"),
        (RUN | {"columns": {"score": "masked"}}, "--column has a use only with --predictions"),
        (RUN | {"allow_missing": True}, "--allow-missing has a use only"),
        (FILE | {"columns": ["score=mine"]}, "`columns` needs a dict, not a list"),
        (FILE | {"phase": 2}, "--phase has a use only with --run"),
        (FILE | {"records": FIXTURES / "v1/records"}, "--records has a use only"),
        (FILE | {"positive": "Melanoma"}, "must be melanoma or malignant, not 'Melanoma'"),
    ],
)
def test_no_argument_is_ignored(arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.evaluate(**arguments)


def test_a_sensitivity_that_misses_its_aim_is_explained():
    result = api.evaluate(**scored(12, 60), sensitivity=0.8)
    reached = result["at_sensitivity"]["sensitivity"]
    [sentence] = [one for one in result["notes"] if "threshold aims" in one]
    assert f"aims at 80% sensitivity and reaches {reached:.0%}" in sentence


@pytest.mark.parametrize(("age", "warned"), [(60, False), (720, True)])
def test_ages_that_cannot_be_years_are_warned_of(age, warned):
    given = scored(12, 60)
    notes = api.evaluate(**given | {"table": given["table"].assign(age=age)})["notes"]
    assert any("Ages must be in years" in one for one in notes) == warned

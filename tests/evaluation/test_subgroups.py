"""`evaluate --by`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from ciffnet import api
from ciffnet.evaluation.subgroups import group_numbers
from ciffnet.reporting.tables import evaluation_tables


def out_of_fold(run, study):
    folds = [pd.read_csv(path) for path in sorted(run.glob("fold*/phase3/predictions.csv"))]
    table = pd.read_csv(study / "table.csv", keep_default_na=False)[["image_name", "Skin type", "diameter"]]
    return pd.concat(folds).merge(table)


def auc_within_folds(rows):
    pairs, aucs = [], []
    for _, own in rows.groupby("fold"):
        pairs.append(own["label"].sum() * (1 - own["label"]).sum())
        aucs.append(roc_auc_score(own["label"], own["target"]))
    return np.average(aucs, weights=pairs)


def test_each_group_is_measured_at_the_threshold_that_all_share(study):
    run = study / "runs/seed0"
    result = api.evaluate(run, by="SKIN TYPE", resamples=100)
    rows, control = out_of_fold(run, study), out_of_fold(run / "no-context", study)
    flagged = rows["target"] >= np.take(result["at_sensitivity"]["thresholds"], rows["fold"])
    groups = result["breakdown"]["Skin type"]
    assert list(groups) == ["50% & more", "<b>ü ≥ 3</b>", "=1+1", "type_I", "unknown"]
    for name, found in groups.items():
        own = rows["Skin type"] == name.replace("unknown", "")
        labels, theirs = rows["label"][own], control[control["image_name"].isin(rows["image_name"][own])]
        assert (found["images"], found["positives"]) == (own.sum(), labels.sum())
        assert found["auc"] == pytest.approx(roc_auc_score(labels, rows["target"][own]))
        assert found["sensitivity"] == pytest.approx(recall_score(labels, flagged[own]))
        assert found["specificity"] == pytest.approx(recall_score(labels, flagged[own], pos_label=0))
        assert found["gain"] == pytest.approx(auc_within_folds(rows[own]) - auc_within_folds(theirs))
    assert all(groups["type_I"][f"{key}_ci"] for key in ("auc", "gain", "sensitivity", "calibration_slope"))


def test_a_column_that_was_not_kept_comes_from_the_table_by_name_and_a_small_group_says_so(study):
    table = pd.read_csv(study / "table.csv")[["centre", "image_name"]][::-1]
    result = api.evaluate(study / "runs/seed0", by=["centre"], table=table, resamples=100)
    south = result["breakdown"]["centre"]["south"]
    assert south["patients"] == 2 and south["auc_ci"] is None and "Too small" in south["note"]
    [row] = [row for row in evaluation_tables(result)["breakdown"].rows if row[0] == "centre: south"]
    assert "too few" in row[4]
    with pytest.raises(api.InputError, match="has no row for 3 of the"):
        api.evaluate(study / "runs/seed0", by=["centre"], table=table[3:])


def test_a_file_of_scores_gets_the_same_groups(study):
    scores = out_of_fold(study / "runs/seed0", study)[["image_name", "target", "fold"]]
    options = {"by": ["diameter"], "resamples": 100}
    ours = api.evaluate(study / "runs/seed0", **options)["breakdown"]["diameter"]
    theirs = api.evaluate(predictions=scores, table=study / "table.csv", allow_missing=True, **options)
    assert len(ours) == 4
    for name, found in theirs["breakdown"]["diameter"].items():
        assert found["auc"] == pytest.approx(ours[name]["auc"]) and "gain" not in found


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "skin_typ"}, "--by skin_typ: .* nearest names are: Skin type.* give the --table"),
        ({"by": "center", "table": "table.csv"}, "--by center: .* nearest names are: centre"),
        ({"table": "table.csv"}, "--table has a use only with --by"),
    ],
)
def test_an_unknown_column_is_refused_with_the_nearest(study, arguments, message, monkeypatch):
    monkeypatch.chdir(study)
    with pytest.raises(api.InputError, match=message):
        api.evaluate("runs/seed0", **arguments)


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        (range(100), {"under 25": 25, "25 to under 50": 25, "50 to under 75": 25, "75 and over": 25}),
        ([2, 1, 10, 2, np.nan], {"1": 1, "2": 2, "10": 1, "unknown": 1}),
        ([0] * 80 + list(range(1, 21)), {"under 1": 80, "1 and over": 20}),
        (
            range(2000, 2012),
            {"under 2003": 3, "2003 to under 2006": 3, "2006 to under 2009": 3, "2009 and over": 3},
        ),
    ],
)
def test_numbers_are_grades_or_quartile_bands(values, counts):
    groups = group_numbers(pd.Series(values, dtype=float)).cat.remove_unused_categories()
    assert list(groups.value_counts(sort=False).items()) == list(counts.items())


def test_a_group_of_one_class_has_an_interval_for_the_share_that_it_defines(study):
    result = api.evaluate(study / "runs/seed0", by="target", table=study / "table.csv", resamples=100)
    negatives, positives = result["breakdown"]["target"].values()
    assert negatives["specificity"] == result["at_sensitivity"]["specificity"] and negatives["specificity_ci"]
    assert positives["sensitivity_ci"] and positives["auc"] is positives["specificity"] is None

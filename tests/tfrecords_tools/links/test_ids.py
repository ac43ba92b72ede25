"""Ids in two spellings, ids that cannot be one person's, and the intervals of linked images."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ciffnet import api

SCORES = Path(__file__).parents[2] / "cases/scores"


def prepared(out, patients, **columns):
    table = pd.DataFrame({"patient_id": patients} | columns)
    table = table.assign(image_name=[f"image_{n}" for n in table.index], target=table.index % 2)
    features = np.random.default_rng(0).normal(size=(len(table), 4))
    records = api.prepare(features=features, table=table, out=out, folds=2)
    return records.rows.iloc[records.in_table_order()]


@pytest.mark.parametrize("column", ["patient_id", "lesion_id"])
@pytest.mark.parametrize(
    "spellings", [("{:04}", "{}"), ("{}", "{}.0"), ("P-{:03}", "p{}"), ("IP_{}", "ip {}"), ("{}.10", "{}.1")]
)
def test_two_spellings_of_an_id_share_a_fold(tmp_path, spellings, column):
    ids = [form.format(n) for form in spellings for n in range(1, 31)]
    columns = {"patients": ids} if column == "patient_id" else {"patients": [""] * 60, "lesion_id": ids}
    rows = prepared(tmp_path / "out", **columns)
    assert rows["fold"][:30].tolist() == rows["fold"][30:].tolist() and rows["group"].nunique() == 30


def test_different_ids_stay_apart(tmp_path):
    ids = ["1", "10", "100", "1-11", "11-1", "111", "A1", "B1", "1.5", "15", "李", "王"]
    assert prepared(tmp_path / "out", ids)["group"].nunique() == len(ids)


@pytest.mark.parametrize(
    ("patient", "columns"),
    [
        ("0", {"sex": ["male", "F", "", ""]}),
        ("999", {"age": [25, 70, 40, 40]}),
        ("?", {}),
        ("UNK", {}),
        ("anonymous", {}),
    ],
)
def test_a_patient_who_cannot_be_one_person_is_refused_by_name(tmp_path, patient, columns):
    with pytest.raises(api.InputError) as refusal:
        prepared(tmp_path / "out", [patient, patient, "a", "b"], **columns)
    assert repr(patient) in str(refusal.value) and "'a'" not in str(refusal.value)
    assert not (tmp_path / "out").exists()


def test_a_long_follow_up_and_unknown_details_are_one_person(tmp_path):
    details = {"age": [30, 55, -1, 999, 40], "sex": ["m", "Male", "unknown", "", "f"]}
    assert prepared(tmp_path / "out", [*"aaaab"], **details)["patient"].nunique() == 2


def test_six_images_of_each_lesion_give_the_intervals_of_one():
    one, six = (
        api.evaluate(predictions=SCORES / f"{n}-per-lesion.csv", table=SCORES / f"{n}-per-lesion-table.csv")
        for n in ("one", "six")
    )
    assert (six["images"], six["patients"]) == (480, 80)
    np.testing.assert_allclose(six["auc_ci"], one["auc_ci"], atol=0.01)
    for figures in ("at_sensitivity", "specificity_ci"), ("risk", "calibration_slope_ci"):
        widths = [np.ptp(result[figures[0]][figures[1]]) for result in (one, six)]
        assert widths[1] == pytest.approx(widths[0], rel=0.25)


def test_a_file_whose_folds_split_a_lesion_is_told_which_rows(capsys):
    scores = pd.read_csv(SCORES / "six-per-lesion.csv")
    scores["fold"] = np.where(scores["image_name"] == "l0_3", 1, scores.index // 6 % 2)
    api.evaluate(predictions=scores, table=SCORES / "six-per-lesion-table.csv", resamples=100)
    assert "l0_0 in fold 0, l0_3 in fold 1" in capsys.readouterr().err

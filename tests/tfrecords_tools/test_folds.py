import numpy as np
import pandas as pd
import pytest

from tfrecords_tools._support.errors import InputError
from tfrecords_tools.folds import assign_folds
from tfrecords_tools.links.groups import with_groups


def random_rows(rng, patients, twins):
    patient = np.repeat(np.arange(patients), np.clip(rng.lognormal(2, 0.9, patients), 1, 115).astype(int))
    unique = np.arange(len(patient)).astype(str)
    rows = pd.DataFrame(
        {"patient_id": patient.astype(str), "lesion_id": "", "source_hash": unique, "jpeg_hash": unique}
    )
    for column in ("lesion_id", "source_hash", "jpeg_hash"):
        for pair in range(twins):
            rows.loc[rng.choice(len(rows), 2), column] = f"twin{pair}"
    return with_groups(rows.assign(image_name=unique, target=(rng.random(len(rows)) < 0.03).astype(int)))


@pytest.mark.parametrize("seed", range(25))
def test_no_patient_or_duplicate_is_in_two_folds(seed):
    rng = np.random.default_rng(seed)
    rows, count = random_rows(rng, rng.integers(30, 80), 4), int(rng.integers(2, 6))
    rows["fold"] = assign_folds(rows, count, seed)
    assert set(rows["fold"]) == set(range(count))
    for column in ("patient_id", "lesion_id", "source_hash", "jpeg_hash"):
        assert rows[rows[column] != ""].groupby(column)["fold"].nunique().max() == 1


def test_folds_are_balanced():
    rows = random_rows(np.random.default_rng(0), 1000, 0)
    folds = rows.groupby(assign_folds(rows, 5, 0))
    assert np.ptp(folds["target"].sum()) <= 1
    assert np.ptp(folds.size()) < 0.03 * len(rows) / 5
    assert np.ptp(folds["patient_id"].nunique()) < 0.05 * 200


def test_given_folds_are_honoured_unless_they_split_a_patient():
    rows = random_rows(np.random.default_rng(0), 10, 0)
    rows["fold"] = rows["patient_id"].astype(int) % 3
    assert assign_folds(rows, 5, 0).tolist() == rows["fold"].tolist()
    rows.loc[0, "fold"] = 1
    with pytest.raises(InputError, match="0 of patient 0 in fold 1"):
        assign_folds(rows, 5, 0)

import numpy as np
import pandas as pd
import pytest

from ciffnet import api
from ciffnet.config import Config
from ciffnet.data.splits import make_split

PATIENTS = 200


def prepared(folder, name, lesions, seed):
    """Patients who are all alike in size, with every second lesion positive, and half of them in fold 0."""
    row = np.arange(PATIENTS * lesions)
    table = pd.DataFrame(
        {
            "image_name": [f"{name}_{n}" for n in row],
            "patient_id": [f"person_{n}" for n in row // lesions],
            "target": row % 2,
            "fold": row // lesions % 2,
        }
    )
    vectors = np.random.default_rng(seed).normal(size=(len(row), 2))
    return api.prepare(features=vectors, table=table, out=folder / name)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("splits"), "main", lesions=4, seed=0)


@pytest.fixture(scope="module")
def same_patients(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("splits"), "extra", lesions=2, seed=1)


def patients_of(records, rows):
    return set(records.rows["patient_id"].iloc[rows])


@pytest.mark.parametrize("monitor", ["auto", "inner", "train", "fold"])
@pytest.mark.parametrize("fold", [0, 1])
def test_extra_adds_no_patient_who_is_validated_on_or_held_out(records, same_patients, fold, monitor):
    split = make_split(records, [same_patients], fold, Config(monitor=monitor))
    assert split.monitor == monitor
    added = split.single_images[split.single_images >= len(records)] - len(records)
    judged = patients_of(records, split.validation) | patients_of(records, split.held_out)
    assert patients_of(same_patients, added) == set(records.rows["patient_id"]) - judged


@pytest.mark.parametrize("twentieths", [0, 1, 5, 10, 19])
def test_an_old_run_with_withhold_keeps_back_just_its_share_of_patients_who_are_alike(records, twentieths):
    split = make_split(records, [], 0, Config(monitor="train"), withheld=twentieths / 20)
    withheld = patients_of(records, split.train) - patients_of(records, split.single_images)
    assert len(withheld) == PATIENTS // 2 * twentieths // 20

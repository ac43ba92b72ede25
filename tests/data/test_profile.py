import numpy as np
import pandas as pd
import pytest

from ciffnet.data.profile import Profile


def cohort(seed, patients=60):
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), rng.integers(4, 12, patients))
    return pd.DataFrame(
        {
            "patient_id": patient.astype(str),
            "age": np.resize([20.0, 85, 40, 55, 60, 70], patients)[patient],
            "sex": rng.choice(["male", "female"], patients)[patient],
            "site": rng.choice(["torso", "upper extremity", ""], len(patient)),
        }
    )


def features(rows, seed):
    rng = np.random.default_rng(seed)
    return np.column_stack(
        [rng.normal(size=len(rows)), rng.lognormal(1.5, 0.4, len(rows)), rng.random(len(rows))]
    )


TRAINING, NEW = cohort(0), cohort(1, 30)
PROFILE = Profile.model_validate_json(Profile.of(TRAINING, features(TRAINING, 0)).model_dump_json())


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({"age": NEW["age"] * 12}, "column Age (y) has ages of 240 to 1020"),
        ({"age": 2020 - NEW["age"]}, "ages of 1935 to 2000"),
        ({"age": NEW["age"] / 90}, "and the training images' are 20 to 85"),
        ({"age": NEW["age"].mask(NEW.index == 3, 999)}, "ages of 999 to 999 for 1 image,"),
        ({"age": np.nan}, "have a known age, and 100% had one in training (20 to 85)"),
        ({"sex": "1"}, "column sex has values that the model never learnt"),
        ({"site": NEW["site"].replace("torso", "face")}, "'face'. It knows torso, upper extremity."),
        ({"patient_id": "clinic"}, f"number {len(NEW)} to {len(NEW)}, and in training 4 to 11"),
        ({"patient_id": NEW.index.astype(str)}, "number 1 to 1"),
    ],
)
def test_each_kind_of_unlike_input_is_named_if_the_model_uses_it(changes, doubt):
    rows = NEW.assign(**changes)
    assert doubt in " ".join(PROFILE.drift(rows, "t.csv", True, True, {"age": "Age (y)"}))
    assert PROFILE.drift(rows, "t.csv", metadata=False, counts=False) == []


def test_like_inputs_are_no_drift_for_a_cohort_or_one_patient_or_in_other_words():
    vectors = features(NEW, 1)
    worded = NEW.replace({"torso": "back", "upper extremity": "forearm"}).assign(
        site=lambda r: r["site"].replace("", "back")
    )
    for _, rows in [(None, worded), *worded.groupby("patient_id")]:
        assert PROFILE.drift(rows, "t.csv", True, True) == []
        assert PROFILE.feature_drift(rows, vectors[rows.index], list("abc"), "f.csv") == []


@pytest.mark.parametrize(
    ("change", "named"),
    [(lambda x: x * [1, 10, 1], "b"), (lambda x: x * [0.1, 1, 1], "a"), (lambda x: x[:, [2, 1, 0]], "c")],
)
def test_a_feature_in_other_units_or_another_place_is_named(change, named):
    [doubt] = PROFILE.feature_drift(NEW, change(features(NEW, 1)), list("abc"), "f.csv")
    assert f" {named} is " in doubt and doubt.count(", and was ") <= 2

import numpy as np
import pandas as pd
import pytest

from ciffnet.api import InputError
from ciffnet.blending.stacking import metadata_features
from ciffnet.runs.score_files import with_lesion_counts


def test_counts_beyond_the_trainings_count_as_its_largest(given):
    training = with_lesion_counts(given["table"])
    _, visits = metadata_features(with_lesion_counts(given["test_table"].assign(patient_id="one")), training)
    largest = training["patient_id"].value_counts().max()
    assert np.exp(visits[:, 0]) == pytest.approx(largest) and np.exp(visits[:, 3]).max() <= largest + 1e-9
    assert (visits[:, 1:3] == 1).all()  # Each training patient has one age, and so one visit.


def test_other_words_for_a_site_or_a_sex_give_the_same_scores(given, blended):
    words = {"torso": "Posterior torso", "head/neck": "scalp", "male": "man"}
    summary, scores = blended(test_table=given["test_table"].replace(words))
    assert summary["warnings"] == []
    pd.testing.assert_series_equal(scores, blended()[1])


@pytest.mark.parametrize(
    ("argument", "change", "message"),
    [
        ("test_table", {"age": lambda rows: rows["age"] * 12}, "test_table.csv, column age has ages of"),
        ("test_table", {"age": lambda rows: 2020 - rows["age"]}, "test_table.csv, column age has ages of 19"),
        ("test_table", {"age": lambda rows: rows["age"][:20]}, "20 of 600 images have a known age"),
        ("test_table", {"site": lambda rows: rows["site"].replace("torso", "Rumpf")}, "'rumpf'"),
        (
            "test_table",
            {"patient_id": "clinic", "sex": "male", "age": 50},
            "the lesions of 1 patient number 600",
        ),
        ("table", {"age": lambda rows: rows["age"] * 12}, "labelled images, column age has ages of"),
    ],
)
def test_metadata_unlike_the_trainings_is_warned_of_if_it_is_used(given, blended, argument, change, message):
    changed = {argument: given[argument].assign(**change)}
    assert message in blended(**changed)[0]["warnings"][0]
    assert blended(**changed, no_metadata=True)[0]["warnings"] == []


@pytest.mark.parametrize("column", ["age", "site", "patient_id"])
def test_a_test_table_needs_only_the_columns_that_the_blend_learnt_from(given, blended, column):
    with pytest.raises(InputError, match=f"test_table.csv have no {column}"):
        blended(test_table=given["test_table"].drop(columns=column))
    assert blended(table=given["table"].drop(columns=column))[0]["warnings"] == []


def test_a_column_that_is_filled_only_for_melanomas_is_refused(given, blended):
    table = given["table"].assign(site=np.where(given["table"]["target"], "torso", ""))
    with pytest.raises(InputError, match="column site gives the labels away"):
        blended(table=table)
    assert blended(table=table, no_metadata=True)[0]["written"] == "weighted"

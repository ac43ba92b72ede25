"""`blend`: its figures, and the metadata that it learns from."""

import numpy as np
import pandas as pd
import pytest

from ciffnet import api
from ciffnet.api import InputError
from ciffnet.evaluation.blending import metadata_features
from ciffnet.evaluation.score_files import with_lesion_counts
from tests.evaluation.making import score_files, written_auc


def test_a_blend_nears_the_best_possible_on_unseen_images_and_metadata_adds_to_it(tmp_path):
    (train, labels), (test, unseen) = (
        score_files(tmp_path, [1, 1, 0], n, name) for n, name in enumerate("ab")
    )
    plain = api.blend(**train, out=tmp_path / "plain", no_metadata=True, submission=test["predictions"])
    # Two independent signals of one standard deviation allow an AUC of Φ(1).
    assert written_auc(tmp_path / "plain/submission.csv", unseen) == pytest.approx(0.841, abs=0.025)
    assert written_auc(tmp_path / "plain/oof.csv", labels) == pytest.approx(plain["blends"][-1]["auc"])
    assert abs(plain["weights"]["a2"]) < plain["weights"]["a0"] / 5 and plain["blends"][-1]["gain_ci"][0] > 0
    api.blend(**train, out=tmp_path / "all", submission=test["predictions"], test_table=test["table"])
    assert written_auc(tmp_path / "all/submission.csv", unseen) > 0.02 + written_auc(
        tmp_path / "plain/submission.csv", unseen
    )
    for options, message in [
        ({"submission": test["predictions"]}, "--test-table, or --no-metadata"),
        ({"submission": test["predictions"][:2]}, "one --submission for each"),
        (
            {"submission": [*test["predictions"][:2], train["predictions"][2]], "no_metadata": True},
            "differ in",
        ),
        ({}, "earlier blend"),
    ]:
        with pytest.raises(api.InputError, match=message):
            api.blend(**train, out=tmp_path / "all", **options)


def test_pure_noise_blends_to_chance(tmp_path):
    """Fitted on all rows, 40 such models would reach about 0.59."""
    result = api.blend(**score_files(tmp_path, [0] * 40)[0], out=tmp_path / "out", no_metadata=True)
    assert all(one["auc"] < 0.54 for one in result["blends"])


def test_a_run_is_blended_and_scores_the_test_records_itself(trained, tmp_path):
    records = trained.find(trained.description.records)
    other = trained.predictions(1)[["image_name", "target"]]
    other.to_csv(tmp_path / "other.csv", index=False)
    trained.images.to_csv(tmp_path / "table.csv", index=False)
    given = {"predictions": tmp_path / "other.csv", "table": tmp_path / "table.csv", "out": tmp_path / "out"}
    given |= {"submission": tmp_path / "other.csv", "test_records": records.path, "allow_missing": True}
    assert list(api.blend(trained.path, **given)["weights"]) == ["run", "other"]
    assert (
        pd.read_csv(tmp_path / "out/submission.csv")["image_name"].tolist()
        == other["image_name"].sort_values().tolist()
    )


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
        ("test_table", {"age": lambda rows: rows["age"] * 12}, "test_table, column age has ages of"),
        ("test_table", {"age": lambda rows: 2020 - rows["age"]}, "test_table, column age has ages of 19"),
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
    with pytest.raises(InputError, match=f"test_table have no {column}"):
        blended(test_table=given["test_table"].drop(columns=column))
    assert blended(table=given["table"].drop(columns=column))[0]["warnings"] == []


def test_a_column_that_is_filled_only_for_melanomas_is_refused(given, blended):
    table = given["table"].assign(site=np.where(given["table"]["target"], "torso", ""))
    with pytest.raises(InputError, match="column site gives the labels away"):
        blended(table=table)
    assert blended(table=table, no_metadata=True)[0]["written"] == "weighted"

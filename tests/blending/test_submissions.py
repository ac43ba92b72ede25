import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from ciffnet.api import InputError
from tests.blending.making import compare


def as_frames(scores, **columns):
    return {
        name: pd.DataFrame({key: make(one) for key, make in columns.items()}) for name, one in scores.items()
    }


@pytest.mark.parametrize(
    ("asked", "members", "submissions"),
    [
        ("p1", {"p1": lambda p: p, "target": lambda p: 1 - p}, None),
        ("mel+bcc", {"mel": lambda p: p * 0, "bcc": lambda p: p, "nv": lambda p: 1 - p}, None),
        ("p1", {"p1": lambda p: p, "p0": lambda p: 1 - p}, {"target": lambda p: p}),
    ],
)
def test_the_named_column_is_read_in_submissions_too(given, blended, asked, members, submissions):
    summary, scores = blended(
        predictions=as_frames(given["predictions"], **members),
        submission=as_frames(given["submission"], **submissions or members),
        columns={"score": asked},
    )
    assert summary["warnings"] == []
    pd.testing.assert_series_equal(scores, blended()[1])


def test_a_submission_with_several_columns_but_not_the_named_one_is_refused(given, blended):
    with pytest.raises(InputError, match=r"score=score: submission.b3\.csv has no such column"):
        blended(
            submission=as_frames(given["submission"], target=lambda p: 1 - p, p1=lambda p: p),
            columns={"score": "score"},
        )


def test_the_named_column_of_image_names_is_read_in_submissions_too(given, blended):
    renamed = {key: given[key].rename(columns={"image_name": "Photo"}) for key in ("table", "test_table")}
    for key in "predictions", "submission":
        renamed[key] = {name: one.rename_axis("Photo") for name, one in given[key].items()}
    pd.testing.assert_series_equal(blended(**renamed, columns={"image_name": "Photo"})[1], blended()[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scores: scores["b5"] * 0 + 0.5, r"Column score of submission\['b5'\] is 0.5 for every image"),
        (lambda scores: scores["b3"][::-1], "hold the same scores, though b3 and b5 differ"),
        (lambda scores: scores["b5"][1:], "differ in these images: test_0"),
        (lambda scores: scores["b5"].mask(scores["b5"].index == "test_7"), "finite numbers.* test_7 has ''"),
        (lambda scores: pd.concat([scores["b5"], scores["b5"][:1]]), "repeated images: test_0"),
        (lambda scores: scores["b5"][:0], "no rows"),
        (lambda scores: scores["b5"].reset_index(drop=True), "no column of image names"),
    ],
)
def test_a_useless_submission_is_refused_and_nothing_is_written(given, blended, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        blended(submission=given["submission"] | {"b5": change(given["submission"])})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (logit, "submission['b3'] has logits"),
        (lambda p: p * 100, "submission['b3'] has percentages"),
        (lambda p: p.round(), "submission['b3'] has predicted classes"),
        (lambda p: 1 - p, "submission['b3'] has a median of 0.9"),
        (lambda p: p.set_axis(np.roll(p.index, 1)), "do not correlate as their members' do"),
    ],
)
def test_scores_unlike_their_members_are_warned_of(given, blended, capsys, change, message):
    summary, _ = blended(submission=given["submission"] | {"b3": change(given["submission"]["b3"])})
    assert message in summary["warnings"][0] and message in capsys.readouterr().err


def test_a_wrong_order_is_warned_of_and_the_right_one_is_not(given, blended):
    members, (b3, b5, vit) = list(given["predictions"].values()), given["submission"].values()
    [warning] = blended(predictions=members, submission=[b5, b3, vit])[0]["warnings"]
    assert "submission 1.csv are more like those of predictions 2 than of predictions 1" in warning
    assert blended(predictions=members, submission=[b3, b5, vit])[0]["warnings"] == []


def test_out_of_fold_scores_and_too_few_images_as_submissions_are_warned_of(given, blended):
    summary, _ = blended(submission=given["predictions"], test_table=given["table"])
    assert "600 of 600 images" in summary["warnings"][0]
    summary, _ = blended(submission={name: one[:5] for name, one in given["submission"].items()})
    few, unscored = summary["warnings"]
    assert "no submission scores 595 images" in unscored and "only 5 images" in few


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: 1 - p, "odd has an AUC under 0.5"),
        (lambda p: p * 0 + 0.5, "odd gives every image one score"),
        (logit, "b3 and odd rank all images alike"),
    ],
)
def test_a_member_that_is_reversed_constant_or_a_copy_is_warned_of(given, change, message):
    predictions = given["predictions"] | {"odd": change(given["predictions"]["b3"])}
    assert message in compare(predictions=predictions, table=given["table"])["notes"][0]

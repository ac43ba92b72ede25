import pandas as pd
import pytest

from ciffnet.api import InputError
from ciffnet.blending.pairing import pair


@pytest.mark.parametrize(
    ("members", "submissions", "places", "by"),
    [
        ("oof_b3 oof_b5", "sub-B5 sub-B3", [1, 0], "name"),
        ("b3Oof b5Oof", "b5Test b3Test", [1, 0], "name"),
        ("oof_b3 oof_b3_large", "test_b3_large test_b3", [1, 0], "name"),
        ("m_0_1 m_1_0 m_1_1", "t_1_1 t_1_0 t_0_1", [2, 1, 0], "name"),
        ("b3/oof b5/oof", "b5/test b3/test", [1, 0], "name"),
        ("b3/val_0.91 b5/val_0.93", "b5/last b3/best", [1, 0], "name"),
        ("first second", "x y", [0, 1], "order"),
    ],
)
def test_names_tell_whose_a_submission_is(members, submissions, places, by):
    members, submissions = ([f"{name}.csv" for name in names.split()] for names in (members, submissions))
    found = [(one.submission.path.as_posix(), one.by) for one in pair(members, submissions)]
    assert found == [(submissions[place], by) for place in places]


def test_names_that_tell_only_some_pairs_and_contradict_the_order_are_refused():
    with pytest.raises(InputError, match="sub_1 is named like oof_1, but stands in the place of oof_0's"):
        pair(["oof_0.csv", "oof_1.csv", "oof_2.csv"], ["sub_1.csv", "sub_2.csv", "sub_3.csv"])


def test_dicts_of_files_are_paired_by_key_whatever_the_files_are_called(given, blended, tmp_path, capsys):
    files = {"predictions": {}, "submission": {}}
    for argument, file_names in ("predictions", "xyz"), ("submission", "zxy"):
        for (name, scores), file_name in zip(given[argument].items(), file_names, strict=True):
            files[argument][name] = tmp_path / f"{argument}_{file_name}.csv"
            scores.rename("score").to_csv(files[argument][name])
    summary, scores = blended(**files | {"submission": dict(reversed(files["submission"].items()))})
    assert list(summary["weights"]) == ["b3", "b5", "vit"]
    assert "Test scores of b5: column score of submission['b5'], paired by key." in capsys.readouterr().err
    pd.testing.assert_series_equal(scores, blended()[1])


def test_dicts_with_other_keys_are_refused(given, blended):
    with pytest.raises(InputError, match=r"'B3', 'B5', 'VIT'], and `predictions` has \['b3', 'b5', 'vit'"):
        blended(submission={name.upper(): one for name, one in given["submission"].items()})


def test_a_key_without_scores_is_refused(given, blended):
    with pytest.raises(InputError, match="`submission` has None for 'b5'"):
        blended(submission=given["submission"] | {"b5": None})


def test_the_places_in_a_list_of_frames_are_not_taken_for_names(given, blended):
    numbered = dict(zip([3, 2, 1], given["predictions"].values(), strict=True))
    summary, scores = blended(predictions=numbered, submission=list(given["submission"].values()))
    assert [one["by"] for one in summary["submissions"]] == ["order"] * 3
    pd.testing.assert_series_equal(scores, blended()[1])


def test_one_file_twice_is_refused():
    with pytest.raises(InputError, match=r"has x\.csv twice"):
        pair(["a.csv", "b.csv"], ["x.csv", "other/../x.csv"])

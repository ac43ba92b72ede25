"""How `blend` pairs submissions with models, and what it refuses or warns of."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from ciffnet import api
from ciffnet.api import InputError


def write_files(folder, names, scores):
    paths = [folder / f"{name}.csv" for name in names.split()]
    for path, one in zip(paths, scores.values(), strict=False):
        path.parent.mkdir(exist_ok=True)
        one.rename("score").to_csv(path)
    return paths


@pytest.mark.parametrize(
    ("models", "submissions"),
    [
        ("oof_b3 oof_b5", "sub-B3 sub-B5"),
        ("b3Oof b5Oof", "b3Test b5Test"),
        ("oof_b3 oof_b3_large", "test_b3 test_b3_large"),
        ("m_0_1 m_1_0 m_1_1", "t_0_1 t_1_0 t_1_1"),
        ("b3/oof b5/oof", "b3/test b5/test"),
        ("b3/val_0.91 b5/val_0.93", "b3/best b5/last"),
    ],
)
def test_files_are_paired_in_order_and_refused_where_their_names_say_otherwise(
    given, blended, tmp_path, capsys, models, submissions
):
    models = write_files(tmp_path, models, given["predictions"])
    submissions = write_files(tmp_path, submissions, given["submission"])
    with pytest.raises(InputError, match="is named like"):
        blended(predictions=models, submission=submissions[::-1])
    summary, scores = blended(predictions=models, submission=submissions)
    assert capsys.readouterr().err.count("paired in the order given") == len(models)
    by_key = {key: dict(list(given[key].items())[: len(models)]) for key in ("predictions", "submission")}
    pd.testing.assert_series_equal(scores, blended(**by_key)[1])
    assert summary["warnings"] == []


def test_names_that_say_nothing_leave_the_order_and_one_that_is_out_of_place_is_refused(
    given, blended, tmp_path
):
    models = write_files(tmp_path, "oof_0 oof_1 oof_2", given["predictions"])
    summary, _ = blended(predictions=models, submission=write_files(tmp_path, "z x y", given["submission"]))
    assert [one["source"] for one in summary["submissions"]] == ["z.csv", "x.csv", "y.csv"]
    with pytest.raises(InputError, match="sub_1 is named like oof_1"):
        blended(
            predictions=models, submission=write_files(tmp_path, "sub_1 sub_2 sub_3", given["submission"])
        )


def test_one_file_twice_is_refused(blended):
    with pytest.raises(InputError, match=r"x\.csv is given twice"):
        blended(predictions=["a.csv", "b.csv"], submission=["x.csv", "other/../x.csv"])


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


def as_frames(scores, **columns):
    return {
        name: pd.DataFrame({key: make(one) for key, make in columns.items()}) for name, one in scores.items()
    }


@pytest.mark.parametrize(
    ("asked", "models", "submissions"),
    [
        ("p1", {"p1": lambda p: p, "target": lambda p: 1 - p}, None),
        ("mel+bcc", {"mel": lambda p: p * 0, "bcc": lambda p: p, "nv": lambda p: 1 - p}, None),
        ("p1", {"p1": lambda p: p, "p0": lambda p: 1 - p}, {"target": lambda p: p}),
    ],
)
def test_the_named_column_is_read_in_submissions_too(given, blended, asked, models, submissions):
    summary, scores = blended(
        predictions=as_frames(given["predictions"], **models),
        submission=as_frames(given["submission"], **submissions or models),
        columns={"score": asked},
    )
    assert summary["warnings"] == []
    pd.testing.assert_series_equal(scores, blended()[1])


def test_a_submission_with_several_columns_but_not_the_named_one_is_refused(given, blended):
    with pytest.raises(InputError, match=r"score=score: b3 has no such column"):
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


def test_out_of_fold_scores_and_too_few_images_as_submissions_are_warned_of(given, blended):
    summary, _ = blended(submission=given["predictions"], test_table=given["table"])
    assert "600 of 600 images" in summary["warnings"][0]
    summary, _ = blended(submission={name: one[:5] for name, one in given["submission"].items()})
    few, unscored = summary["warnings"]
    assert "no submission scores 595 images" in unscored and "only 5 images" in few


@pytest.mark.parametrize("change", [lambda p: 1 - p, lambda p: p.set_axis(np.roll(p.index, 1))])
def test_scores_that_are_reversed_or_beside_the_wrong_names_are_warned_of(given, blended, capsys, change):
    summary, _ = blended(submission=given["submission"] | {"b3": change(given["submission"]["b3"])})
    [warning] = summary["warnings"]
    assert "do not correlate" in warning and warning in capsys.readouterr().err


@pytest.mark.parametrize("change", [logit, lambda p: p * 100])
def test_a_submissions_scale_changes_nothing(given, blended, change):
    summary, scores = blended(submission=given["submission"] | {"b3": change(given["submission"]["b3"])})
    assert summary["warnings"] == []
    pd.testing.assert_series_equal(scores, blended()[1])


def test_eleven_public_models_get_no_warning_in_order_and_are_refused_out_of_it(sample_data, tmp_path):
    files = sorted(sample_data.glob("isic2020/public_scores/oof_*.csv"))
    if not files:
        pytest.skip("The sample data has no public scores")
    submissions = [file.with_name(file.name.replace("oof", "submission")) for file in files]
    given = {"predictions": files, "table": sample_data / "isic2020/tables/train.csv", "out": tmp_path}
    given |= {"allow_missing": True, "no_metadata": True}
    assert api.blend(**given, submission=submissions)["warnings"] == []
    for one, other in combinations(submissions, 2):
        swapped = [{one: other, other: one}.get(file, file) for file in submissions]
        with pytest.raises(InputError, match="is named like"):
            api.blend(**given, submission=swapped)

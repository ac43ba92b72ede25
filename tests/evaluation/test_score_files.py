"""Which column of a file is read as the score, and how the file is joined to its labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ciffnet import api
from ciffnet.evaluation.score_files import from_file, read_labels, read_test_scores
from tests.evaluation.making import CASES, command
from tfrecords_tools.tables.files import as_sources
from tfrecords_tools.tables.frames import RowNames

TABLE = CASES / "labels.csv"
CLEAN = pd.read_csv(CASES / "label-beside-score.csv")
LABEL, SCORE = CLEAN["target"], CLEAN["oof_mel"]
PREDICTED, WRONG = (SCORE > 0.5).astype(int), LABEL.mask(LABEL.index == 3, 1)


def read(folder, columns, score=None, positive="melanoma", **saving):
    CLEAN[["image_name"]].assign(**columns).to_csv(folder / "scores.csv", **{"index": False} | saving)
    table, scores = as_sources([TABLE, folder / "scores.csv"], "files")
    labels = read_labels([table], scores, positive, score and {"score": score}, None)
    return from_file(scores, labels, allow_missing=False)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("label-beside-score", "oof_mel"),
        ("probability-and-prediction", "probability"),
        ("per-class", "MEL"),
        ("no-header", "column_2"),
    ],
)
def test_the_cases_give_the_right_auc_and_name_their_column(name, column, capsys):
    result = api.evaluate(predictions=CASES / f"{name}.csv", table=TABLE)
    assert (result["auc"], result["score_column"]) == (0.84375, column)
    command("evaluate", "--predictions", CASES / f"{name}.csv", "--table", TABLE)
    output = capsys.readouterr().out
    assert f"from column {column}." in output and "No intervals: with fewer than" in output


@pytest.mark.parametrize(
    ("columns", "used"),
    [
        ({"target": SCORE}, "target"),
        ({"effnet": SCORE}, "effnet"),
        ({"target": LABEL, "pred": SCORE, "fold": LABEL.index % 2}, "pred"),
        ({"score": LABEL, "effnet": SCORE}, "effnet"),
        ({"prediction": LABEL + 1.0, "effnet": SCORE, "age": 50.5}, "effnet"),
        ({"y_true": LABEL == 1, "y_pred": PREDICTED, "y_prob": SCORE}, "y_prob"),
        ({"target": np.where(LABEL, 6, LABEL.index % 4), "pred": SCORE}, "pred"),
        ({"target": PREDICTED, "probability": SCORE}, "probability"),
        ({"target": SCORE, "label": LABEL, "masked": 1 - SCORE}, "target"),
        ({"prob_nv": 1 - SCORE, "prob_mel": SCORE, "MEL": LABEL}, "prob_mel"),
        ({"P(benign)": 1 - SCORE, "P(malignant)": SCORE}, "P(malignant)"),
        ({"non_melanoma": 1 - SCORE, "melanoma": SCORE}, "melanoma"),
        ({"MEL": SCORE, "NV": 1 - SCORE, "pred": SCORE}, "MEL"),
        ({"pred": SCORE, "mel_thick_mm": 1 - SCORE}, "pred"),
    ],
)
def test_the_score_is_found_among_other_columns(tmp_path, columns, used):
    found = read(tmp_path, columns)
    assert found.column == used and found.rows["score"].tolist() == SCORE.tolist()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"target": LABEL}, "target holds the table's labels"),
        ({"probability": LABEL * 1.0}, "probability holds the table's labels"),
        ({"anything": 1 - LABEL}, "anything holds the table's labels"),
        ({"label": WRONG}, "needs one column of scores"),
        ({"target": WRONG, "sex": "male"}, "needs one column of scores"),
        ({"target": WRONG, "pred": SCORE}, "Column target .* contradicts the table's label for img03"),
        ({"truth": np.where(WRONG, "malignant", "benign"), "oof": SCORE}, "contradicts .* img03"),
        ({"class_0_oof": 1 - SCORE, "class_1_oof": SCORE}, "class_0_oof, class_1_oof.*--column score=NAME"),
        ({"logit_a": SCORE, "logit_b": -SCORE}, "logit_a, logit_b.*--column score=NAME"),
        ({"prob_benign": 1 - SCORE}, "prob_benign.*--column score=NAME"),
        ({"target": LABEL, "row": LABEL.index, "note": "x"}, "--column score=NAME"),
        ({"MEL": SCORE, "NV": 1 - SCORE, "probability": np.maximum(SCORE, 1 - SCORE)}, "--column score=NAME"),
        (
            {"prediction": PREDICTED, "probability": np.maximum(SCORE, 1 - SCORE)},
            "confidence in either class",
        ),
    ],
)
def test_labels_and_ambiguous_columns_are_refused(tmp_path, columns, message):
    with pytest.raises(api.InputError, match=message):
        read(tmp_path, columns)


def test_a_named_column_is_used_unless_it_holds_the_labels(tmp_path):
    columns = {"target": LABEL, "class_0": 1 - SCORE, "Class 1": SCORE}
    assert read(tmp_path, columns, "Class 1").rows["score"].tolist() == SCORE.tolist()
    for name, message in {"target": "has the labels there", "absent": "no such column"}.items():
        with pytest.raises(api.InputError, match=message):
            read(tmp_path, columns, name)


def test_melanomas_column_is_not_taken_for_all_cancers(tmp_path):
    columns = {"MEL": SCORE / 4, "BCC": 3 * SCORE / 4, "NV": 1 - SCORE}
    with pytest.raises(api.InputError, match=r"score=NAME\+NAME"):
        read(tmp_path, columns, positive="malignant")
    assert read(tmp_path, columns, "MEL+BCC", "malignant").rows["score"].tolist() == pytest.approx(
        list(SCORE)
    )


@pytest.mark.parametrize("scores", [PREDICTED, (SCORE * 5).round().astype(int), SCORE.rank(), 0 * PREDICTED])
@pytest.mark.parametrize("name", ["target", "prediction", "reader"])
def test_predicted_classes_and_ratings_serve_where_there_is_nothing_finer(tmp_path, name, scores):
    assert read(tmp_path, {name: scores}).rows["score"].tolist() == scores.tolist()


@pytest.mark.parametrize(
    "saving",
    [
        {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": "\t", "quoting": 1},
        {"sep": " "},
    ],
)
def test_files_without_a_header(tmp_path, saving):
    found = read(tmp_path, {"label": LABEL, "score": SCORE}, header=False, **saving)
    assert found.rows["score"].tolist() == SCORE.tolist()


def test_a_title_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "scores.csv").write_text("My scores\n" + (CASES / "no-header.csv").read_text())
    with pytest.raises(api.InputError, match="With no header, line 1 must name"):
        api.evaluate(predictions=tmp_path / "scores.csv", table=TABLE)


def test_a_file_that_covers_part_of_the_table(tmp_path):
    kept = CLEAN.drop([0, 2, 5])
    kept.to_csv(tmp_path / "part.csv", index=False)
    with pytest.raises(api.InputError, match="no row for 3 of the table's 12 images: img00.*--allow-missing"):
        api.evaluate(predictions=tmp_path / "part.csv", table=TABLE)
    result = api.evaluate(predictions=tmp_path / "part.csv", table=TABLE, allow_missing=True)
    assert result["auc"] == pytest.approx(roc_auc_score(kept["target"], kept["oof_mel"]))
    assert (result["images"], result["left_out"], result["positives_left_out"]) == (9, 3, 1)
    assert "3 rows of the table, 1 positive" in result["notes"][1]
    # In the whole table every patient has two lesions. img04 is left with no sibling to rank against.
    assert result["count_only_auc"] == 0.5 and result["within_patient"]["compared"] == 2


def test_the_files_folds_come_before_the_tables(tmp_path):
    pd.read_csv(TABLE).assign(fold=0).to_csv(tmp_path / "table.csv", index=False)
    CLEAN.assign(fold=LABEL.index // 6).to_csv(tmp_path / "scores.csv", index=False)
    result = api.evaluate(predictions=tmp_path / "scores.csv", table=tmp_path / "table.csv")
    assert result["auc_within_folds"] == (6 + 7) / (8 + 8) and len(result["folds"]) == 2


def test_a_public_out_of_fold_file(sample_data):
    path, table = (
        sample_data / "isic2020" / n for n in ("public_scores/oof_384_ef6_00.csv", "tables/train.csv")
    )
    result = api.evaluate(predictions=path, table=table, allow_missing=True, resamples=100)
    own = pd.read_csv(path)
    assert result["auc"] == pytest.approx(roc_auc_score(own["target"], own["pred"]))
    assert (result["score_column"], result["left_out"], result["positives"]) == ("pred", 434, 581)


def test_a_submission_is_read_by_its_models_columns(tmp_path):
    submission = pd.DataFrame({"Photo": CLEAN["image_name"], "target": 1 - SCORE, "Mine": SCORE})
    submission.to_csv(tmp_path / "both.csv", index=False)
    CLEAN[["image_name"]].assign(target=SCORE).to_csv(tmp_path / "kaggle.csv", index=False)
    for name in "both", "kaggle":
        _, found = read_test_scores(
            *as_sources(tmp_path / f"{name}.csv", "submission"),
            "melanoma",
            {"image_name": "photo", "score": "mine"},
            RowNames(),
        )
        assert found.to_dict() == dict(zip(CLEAN["image_name"], SCORE, strict=True))


@pytest.mark.parametrize(
    ("columns", "score", "message"),
    [
        ({"MEL": SCORE}, "MEL+mel", "names a column twice"),
        ({"pred": SCORE, "Fold": 0.5}, None, "Column Fold .* needs a fold number for img00"),
        ({"My Score": SCORE.mask(SCORE.index == 2)}, None, "Column My Score .* img02 has ''"),
    ],
)
def test_odd_columns_are_refused_as_typed(tmp_path, columns, score, message):
    with pytest.raises(api.InputError, match=message):
        read(tmp_path, columns, score)


def test_renaming_images_that_have_no_patients_changes_no_figure():
    rng = np.random.default_rng(0)
    labels = (rng.random(120) < 0.3).astype(int)
    scores = 1 / (1 + np.exp(-rng.normal(labels)))

    def figures(numbers):
        table = pd.DataFrame({"image_name": [f"lesion{n}" for n in numbers], "target": labels})
        found = api.evaluate(predictions=table.assign(target=scores), table=table, resamples=100)
        return [*found["auc_ci"], found["at_sensitivity"]["specificity"], found["risk"]["brier"]]

    assert figures(rng.permutation(120)) == pytest.approx(figures(range(120)), abs=1e-9)


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"target": LABEL, "oof": SCORE}, None),
        ({"label": LABEL == 1, "target": SCORE}, None),
        ({"dx": np.where(LABEL, "mel", "nv"), "MEL": SCORE, "NV": 1 - SCORE}, None),
        ({"biopsy": LABEL, "pred": SCORE}, {"target": "biopsy"}),
    ],
)
def test_a_file_that_holds_its_labels_needs_no_table(columns, named):
    scores = CLEAN[["image_name"]].assign(patient_id=LABEL.index // 2, age=47.5, **columns)
    result = api.evaluate(predictions=scores, columns=named, resamples=100)
    assert (result["auc"], result["patients"]) == (pytest.approx(roc_auc_score(LABEL, SCORE)), 6)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"target": SCORE}, "has no labels.*--table"),
        ({"y_pred": PREDICTED, "y_prob": SCORE}, "has no labels"),
        ({"y_true": LABEL.mask(LABEL.index == 11, 4), "y_prob": SCORE}, "img11 has '4'"),
        ({"y_true": LABEL, "y_pred": PREDICTED, "y_prob": SCORE.mask(LABEL.index < 6)}, "img00 has ''"),
        ({"target": PREDICTED, "probability": SCORE}, "may hold predicted classes"),
        ({"label": LABEL, "y_true": WRONG, "pred": SCORE}, "they differ: label, y_true.*target=NAME"),
    ],
)
def test_a_files_own_labels_are_never_guessed(columns, message):
    with pytest.raises(api.InputError, match=message):
        api.evaluate(predictions=CLEAN[["image_name"]].assign(**columns))


def test_compare_takes_each_files_own_labels():
    one, other = (CLEAN[["image_name"]].assign(y_true=LABEL, pred=own) for own in (SCORE, SCORE.round(1)))
    aucs = [model["auc"] for model in api.compare(predictions=[one, other])["models"]]
    assert aucs == pytest.approx([roc_auc_score(LABEL, own["pred"]) for own in (one, other)])
    with pytest.raises(api.InputError, match="disagree on the label of img03"):
        api.compare(predictions=[one, other.assign(y_true=WRONG)])


def test_unlabelled_lesions_need_no_score_and_are_in_no_figure():
    known = ~LABEL.index.isin([1, 2, 5])
    table = pd.read_csv(TABLE).assign(target=LABEL.where(known))
    scores = CLEAN[["image_name"]].assign(pred=SCORE)
    for given in scores, scores[known], scores.assign(pred=SCORE.where(known)):
        result = api.evaluate(predictions=given, table=table, resamples=100)
        assert result["auc"] == pytest.approx(roc_auc_score(LABEL[known], SCORE[known]))
        assert (result["images"], result["left_out"]) == (9, 0)

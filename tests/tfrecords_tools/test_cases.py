"""The files of tests/cases, which are made up after those that users bring."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tfrecords_tools import command
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.images import pixels
from tfrecords_tools.prepare import prepare, prepare_for_scoring

CASES = Path(__file__).parents[1] / "cases"


def prepared(out, *tables, **options):
    paths = [CASES / "tables" / f"{name}.csv" for name in tables]
    return prepare(CASES / "images", paths, out / "records", size=32, folds=2, **options).rows


@pytest.mark.parametrize(
    ("tables", "positive", "expected"),
    [
        (["other-column-names"], "melanoma", [0, 4, 8, 11]),
        (["melanoma-column"], "melanoma", [0, 4, 8, 11]),
        (["malignant-column"], "malignant", [0, 4, 8, 11]),
        (["by-lesion-images", "by-lesion-labels"], "melanoma", [0, 1, 6, 7]),
        (["one-hot-other-cancers"], "malignant", [0, 2, 3, 4, 8, 9]),
        (["target-means-melanoma"], "malignant", [0, 2, 4, 7, 8, 11]),
        (["diagnosis-shorthand"], "melanoma", [0, 4, 8, 11]),
    ],
)
def test_positives(tmp_path, tables, positive, expected):
    rows = prepared(tmp_path, *tables, positive=positive)
    assert len(rows) == 12 and sorted(rows["row"][rows["target"] == 1]) == expected


def test_reused_lesion_numbers_join_no_patients(tmp_path):
    rows = prepared(tmp_path, "lesion-numbers-reused")
    assert rows[["patient", "group", "lesion"]].nunique().tolist() == [6, 6, 12]


def test_other_names_for_sex_and_site(tmp_path):
    rows = prepared(tmp_path, "other-column-names")
    assert rows["sex"].tolist() == ["male", "male", "female", "female"] * 3 and set(rows["site"]) == {"back"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("malignant-column", "says 'malignant or not'.*--positive malignant"),
        ("stray-quote", "stray-quote.csv, row 5: a quote"),
    ],
)
def test_refusals(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, table)


def test_the_summary_counts_each_diagnosis(tmp_path, capsys):
    command.prepare(
        tmp_path / "a", [CASES / "tables/diagnosis-shorthand.csv"], CASES / "images", size=32, folds=2
    )
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"SSM MEL 0 1", "nevus NV 7 0", "non_melanoma NOT_MEL 1 0", "Melanom unknown 0 1"} <= set(lines)


@pytest.mark.parametrize("name", ["rgb-tag-on-ycbcr.dcm", "signed-grey.dcm", "photo.tif", "photo.webp"])
def test_pixels(name):
    with Image.open(CASES / "pixels/reference.png") as reference:
        expected = np.asarray(reference.convert("L" if "grey" in name else "RGB").convert("RGB"), float)
    found = np.asarray(pixels.load((CASES / "pixels" / name).read_bytes(), 32)[0])
    assert np.abs(found - expected).mean() < 3


def test_a_folder_loses_no_format(tmp_path):
    records = prepare_for_scoring(CASES / "pixels", None, [], tmp_path / "records", 16, "crop", {})
    names = ["photo.tif", "photo.webp", "reference", "rgb-tag-on-ycbcr", "signed-grey"]
    assert records.rows["image_name"].tolist() == names

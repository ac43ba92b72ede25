"""The one rule for names, alone and in each place that uses it."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from ciffnet import api
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.names import pair_names

CASES = Path(__file__).parents[1] / "cases"
LABELS = pd.read_csv(CASES / "tables/labels.csv")


def paired(names, others):
    places = pair_names(names, others, "the file")
    return {name: None if place is None else others[place] for name, place in zip(names, places, strict=True)}


def prepared(folder, table=LABELS, images=CASES / "images", **options):
    return api.prepare(images, table, folder / "records", size=32, folds=2, **options)


@pytest.mark.parametrize(
    ("expected", "spare"),
    [
        ({"a": "x/y/A.JPG", "b.png": "b_downsampled.jpg"}, []),
        ({"../data/a.jpg": "a", "C:\\data\\b.jpg": "b"}, []),
        ({"train/1.jpg": "all/train/1.png", "test/1.jpg": "all/test/1.png"}, []),
        ({"a": "a", "x/a": "x/a"}, []),
        ({"a": "a.jpg", "a_downsampled": "a_downsampled.jpg"}, []),
        ({"a": "a.jpg", "a_downsampled": None}, []),
        ({"train/a": "images/a.jpg"}, []),
        ({"train/a": "train/a.jpg", "train/b": None}, ["test/b.jpg"]),
        ({"train/1": None}, ["test/1.jpg"]),
        ({"a1": None}, ["a10.jpg", "ba1.jpg"]),
    ],
)
def test_pairs_whatever_the_order(expected, spare):
    names, others = list(expected), [*filter(None, expected.values()), *spare]
    assert paired(names, others) == paired(names[::-1], others) == paired(names, others[::-1]) == expected


@pytest.mark.parametrize(
    ("names", "others", "message"),
    [
        (["A"], ["y/a", "x/a"], "the image A could be x/a or y/a"),
        (["a"], ["y/a.png", "x/A.jpg"], "the image a could be x/A.jpg or y/a.png"),
        (["y/A", "x/A"], ["a"], "a could be the image x/A or y/A"),
        (["a", "x/b/a"], ["b/a"], "b/a could be the image a or x/b/a"),
    ],
)
def test_ambiguity_names_both(names, others, message):
    with pytest.raises(InputError, match=message):
        paired(names, others)


def test_other_folders_are_warned_of(capsys):
    paired(["train/a"], ["test/a"])
    assert "train/a is taken for test/a" in capsys.readouterr().err


def drawn_masks(folder, ending):
    """Write a disc as the mask of each of the twelve images."""
    folder.mkdir()
    disc = Image.new("1", (32, 32))
    ImageDraw.Draw(disc).ellipse((8, 8, 24, 24), fill=1)
    for number in range(12):
        disc.save(folder / f"img{number:02}{ending}")
    return folder


@pytest.mark.parametrize("ending", ["_lesion.bmp", "_mask.png"])
def test_masks_with_other_suffixes(tmp_path, ending):
    assert prepared(tmp_path, masks=drawn_masks(tmp_path / "masks", ending)).manifest.masks == 12


def test_two_different_masks_of_one_image_are_refused(tmp_path):
    masks = drawn_masks(tmp_path / "masks", "_mask.png")
    Image.new("L", (8, 8)).save(masks / "IMG03-Lesion.bmp")
    with pytest.raises(InputError, match="img03 could be IMG03-Lesion.bmp or img03_mask.png"):
        prepared(tmp_path, masks=masks)


def test_a_small_twin_is_an_image_if_it_has_a_file(tmp_path):
    table = CASES / "tables/small-twin.csv"
    with pytest.raises(InputError, match="rows img00 and img00_downsampled name one image, since"):
        prepared(tmp_path, table)
    images = shutil.copytree(CASES / "images", tmp_path / "images")
    with Image.open(images / "img00.jpg") as picture:
        picture.resize((20, 20)).save(images / "img00_downsampled.jpg")
    rows = prepared(tmp_path, table, images).rows
    assert len(rows) == rows["source_hash"].nunique() == 13


@pytest.mark.parametrize("table", ["relative-paths", "labels"])
@pytest.mark.parametrize("features", ["relative-paths", "id-column"])
def test_features_with_or_without_folders(tmp_path, table, features):
    path = CASES / f"features/{features}.csv"
    records = api.prepare(features=path, table=CASES / f"tables/{table}.csv", out=tmp_path / "out", folds=2)
    assert records.manifest.feature_names == ["asymmetry", "border", "colour"]
    assert records.manifest.unnamed_files == 0
    np.testing.assert_allclose(records.vectors, pd.read_csv(path).iloc[:, 1:], rtol=1e-6)


def test_images_and_tables_with_or_without_folders(tmp_path):
    sexes = pd.DataFrame(
        {"image": LABELS["image_name"].str.upper(), "sex": ["male", "male", "female", "female"] * 3}
    )
    records = prepared(tmp_path, [CASES / "tables/relative-paths.csv", sexes[::-1]])
    assert (
        records.rows["sex"].tolist() == ["male", "male", "female", "female"] * 3
        and records.manifest.unnamed_files == 0
    )


@pytest.mark.parametrize("columns", [None, {"image_name": "Id"}])
def test_scores_with_folders(columns):
    scores = CASES / "scores/names-with-folders.csv"
    assert api.evaluate(predictions=scores, table=LABELS, columns=columns)["auc"] == 28 / 32


def test_namesakes_among_scores_are_refused():
    scores = pd.read_csv(CASES / "scores/names-with-folders.csv")
    scores.loc[12] = ["Old/IMG01.jpg", 0.7]
    with pytest.raises(InputError, match="img01 could be Old/IMG01.jpg or data/test/nevus/img01.jpg"):
        api.evaluate(predictions=scores, table=LABELS)


def test_row_numbers_and_named_patients_are_no_features(tmp_path):
    features = pd.read_csv(CASES / "features/id-column.csv").rename(columns={"ID": "Path"})
    subjects = {"Subject": LABELS.index // 2}
    records = api.prepare(
        features=features.assign(ID=LABELS.index, **subjects),
        table=LABELS.assign(**subjects),
        out=tmp_path / "out",
        columns={"patient_id": "subject"},
    )
    assert records.manifest.feature_names == ["asymmetry", "border", "colour"]


def test_models_are_compared_on_twins_and_on_names_with_folders():
    table = pd.read_csv(CASES / "tables/small-twin.csv")
    right = table[["image_name"]].assign(pred=table["target"] + table.index / 100)
    wrong = right.assign(image_name="Val/" + table["image_name"] + ".PNG", pred=-right["pred"])[::-1]
    result = api.compare(predictions={"right": right, "wrong": wrong}, table=table)
    assert result["images"] == 13 and {one["name"]: one["auc"] for one in result["models"]} == {
        "right": 1,
        "wrong": 0,
    }

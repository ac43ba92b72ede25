import shutil
from pathlib import Path

import pytest
from PIL import Image

from tfrecords_tools._support.errors import InputError
from tfrecords_tools.prepare import prepare

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture
def images(tmp_path):
    return shutil.copytree(CASES / "twice", tmp_path / "images")


def prepared(images, **options):
    table = CASES / "tables/one-picture-two-labels.csv"
    return prepare(images, table, images.with_name("records"), size=32, folds=2, **options)


@pytest.mark.parametrize("same_file", [True, False])
def test_one_picture_with_two_labels_is_refused_or_skipped(images, same_file):
    if not same_file:
        (images / "other.jpg").write_bytes((images / "other.jpg").read_bytes() + b"a comment")
    with pytest.raises(InputError, match=r"(?s)img00 \(positive\) and other \(negative\).*--skip-bad"):
        prepared(images)
    records = prepared(images, skip_bad=True)
    assert set(records.manifest.skipped) == {"img00", "other"}
    assert records.rows["image_name"].tolist() == [f"img0{n}" for n in range(1, 6)]


def test_different_blank_pictures_are_not_one(images):
    Image.new("RGB", (64, 64), "black").save(images / "img00.jpg")
    Image.new("RGB", (80, 64), "black").save(images / "other.jpg")
    rows = prepared(images).rows
    assert len(rows) == 7 and rows["jpeg_hash"].nunique() == 6

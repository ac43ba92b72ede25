import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from ciffnet.api import InputError, prepare
from ciffnet.data.synthetic import generate
from tfrecords_tools.images import staging
from tfrecords_tools.records import Records


@pytest.fixture
def inputs(tmp_path):
    generate(tmp_path, 5, prefix="S")
    return tmp_path


def prepared(inputs, out="records", images="images", **options):
    return prepare(inputs / images, inputs / "table.csv", inputs / out, **{"size": 32, "folds": 2} | options)


def test_tensorflow_reads_one_example_per_patient(inputs):
    records, table = prepared(inputs), pd.read_csv(inputs / "table.csv").set_index("image_name")
    seen = []
    for payload in tf.data.TFRecordDataset(list(map(str, records.path.glob("*.tfrec")))).as_numpy_iterator():
        features = tf.train.Example.FromString(payload).features.feature
        names = [name.decode() for name in features["image_name"].bytes_list.value]
        assert set(names) == set(
            table.index[table["patient_id"] == features["patient_id"].bytes_list.value[0].decode()]
        )
        assert list(features["target"].int64_list.value) == table["target"][names].tolist()
        assert list(features["age"].float_list.value) == table["age_approx"][names].tolist()
        for name, jpeg in zip(names, features["image"].bytes_list.value, strict=True):
            original = np.asarray(Image.open(inputs / "images" / f"{name}.jpg"), float)
            assert np.abs(np.asarray(Image.open(io.BytesIO(jpeg))) - original).mean() < 1
        seen += names
    assert sorted(seen) == sorted(table.index)


def test_nested_folders_zip_files_and_kaggle_records_give_the_same(inputs):
    expected, files = prepared(inputs).fingerprint, sorted((inputs / "images").iterdir())
    with tf.io.TFRecordWriter(str(inputs / "train00.tfrec")) as writer:
        for file in files:
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(file.read_bytes())
            example.features.feature["image_name"].bytes_list.value.append(file.stem.encode())
            writer.write(example.SerializeToString())
    deep = inputs / "images" / "a" / "b"
    deep.mkdir(parents=True)
    files[0].rename(deep / f"{files[0].stem}.JPG")
    files[1].rename(deep / f"{files[1].stem}_downsampled.jpeg")
    (deep / f"._{files[2].name}").write_bytes(b"litter")
    (deep / ".DS_Store").write_bytes(b"litter")
    shutil.make_archive(inputs / "isic", "zip", inputs, "images")
    pd.read_csv(inputs / "table.csv")[::-1].to_csv(inputs / "table.csv", index=False)
    for collection in ("images", "isic.zip", "train00.tfrec"):
        assert prepared(inputs, f"from-{collection}", collection).fingerprint == expected


def test_bad_images_are_listed_together_and_skipped_only_on_request(inputs):
    first, second, third = sorted((inputs / "images").iterdir())[:3]
    first.write_bytes(first.read_bytes()[:700])
    second.write_bytes(b"text")
    with pytest.raises(InputError, match=f"(?s){first.stem}.*truncated.*{second.stem}"):
        prepared(inputs)
    third.unlink()
    with pytest.raises(InputError, match=f"missing.*{third.stem}"):
        prepared(inputs)
    assert not (inputs / "records").exists()
    assert set(prepared(inputs, skip_bad=True).manifest.skipped) == {first.stem, second.stem, third.stem}


@pytest.mark.parametrize("name", ["../outside", "{inputs}/outside", "..\\outside"])
def test_names_cannot_leave_the_image_folder(inputs, name):
    shutil.copy(inputs / "images" / "S_000000.jpg", inputs / "outside.jpg")
    (inputs / "table.csv").write_text(f"image_name\n{name.format(inputs=inputs)}")
    with pytest.raises(InputError, match="may not point outside"):
        prepared(inputs)


def test_a_copy_under_another_patient_shares_its_twins_fold(inputs):
    shutil.copy(inputs / "images" / "S_000000.jpg", max((inputs / "images").iterdir()))
    twins = prepared(inputs, folds=4).rows.iloc[[0, -1]]
    assert twins[["patient_id", "fold", "lesion"]].nunique().tolist() == [2, 1, 1]


def test_an_interrupted_prepare_keeps_its_finished_pieces(inputs, monkeypatch):
    monkeypatch.setattr(staging, "IMAGES_PER_PIECE", 10)
    expected, convert, done = prepared(inputs, "unbroken"), staging._convert, []

    def failing(file, **options):
        if file.path.stem == "S_000025" and "failed" not in done:
            done.append("failed")
            raise KeyboardInterrupt
        done.append(file.path.stem)
        return convert(file, **options)

    monkeypatch.setattr(staging, "_convert", failing)
    with pytest.raises(KeyboardInterrupt):
        prepared(inputs)
    assert not (inputs / "records").exists()
    assert prepared(inputs).fingerprint == expected.fingerprint
    assert [done.count(f"S_{n:06}") for n in range(20)] == [1] * 20


def test_existing_records_are_never_replaced(inputs):
    assert prepared(inputs).fingerprint == prepared(inputs).fingerprint
    with pytest.raises(InputError, match="already exists"):
        prepared(inputs, size=16)


def test_damage_and_newer_formats_are_refused(inputs):
    path = prepared(inputs).path
    shard = next(path.glob("*.tfrec"))
    data = bytearray(shard.read_bytes())
    data[1000] ^= 1
    shard.write_bytes(data)
    with pytest.raises(InputError, match=f"{shard.name} fails its checksum"):
        Records(path).verify()
    with pytest.raises(InputError, match="fails its checksum at S_"):
        list(map(Records(path).jpeg, range(len(Records(path)))))
    (path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="records format version 99"):
        Records(path)

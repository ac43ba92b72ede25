import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ciffnet import api
from tests.making import odd_vectors

TABLE, VECTORS = odd_vectors(8, 3)
NAMES = TABLE["image_name"].to_numpy(str)
FRAME = pd.DataFrame(VECTORS, columns=["a", "b", "c"]).assign(image_name=NAMES)


def stored(records):
    return records.vectors[records.in_table_order()]


def with_value(value):
    vectors = VECTORS.copy()
    vectors[4, 1] = value
    return vectors


def test_every_form_gives_the_same_records_which_tensorflow_reads(tmp_path, capsys):
    np.savez(
        tmp_path / "f.npz", image_name=np.char.add(NAMES, ".jpg")[::-1].astype("S"), features=VECTORS[::-1]
    )
    beside_labels = FRAME.assign(target=TABLE["target"], fold=0, patient_id=TABLE["patient_id"])
    beside_labels.to_csv(tmp_path / "f.csv", sep=";", decimal=",")
    named = {"image_name": NAMES, "features": VECTORS, "feature_names": ["a", "b", "c"]}
    forms = [tmp_path / "f.npz", tmp_path / "f.csv", VECTORS, named, FRAME.set_index("image_name")]
    for n, features in enumerate(forms):
        records = api.prepare(features=features, table=TABLE, out=tmp_path / str(n), folds=1)
        np.testing.assert_array_equal(stored(records), VECTORS.astype("float32"))
    assert "target, fold, patient_id." in capsys.readouterr().err
    first = next(iter(tf.data.TFRecordDataset(str(records.path / "fold0-0000.tfrec"))))
    found = tf.train.Example.FromString(first.numpy()).features.feature["features"].bytes_list.value
    np.testing.assert_array_equal(np.frombuffer(found[0], "<f4"), VECTORS[0].astype("float32"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": with_value(np.nan)}, "SYNTHETIC_4: a feature is blank, NaN"),
        ({"features": with_value(1e300)}, "SYNTHETIC_4: .* beyond float32"),
        ({"features": np.array([[1.0], [1.0, 2.0]], object)}, "ragged"),
        ({"features": VECTORS[1:]}, f"each of the {len(NAMES)} names"),
        ({"features": VECTORS[:, :0]}, "has 0 features"),
        ({"features": VECTORS[1:], "image_name": NAMES[1:]}, "missing .* --features: SYNTHETIC_0"),
        ({"image_name": np.append(NAMES[1:], NAMES[1])}, "repeated images: SYNTHETIC_1"),
        ({"feature_names": ["a", "b"]}, "feature_names does not fit the 3 features"),
        ({"feature_names": ["a", "b", "A"]}, "more than one feature called A"),
        ({"image_name": NAMES.astype(object)}, "dtype=str"),
        (
            {"features": np.column_stack([VECTORS, 1 - TABLE["target"]])},
            r"features\[:, 3\] is a copy of the labels",
        ),
    ],
)
def test_bad_features_are_refused_by_name(tmp_path, arrays, message):
    np.savez(tmp_path / "f.npz", **{"image_name": NAMES, "features": VECTORS} | arrays)
    with pytest.raises(api.InputError, match=message):
        api.prepare(features=tmp_path / "f.npz", table=TABLE, out=tmp_path / "records")
    assert not (tmp_path / "records").exists()


def test_a_short_row_of_a_table_is_named(tmp_path):
    lines = FRAME.set_index("image_name").to_csv().splitlines()
    lines[3] = lines[3].rpartition(",")[0]
    (tmp_path / "f.csv").write_text("\n".join(lines))
    with pytest.raises(api.InputError, match="SYNTHETIC_2: a feature is blank"):
        api.prepare(features=tmp_path / "f.csv", table=TABLE, out=tmp_path / "records")


def test_equal_vectors_are_not_duplicates(tmp_path):
    records = api.prepare(features=np.ones(len(TABLE)), table=TABLE, out=tmp_path / "records")
    assert (records.rows["lesion"].nunique(), records.rows["group"].nunique()) == (len(TABLE), 8)

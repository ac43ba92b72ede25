import io
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from ciffnet import api
from ciffnet.data.synthetic import draw_lesion
from tests.making import SMALL, icc_profile, make_records, python
from tfrecords_tools.records import Records

POINT = {"sensitivity": 0.4, "prevalence": 0.01}
LOADER = """
import sys, numpy as np, tensorflow as tf
model = tf.saved_model.load("model")
serve = model.signatures["serving_default"]
np.savez("out.npz", **{k: serve(images=v)["probability"] for k, v in np.load("in.npz").items()})
assert "ciffnet" not in sys.modules
"""


def stored_patients(folder, sizes):
    """Records of patients of these sizes, and the pixels of each in the table's order."""
    rng, lines = np.random.default_rng(0), ["image_name,patient_id"]
    folder.mkdir()
    for size in sizes:
        for n in range(size):
            if n != 7:  # the eighth is a copy of the seventh
                image = draw_lesion(rng.uniform(0, 7), n % 5 == 0, np.array([226, 188, 168]), 32, rng)
            image.save(folder / f"{size}_{n}.png")
            lines.append(f"{size}_{n},{size}")
    (folder / "table.csv").write_text("\n".join(lines))
    records = api.prepare(folder, folder / "table.csv", folder / "records", size=32)
    pixels = np.array([tf.io.decode_jpeg(records.jpeg(n)) for n in records.in_table_order()])
    return records.path, np.split(pixels, np.cumsum(sizes)[:-1])


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return api.export(trained.path, tmp_path_factory.mktemp("exported") / "model", **POINT)


@pytest.fixture(scope="module")
def model(exported):
    return tf.saved_model.load(exported)


def test_tensorflow_alone_matches_predict_for_1_3_and_240_lesions(trained, exported, tmp_path):
    records, patients = stored_patients(tmp_path / "images", [1, 3, 240])
    shutil.copytree(exported, tmp_path / "model")
    np.savez(tmp_path / "in.npz", *patients)
    python("-c", LOADER, cwd=tmp_path, check=True)
    found = np.concatenate(list(np.load(tmp_path / "out.npz").values()))
    np.testing.assert_allclose(found, api.predict(trained.path, records=records)["target"], atol=1e-5)
    assert "not a medical device" in (tmp_path / "model" / "README.md").read_text()
    api.export(trained.path, tmp_path / "model", **POINT)
    with pytest.raises(api.InputError, match="already exists"):
        api.export(trained.path, tmp_path / "model", fold=0, **POINT)


def test_it_chooses_the_same_siblings_among_images_of_equal_brightness(trained, model, tmp_path):
    """Plain blocks of 8×8 pixels come through JPEG alike wherever they lie, so shuffling keeps their sum."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 255, (16, 3), np.uint8)
    given = [rng.permutation(blocks).reshape(4, 4, 3).repeat(8, 0).repeat(8, 1) for _ in range(50)]
    names = [f"{n:02}" for n in range(len(given))]
    table = pd.DataFrame({"image_name": names, "patient_id": "one"})
    records = api.prepare(dict(zip(names, given, strict=True)), table, tmp_path / "records", size=32)
    images = np.array([tf.io.decode_jpeg(records.jpeg(n)) for n in records.in_table_order()])
    assert len(set(images.sum(axis=(1, 2, 3)))) == 1 and len(images) > trained.config.scoring_context + 1
    np.testing.assert_allclose(
        model.signatures["serving_default"](images=images)["probability"],
        api.predict(trained.path, records=records.path)["target"],
        atol=1e-5,
    )


def test_a_moved_run_with_black_context_a_frozen_backbone_and_another_size(tmp_path):
    source = make_records(tmp_path / "source", 12)
    recipe = {
        "missing_context": "black",
        "freeze_backbone": True,
        "residual": False,
        "size": 24,
        "imbalance": "focal",
    }
    run = api.train(source.path, tmp_path / "run", fold=0, epochs=(1, 1, 1), **recipe, **SMALL)
    both = run.predictions(3).merge(api.predict(run.path, records=source.path), on="image_name")
    np.testing.assert_allclose(both["target_x"], both["target_y"], atol=2e-3)  # cached maps are float16
    moved = run.path.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "source")
    shutil.rmtree(moved / "cache")
    model = tf.saved_model.load(api.export(moved, tmp_path / "model"))
    records, patients = stored_patients(tmp_path / "images", [1, 3, 14])
    found = np.concatenate([model.signatures["serving_default"](images=x)["probability"] for x in patients])
    np.testing.assert_allclose(found, api.predict(moved, records=records)["target"], atol=1e-5)

    wide = tmp_path / "wide"
    wide.mkdir()
    for n in range(3):
        Image.open(io.BytesIO(Records(records).jpeg(n))).resize((61, 40)).save(wide / f"{n}.jpg", quality=95)
    jpegs = tf.constant([path.read_bytes() for path in sorted(wide.iterdir())])
    found = model.signatures["serving_jpeg"](jpegs=jpegs)["probability"]
    np.testing.assert_allclose(found, api.predict(moved, images=wide)["target"], atol=1e-5)
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    Image.open(wide / "0.jpg").save(wide / "0.jpg", exif=exif, icc_profile=icc_profile())
    jpegs = tf.constant([path.read_bytes() for path in sorted(wide.iterdir())])
    from_a_phone = model.signatures["serving_jpeg"](jpegs=jpegs)["probability"]
    np.testing.assert_allclose(from_a_phone, api.predict(moved, images=wide)["target"], atol=1e-5)
    assert abs(from_a_phone[0] - found[0]) > 1e-4


def test_details_and_both_exports_give_one_risk_and_one_flag(trained, model, tmp_path):
    records, [images] = stored_patients(tmp_path / "images", [40])
    details = api.predict(trained.path, records=records, details=True, **POINT)
    folds = [api.predict(trained.path, records=records, fold=k)["target"] for k in (0, 1)]
    np.testing.assert_allclose(details["target"], np.mean(folds, axis=0), atol=1e-6)
    np.testing.assert_allclose(details["spread"], np.std(folds, axis=0, ddof=1), atol=1e-6)
    assert details["rank"][details["target"].idxmax()] == 1 and 0 < details["flagged"].mean() < 1
    serve = model.signatures["serving_default"]
    in_keras = keras.saving.load_model(
        api.export(trained.path, tmp_path / "m.keras", format="keras", **POINT)
    )
    [(names, inputs)] = api.model_inputs(trained.path, records=records)
    details = details.set_index("image_name")
    for found, expected in (serve(images=images), details), (in_keras(inputs), details.loc[names]):
        for ours, theirs in ("probability", "target"), ("risk", "risk"), ("flagged", "flagged"):
            np.testing.assert_allclose(np.asarray(found[ours], float), expected[theirs], atol=1e-5)
    with pytest.raises(api.InputError, match="such as 0.02 for 2%"):
        api.predict(trained.path, records=records, details=True, prevalence=2)


@pytest.mark.parametrize("version", [1, 3])
def test_an_older_export_is_neither_replaced_nor_taken_for_a_new_one(trained, exported, tmp_path, version):
    older = shutil.copytree(exported, tmp_path / "older")
    described = json.dumps(json.loads((older / "export.json").read_text()) | {"format_version": version})
    (older / "export.json").write_text(described)
    with pytest.raises(api.InputError, match="Choose another --out"):
        api.export(trained.path, older, **POINT)
    assert (older / "export.json").read_text() == described

"""The settings that are meant to raise accuracy."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy.special import softmax

from ciffnet import api
from ciffnet.backend.backbone_pass import Plan
from ciffnet.backend.tensorflow.backbone_pass import TensorFlowPass
from ciffnet.config import Config
from ciffnet.data.alignment import Aligned, record_set_weights
from ciffnet.data.loading import Arrays, Images
from ciffnet.data.metadata import allowed_classes
from ciffnet.layers import Summarise
from ciffnet.models.backbones import fetch_backbone
from ciffnet.models.losses import diagnosis_loss
from tests.making import SMALL, make_records
from tfrecords_tools.labels.diagnoses import CLASSES
from tfrecords_tools.records import Records

RNG = np.random.default_rng(0)


def test_summaries_of_tokens_are_the_class_token_and_the_patches_statistics():
    tokens = RNG.normal(size=(2, 17, 3)).astype("float32")
    grid = tokens[:, 1:].reshape(2, 4, 4, 3)
    expected = np.hstack([tokens[:, 0], grid.mean((1, 2)), grid[:, 1:3, 1:3].mean((1, 2)), grid.std((1, 2))])
    np.testing.assert_allclose(Summarise(side=4)(tokens), expected, atol=1e-5)


@pytest.mark.parametrize("plan", [Plan(), Plan(recomputed=9)])
def test_the_tuned_pass_through_several_depths_has_the_models_values_and_gradients(plan):
    backbone, spec = fetch_backbone(
        Config(backbone="tiny", weights="none", size=64, depths=3, pooling=("mean", "spread"))
    )
    images, found = tf.constant(RNG.uniform(0, 255, (4, 64, 64, 3)), tf.float32), []
    assert spec.pooled == 2 * (16 + 32 + 48)
    for call in lambda: backbone(images, training=True), lambda: TensorFlowPass(backbone).train(images, plan):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(call()[:, : spec.pooled + 5]))
        found.append([loss, *tape.gradient(loss, [v.value for v in backbone.trainable_weights])])
    for theirs, ours in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * np.abs(theirs).max())


def test_a_row_without_a_diagnosis_says_only_whether_it_is_melanoma():
    rows = pd.DataFrame({"diagnosis": ["NV", "", "", "BEN_OTH"], "target": [0, 0, 1, 0]})
    logits = RNG.normal(size=(4, len(CLASSES))).astype("float32")
    chances = pd.DataFrame(softmax(logits, axis=1), columns=CLASSES)
    expected = [chances["NV"][0], 1 - chances["MEL"][1], chances["MEL"][2], 1 - chances["MEL"][3]]
    np.testing.assert_allclose(
        diagnosis_loss(allowed_classes(rows, "melanoma"), logits), -np.log(expected), 1e-5
    )


def test_aligned_sources_differ_in_neither_features_nor_prevalence():
    table = pd.DataFrame({"record_set": np.repeat([0, 1], 600)})
    table["target"] = (RNG.random(1200) < np.where(table["record_set"], 0.5, 0.1)).astype(int)
    rows, plain = np.arange(1200), RNG.normal(size=(1200, 2)) + table[["target"]].to_numpy()
    shifted = np.where(table[["record_set"]], 1.5 * plain + 4, plain).astype("float32")
    np.testing.assert_allclose(
        Aligned(Arrays([(rows, shifted[None])]), rows, table).take(rows, 0 * rows), plain, atol=0.5
    )
    table["weight"] = record_set_weights(rows, table, Config(align_sources=True))
    shares = [np.average(own["target"], weights=own["weight"]) for _, own in table.groupby("record_set")]
    assert shares[0] == pytest.approx(shares[1])
    assert record_set_weights(rows, table, Config(extra_weights=(0.25,)))[[0, -1]].tolist() == pytest.approx(
        [1.6, 0.4]
    )


def test_colour_jitter_and_coarse_dropout_spare_the_plain_view_and_repeat(cohort):
    records, rows, views = Records(cohort / "records"), np.arange(40), np.arange(40) * 8
    plain, jittered, dropped = (
        Images([records], Config(**one)).take(rows, views)
        for one in ({}, {"colour_jitter": 0.2}, {"coarse_dropout": 0.25})
    )
    np.testing.assert_allclose([jittered[0], dropped[0]], [plain[0]] * 2, atol=1e-3)
    assert (dropped[1:] == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert 0.05 < np.std(jittered.mean((1, 2, 3)) / plain.mean((1, 2, 3))) < 0.2


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt


def test_all_ingredients_together_resume_exactly_and_reach_every_export(cohort, tmp_path):
    table = pd.read_csv(cohort / "table.csv")
    extras = [make_records(tmp_path / n, 3, seed=seed, prefix=n).path for seed, n in enumerate("AB", 7)]
    recipe = {
        "depths": 2,
        "metadata": True,
        "mixup": 0.4,
        "colour_jitter": 0.2,
        "coarse_dropout": 0.1,
        **SMALL,
    }
    recipe |= {
        "schedule": "cosine",
        "weight_decay": 0.1,
        "weight_average": 0.9,
        "epochs": (2, 1, 0),
        "fold": 0,
    }
    recipe |= {
        "extra": extras,
        "extra_weights": (1, 0.3),
        "align_sources": True,
        "diagnosis_weight": 0.5,
        "phase": 2,
    }
    with pytest.raises(api.InputError, match="learns from diagnoses"):
        api.train(cohort / "records", tmp_path / "run", **recipe)
    table["diagnosis"] = np.where(table["target"], "melanoma", np.where(table.index % 2, "nevus", "unknown"))
    records = api.prepare(cohort / "images", table, tmp_path / "records", size=32, folds=2)
    unbroken = api.train(records.path, tmp_path / "unbroken", **recipe | {"phase": 1})
    with pytest.raises(KeyboardInterrupt):
        api.train(records.path, tmp_path / "run", callbacks=[Interrupt()], **recipe)
    assert (tmp_path / "run/fold0/phase1-checkpoint.npz").exists()
    run = api.train(run=tmp_path / "run", fold=0, phase=2)
    np.testing.assert_allclose(run.predictions(1)["target"], unbroken.predictions(1)["target"], atol=1e-6)
    assert run.history(0, 1)["learning_rate"].iloc[-1] < 1e-4

    own = records.rows[records.rows["patient"] == 0]
    images = np.array([tf.io.decode_jpeg(records.jpeg(n)) for n in own.index])
    known = api.predict(run.path, records=records.path).set_index("image_name")["target"][own["image_name"]]
    unknown = api.predict(run.path, images=cohort / "images", table=own[["image_name", "patient_id"]])[
        "target"
    ]
    assert np.abs(known.to_numpy() - unknown).max() > 1e-3
    served = tf.saved_model.load(api.export(run.path, tmp_path / "model")).signatures
    fields = {
        "age": tf.constant(own["age"], tf.float32),
        "sex": tf.constant(own["sex"]),
        "site": tf.constant(own["site"]),
    }
    np.testing.assert_allclose(
        served["serving_metadata"](images=images, **fields)["probability"], known, atol=1e-5
    )
    two_patients = fields | {"sex": tf.constant(["male"] + ["Female"] * (len(own) - 1))}
    with pytest.raises(tf.errors.InvalidArgumentError, match="one patient in each call"):
        served["serving_metadata"](images=images, **two_patients)
    np.testing.assert_allclose(served["serving_default"](images=images)["probability"], unknown, atol=1e-5)
    model = keras.saving.load_model(api.export(run.path, tmp_path / "m.keras", format="keras"))
    np.testing.assert_allclose(
        model(api.model_inputs(run.path, records=records.path)[0][1])["probability"], known, atol=1e-5
    )

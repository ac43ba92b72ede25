"""Every form of the tuned pass against Keras's own call of the same backbone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from ciffnet.backend.backbone_pass import Plan
from ciffnet.backend.tensorflow.backbone_pass import TensorFlowPass
from ciffnet.config import Config
from ciffnet.models.backbones import fetch_backbone, rebuild_backbone
from tests.backend.sample_backbone import IMAGES, assert_alike, backbone
from tests.making import scramble


def step(model, call, traced=True):
    """The maps, each weight's gradient, and the statistics and seeds afterwards."""

    def run():
        with tf.GradientTape() as tape:
            maps = call(IMAGES)
            loss = tf.reduce_mean(maps * tf.random.stateless_normal(maps.shape, (0, 0))) * 100
        return [maps, *tape.gradient(loss, [v.value for v in model.variables if v.trainable], None, "zero")]

    found = tf.function(run, autograph=False)() if traced else run()
    return [*(t.numpy() for t in found), *(v.numpy() for v in model.variables if not v.trainable)]


@pytest.mark.parametrize(
    ("frozen", "dropout", "options", "plan"),
    [
        (False, 0.3, {"on_cpu": True}, Plan(recomputed=99)),
        (False, 0.3, {"on_cpu": False}, Plan(recomputed=2)),
        (True, 0.3, {"on_cpu": True}, Plan()),
        (False, 0, {"xla": True}, Plan(recomputed=1)),  # XLA has a random generator of its own
        (True, 0, {"on_cpu": True}, Plan(chunks=3)),
        (True, 0, {"xla": True}, Plan(chunks=2)),
    ],
)
def test_training_gives_the_maps_gradients_and_state_of_keras(frozen, dropout, options, plan):
    ours, theirs = backbone(frozen, dropout), backbone(frozen, dropout)
    tuned = TensorFlowPass(ours, **options)
    assert len(tuned.blocks) > 2
    expected = step(theirs, lambda x: theirs(x, training=True), traced=False)
    assert_alike(step(ours, lambda x: tuned.train(x, plan)), expected)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_map_that_is_narrower_than_its_kernel_is_padded_as_keras_does(stride):
    images = keras.Input(IMAGES.shape[1:])
    x = layers.Conv2D(4, 3, stride, "same")(layers.Conv2D(4, 10, 10)(images))
    model = scramble(keras.Model(images, x))
    tuned = TensorFlowPass(model, on_cpu=True)
    for ours, theirs in zip(step(model, lambda x: tuned.train(x, Plan())), step(model, model), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_chunks_draw_dropout_as_batches_of_their_own():
    """With dropout on single values, whose second pass must meet the first one's masks."""
    ours, theirs = backbone(True, 0.3), backbone(True, 0.3)
    for layer in (one for model in (ours, theirs) for one in model.layers[-1].layers):
        if layer.name.endswith("drop"):
            layer.rate = 0

    def by_halves(images):
        return tf.concat([theirs(half, training=True) for half in (images[:3], images[3:])], 0)

    tuned = TensorFlowPass(ours, on_cpu=True)
    assert_alike(
        step(ours, lambda x: tuned.train(x, Plan(99, chunks=2))), step(theirs, by_halves, traced=False)
    )


@pytest.mark.parametrize("on_cpu", [False, True])
def test_prediction_folds_batch_norm_and_follows_later_weights(on_cpu, monkeypatch):
    monkeypatch.setattr("ciffnet.backend.tensorflow.backbone_pass._CACHED_VALUES", 1)
    model = backbone(dropout=0.3)
    predict = tf.function(TensorFlowPass(model, on_cpu).predict, autograph=False)
    for seed in 1, 2:
        expected = scramble(model, seed)(IMAGES, training=False)
        np.testing.assert_allclose(predict(IMAGES), expected, atol=1e-4)
    np.testing.assert_allclose(predict(IMAGES[:1]), expected[:1], atol=1e-4)


@pytest.mark.parametrize("count", [1, 6])
def test_a_cpu_never_convolves_a_single_image(count, monkeypatch):
    monkeypatch.setattr("ciffnet.backend.tensorflow.backbone_pass._CACHED_VALUES", 1)
    batches, convolve = [], tf.nn.conv2d
    monkeypatch.setattr(tf.nn, "conv2d", lambda x, *more: batches.append(x.shape[0]) or convolve(x, *more))
    tf.function(TensorFlowPass(backbone(), on_cpu=True).predict, autograph=False)(IMAGES[:count])
    assert min(batches) == 2


@pytest.mark.parametrize("plan", [Plan(), Plan(recomputed=99)])
def test_backbones_side_by_side_get_the_gradients_of_keras(plan):
    pooled = {"depths": 2, "pooling": ("mean", "spread")}
    ours, spec = fetch_backbone(
        Config(backbone="tiny", weights="none", size=20, beside=("tiny",) * 2, **pooled)
    )
    theirs = rebuild_backbone(spec)
    theirs.set_weights(ours.get_weights())
    tuned, expected = TensorFlowPass(ours, on_cpu=True), step(theirs, lambda x: theirs(x, training=True))
    assert_alike(step(ours, lambda x: tuned.train(x, plan)), expected)

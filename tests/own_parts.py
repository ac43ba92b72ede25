"""A researcher's own Keras classes, for `--plugin tests.own_parts`. None is registered with Keras."""

import keras
from keras import layers, ops


class Mish(keras.Layer):
    def call(self, x):
        return x * ops.tanh(ops.softplus(x))


def small_backbone(filters=6):
    """It has a nested model, a frozen layer, BatchNorm and a class of its own, and takes any size."""
    inner = keras.Sequential(
        [keras.Input((None, None, 3)), layers.Conv2D(4, 3, 2, "same", trainable=False), layers.ReLU()]
    )
    images = keras.Input((None, None, 3))
    x = layers.Conv2D(filters, 3, 2, "same")(inner(images / 128 - 1))
    return keras.Model(images, Mish()(layers.BatchNormalization(momentum=0.5)(x)))


class MeanDistance(keras.Layer):
    def __init__(self, units=5, **kwargs):
        super().__init__(**kwargs)
        self.units = units
        self.dense, self.dropout = layers.Dense(units, "relu"), layers.Dropout(0.1)

    def build(self, primary_shape):
        self.dense.build(primary_shape)

    def call(self, primary, context, present, training=None):
        mean = ops.sum(context, axis=1) / ops.maximum(ops.sum(present, axis=1, keepdims=True), 1)
        return self.dropout(self.dense(ops.abs(primary - mean)), training=training)


class Squared(keras.losses.Loss):
    """The Brier score."""

    def call(self, labels, logits):
        return ops.square(labels - ops.sigmoid(logits))

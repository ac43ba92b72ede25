"""A small backbone with every pattern that the engines' passes treat apart."""

import keras
import numpy as np
from keras import layers
from keras.src.applications.efficientnet import block

from ciffnet.models.backbones import freeze_statistics
from tests.making import scramble

IMAGES = keras.ops.array(np.random.default_rng(0).normal(1, 1, (7, 20, 20, 3)), "float32")


def backbone(frozen=False, dropout=0.0):
    """EfficientNet's own blocks with stochastic depth, and the patterns of ResNet and DenseNet."""
    keras.utils.set_random_seed(0)
    x = images = keras.Input(IMAGES.shape[1:])
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3)(layers.ZeroPadding2D(1)(x))))
    for n, (width, stride) in enumerate([(5, 2), (3, 1)]):
        x = block(x, "swish", 0.5, f"b{n}", 4, 4, width, stride, expand_ratio=6, se_ratio=0.25)
    x = layers.Dropout(dropout)(layers.BatchNormalization(scale=False)(x))
    x = layers.BatchNormalization()(layers.Conv2D(16, 1)(x))
    inner = keras.Model(images, x)
    model = scramble(keras.Model(outer := keras.Input(IMAGES.shape[1:]), inner(outer)))
    for variable in model.non_trainable_weights:
        variable.assign(np.random.default_rng(1).uniform(0.5, 1.5, variable.shape))
    if frozen:
        freeze_statistics(model)
    return model


def assert_alike(ours, theirs):
    assert len(ours) == len(theirs) > 40
    for one, other in zip(ours, theirs, strict=True):
        if other.dtype.kind == "f":
            np.testing.assert_allclose(one, other, atol=2e-5 + 1e-4 * np.abs(other).max())
        else:
            np.testing.assert_array_equal(one, other)

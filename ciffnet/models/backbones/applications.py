"""The models of `keras.applications`, without their own input scaling."""

from typing import Any, NamedTuple

import keras
import numpy as np

from ciffnet.models.backbones.spec import CAFFE, IMAGENET_DEVIATION, TORCH, BackboneSpec, normalising


class Application(NamedTuple):
    """A constructor in `keras.applications`, the scaling that its weights expect, and its other arguments."""

    constructor: str
    scaling: dict[str, Any]
    options: dict[str, Any] = {}


_UNSCALED = {"include_preprocessing": False}
_SIGNED = {"scale": [1 / 128] * 3, "offset": [-1.0] * 3}
REGISTRY = {
    **{f"efficientnet-b{n}": Application(f"EfficientNetB{n}", TORCH) for n in range(8)},
    **{f"efficientnetv2-b{n}": Application(f"EfficientNetV2B{n}", TORCH, _UNSCALED) for n in range(4)},
    **{f"efficientnetv2-{n}": Application(f"EfficientNetV2{n.upper()}", _SIGNED, _UNSCALED) for n in "sml"},
    **{
        f"convnext-{n.lower()}": Application(f"ConvNeXt{n}", TORCH, _UNSCALED)
        for n in ("Tiny", "Small", "Base", "Large", "XLarge")
    },
    "densenet121": Application("DenseNet121", TORCH),
    "resnet50": Application("ResNet50", CAFFE),
    "vgg16": Application("VGG16", CAFFE),
}


def as_in_keras(name: str, size: int, weights: str | None = None) -> keras.Model:
    row = REGISTRY[name]
    return getattr(keras.applications, row.constructor)(
        include_top=False, weights=weights, input_shape=(size, size, 3), **row.options
    )


def unscaled(name: str, size: int) -> keras.Model:
    """The model as a run holds it, with random weights."""
    core = as_in_keras(name, size)
    return from_stem(core) if _has_own_scaling(name) else _with_depthwise_layers(core)


def fetch_application(spec: BackboneSpec, download: str | None, path: str | None) -> keras.Model:
    """Build a row of the registry with its weights, and give `spec` the scaling that they expect."""
    core, spec.scaling = as_in_keras(spec.name, spec.size, download), REGISTRY[spec.name].scaling
    try:
        if path:
            core.load_weights(path)
    except ValueError:
        if not _has_own_scaling(spec.name):
            raise
        # The `efficientnet` package's files, noisy-student among them, have the same layers from the stem on.
        core = from_stem(core)
        core.load_weights(path)
        return core
    if not _has_own_scaling(spec.name):
        return _with_depthwise_layers(core)
    # Keras divides by the root of the ImageNet deviations a second time, but only when it downloads
    # the weights itself (tensorflow#62193). We always do, so that the weights' source changes nothing.
    layer = next(layer for layer in core.layers if isinstance(layer, keras.layers.Normalization))
    mean, variance = layer.get_weights()[:2]
    spec.scaling = normalising(mean, np.sqrt(variance * IMAGENET_DEVIATION))
    return from_stem(core)


def _has_own_scaling(name: str) -> bool:
    """Keras's first EfficientNets begin with scaling layers, which no argument leaves out."""
    return name.startswith("efficientnet-")


def from_stem(core: keras.Model, name: str = "") -> keras.Model:
    return keras.Model(core.get_layer("stem_conv_pad").input, core.output, name=name or core.name)


def _with_depthwise_layers(core: keras.Model) -> keras.Model:
    """Replace convolutions with one group for each channel, as in ConvNeXt, by equal depthwise ones.

    Keras compiles each grouped convolution with XLA, which is slower on a CPU and would go into an export.
    """

    def is_depthwise(layer: keras.Layer) -> bool:
        return isinstance(layer, keras.layers.Conv2D) and 1 < layer.groups == layer.filters

    def copy(layer: keras.Layer) -> keras.Layer:
        if not is_depthwise(layer):
            return layer.from_config(layer.get_config())
        return keras.layers.DepthwiseConv2D(layer.kernel_size, layer.strides, layer.padding, name=layer.name)

    if not any(map(is_depthwise, core.layers)):
        return core
    clone = keras.models.clone_model(core, clone_function=copy)
    for stored, variable in zip(core.weights, clone.weights, strict=True):
        variable.assign(keras.ops.reshape(stored, variable.shape))
    return clone

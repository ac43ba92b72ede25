"""Backbones as models from 0-255 RGB to a feature map, each holding its own input scaling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from ciffnet.config import FEATURES, Config
from ciffnet.layers import InputScaling, PatchGrid, Summarise
from ciffnet.models.backbone_spec import (
    CAFFE,
    IMAGENET_DEVIATION,
    TORCH,
    BackboneSpec,
    import_extra,
    normalising,
)
from ciffnet.models.depths import at_depths
from ciffnet.models.presets import fetch_preset, hub_class, token_stride
from ciffnet_support.errors import InputError
from tfrecords_tools.schema import order_by_name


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


def fetch_configured(
    config: Config, features: int = 0, feature_names: Sequence[str] = ()
) -> tuple[keras.Model, BackboneSpec]:
    """`features` is the length of the records' vectors, which the identity backbone hands on."""
    if config.backbone == FEATURES:
        order = order_by_name(feature_names)
        spec = BackboneSpec(name=FEATURES, size=0, scaling={}, map_shape=(features,), order=order)
        return rebuild_backbone(spec), spec
    if config.depths and not set(config.pooling) - {"class"}:
        raise InputError("The setting pooling needs mean, centre or spread.")
    pooled = {"depths": config.depths, "pooling": config.pooling, "keeps_map": not config.only_averages}
    return fetch_backbone(
        config.backbone, config.weights, config.size or 384, **(pooled if config.depths else {})
    )


def fetch_backbone(name: str, weights: str, size: int, **pooled: Any) -> tuple[keras.Model, BackboneSpec]:
    """Build a backbone with its starting weights, and describe it. `pooled` goes into the spec."""
    spec = BackboneSpec(
        name=name, size=size, scaling=TORCH, noisy_student=weights == "noisy-student", **pooled
    )
    path = None if weights in ("imagenet", "noisy-student", "none") else weights
    try:
        if name == "tiny":
            core = _tiny(size)
            if path:
                core.load_weights(path)
        elif spec.noisy_student:
            core = _fetch_noisy_student(spec)
        elif name in REGISTRY:
            core = _fetch_application(spec, None if path or weights == "none" else weights, path)
        else:
            core = fetch_preset(spec, weights == "imagenet", path)
    except InputError:
        raise
    except Exception as error:  # Keras reports a failed download as a bare Exception
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        raise InputError(
            f"Could not build {name} at {size} px with weights {weights}: {reason}\n"
            "Without a connection, give a file of weights, or none at all: --weights PATH|none."
        ) from None
    return _wrap(core, spec, "backbone"), spec


def rebuild_backbone(spec: BackboneSpec, name: str = "backbone") -> keras.Model:
    """The architecture alone, with random weights."""
    if spec.is_identity:
        vectors = keras.Input(spec.input_shape, name="vectors")
        return keras.Model(vectors, keras.layers.Identity(dtype="float32")(vectors), name=name)
    if spec.hub_class:
        core = hub_class(spec)(**spec.hub_config)
    elif spec.name == "tiny":
        core = _tiny(spec.size)
    elif spec.noisy_student:
        core = _for_noisy_student(spec)
    else:
        core = _application(spec, None)
        core = _from_stem(core) if _has_own_scaling(spec) else _with_depthwise_layers(core)
    return _wrap(core, spec, name)


def freeze_statistics(backbone: keras.Model) -> None:
    """Stop BatchNorm's moving statistics, whatever `training` is. Its scale and shift still learn."""
    for layer in backbone._flatten_layers():  # Only models list their layers in public.
        if isinstance(layer, keras.layers.BatchNormalization):
            learnt = layer.trainable_weights
            layer.trainable = False
            for variable in learnt:
                variable.trainable = True


def _wrap(core: keras.Model, spec: BackboneSpec, name: str) -> keras.Model:
    """Put the scaling before `core` and the pooling after it, and give `spec` the shapes that result."""
    images = keras.Input((spec.size, spec.size, 3), name="images")
    x = InputScaling(**spec.scaling, name="scaling")(images)
    side = core.inputs[0].shape[1] or spec.size
    if side != spec.size:
        x = keras.ops.image.resize(x, (side, side))  # to whole patches
    if spec.depths:
        *earlier, x = keras.tree.flatten(at_depths(core, spec.depths, spec.name)(x))
    else:
        earlier, x = [], core(dict.fromkeys(core.input, x) if isinstance(core.input, dict) else x)
    maps, patches = x, side // (token_stride(spec) or 1)
    if len(getattr(x, "shape", ())) == 3 and token_stride(spec) and x.shape[1] >= patches**2:
        maps = PatchGrid(patches, name="grid")(x)
    if len(getattr(maps, "shape", ())) != 4:
        raise InputError(f"{spec.name} gives neither one feature map nor patch tokens.")
    spec.map_shape = tuple(maps.shape[1:])
    if not spec.depths:
        return keras.Model(images, maps, name=name)
    parts = [Summarise(spec.pooling, patches, name=f"depth_{n}")(one) for n, one in enumerate([*earlier, x])]
    spec.pooled = sum(part.shape[-1] for part in parts)
    if spec.keeps_map:
        parts.append(keras.layers.Flatten(name="flat_map")(maps))
    return keras.Model(images, keras.layers.Concatenate(name="all_depths")(parts), name=name)


def _tiny(size: int) -> keras.Model:
    """Halve the image until it is at most 8×8, whatever its size."""
    x = images = keras.Input((size, size, 3))
    halvings = int(np.ceil(np.log2(size / 8)))
    for filters, stride in [*((min(16 << n, 48), 2) for n in range(halvings)), (48, 1)]:
        x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(images, x, name="tiny")


def _application(spec: BackboneSpec, weights: str | None) -> keras.Model:
    row = REGISTRY[spec.name]
    return getattr(keras.applications, row.constructor)(
        include_top=False, weights=weights, input_shape=(spec.size, spec.size, 3), **row.options
    )


def _for_noisy_student(spec: BackboneSpec) -> keras.Model:
    """The `efficientnet` package's model, in Keras's own layers, since the package's need TensorFlow.

    The layers have the same names and order. Stored weights are named after the package's model.
    """
    return _from_stem(_application(spec, None), spec.name)


def _fetch_noisy_student(spec: BackboneSpec) -> keras.Model:
    package = import_extra("efficientnet.tfkeras", "noisy-student")
    published = getattr(package, REGISTRY[spec.name].constructor)(
        include_top=False, weights="noisy-student", input_shape=(spec.size, spec.size, 3)
    )
    core = _for_noisy_student(spec)
    core.set_weights(published.get_weights())
    return core


def _fetch_application(spec: BackboneSpec, download: str | None, path: str | None) -> keras.Model:
    """Build a row of the registry with its weights, and give `spec` the scaling that they expect."""
    core, spec.scaling = _application(spec, download), REGISTRY[spec.name].scaling
    try:
        if path:
            core.load_weights(path)
    except ValueError:
        if not _has_own_scaling(spec):
            raise
        # The `efficientnet` package's files, noisy-student among them, have the same layers from the stem on.
        core = _from_stem(core)
        core.load_weights(path)
        return core
    if not _has_own_scaling(spec):
        return _with_depthwise_layers(core)
    # Keras divides by the root of the ImageNet deviations a second time, but only when it downloads
    # the weights itself (tensorflow#62193). We always do, so that the weights' source changes nothing.
    layer = next(layer for layer in core.layers if isinstance(layer, keras.layers.Normalization))
    mean, variance = layer.get_weights()[:2]
    spec.scaling = normalising(mean, np.sqrt(variance * IMAGENET_DEVIATION))
    return _from_stem(core)


def _has_own_scaling(spec: BackboneSpec) -> bool:
    """Keras's first EfficientNets begin with scaling layers, which no argument leaves out."""
    return spec.name.startswith("efficientnet-")


def _from_stem(core: keras.Model, name: str = "") -> keras.Model:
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

"""Backbones as models from 0-255 RGB to a feature map, each holding its own input scaling."""

import importlib
from typing import Any

import keras
import numpy as np
from pydantic import BaseModel

from ciffnet.layers import InputScaling, PatchGrid
from tfrecords_tools.errors import InputError

_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def _normalising(mean: Any, deviation: Any) -> dict[str, Any]:
    mean, deviation = np.broadcast_to(mean, 3), np.broadcast_to(deviation, 3)
    return {"scale": (1 / (255 * deviation)).tolist(), "offset": (-mean / deviation).tolist()}


_TORCH = _normalising(_MEAN, _DEVIATION)
_CAFFE = {"scale": [1.0] * 3, "offset": [-103.939, -116.779, -123.68], "bgr": True}
# Name: (constructor in keras.applications, input scaling).
_APPLICATIONS = {
    **{f"efficientnet-b{n}": (f"EfficientNetB{n}", _TORCH) for n in range(8)},
    "densenet121": ("DenseNet121", _TORCH),
    "resnet50": ("ResNet50", _CAFFE),
    "vgg16": ("VGG16", _CAFFE),
}
# For hub presets that come without an image converter.
_HUB_SCALING = {"DINOV2Backbone": _TORCH, "ResNetBackbone": _TORCH, "ViTBackbone": _normalising(0.5, 0.5)}


class BackboneSpec(BaseModel):
    """Plain data from which a backbone is rebuilt, with no download and no code."""

    name: str
    size: int
    scaling: dict[str, Any]
    noisy_student: bool = False
    hub_class: str = ""
    hub_config: dict[str, Any] = {}
    map_shape: tuple[int, ...] = ()


def fetch_backbone(name: str, weights: str, size: int) -> tuple[keras.Model, BackboneSpec]:
    """Build a backbone with its starting weights, and describe it."""
    spec = BackboneSpec(name=name, size=size, scaling=_TORCH, noisy_student=weights == "noisy-student")
    path = None if weights in ("imagenet", "noisy-student", "none") else weights
    try:
        if name == "tiny":
            core = _tiny(size)
        elif name in _APPLICATIONS:
            spec.scaling = _APPLICATIONS[name][1]
            core = _application(spec, None if path or weights == "none" else weights)
        else:
            core = _preset(spec, pretrained=weights == "imagenet")
        if path:
            core.load_weights(path)
    except InputError:
        raise
    except Exception as error:  # Keras reports a failed download as a bare Exception
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        raise InputError(
            f"Could not build {name} at {size} px with weights {weights}: {reason}\n"
            "Without a connection, give a file of weights, or none at all: --weights PATH|none."
        ) from None
    if _has_own_scaling(spec):
        # Keras divides by the root of the ImageNet deviations a second time, but only when it downloads
        # the weights itself (tensorflow#62193). We always do, so that the weights' source changes nothing.
        layer = next(layer for layer in core.layers if isinstance(layer, keras.layers.Normalization))
        mean, variance = layer.get_weights()[:2]
        spec.scaling = _normalising(mean, np.sqrt(variance * _DEVIATION))
    model = _wrap(core, spec, "backbone")
    spec.map_shape = tuple(model.output.shape[1:])
    return model, spec


def rebuild_backbone(spec: BackboneSpec, name: str = "backbone") -> keras.Model:
    """The architecture alone, with random weights."""
    if spec.hub_class:
        core = _hub_class(spec)(**spec.hub_config)
    else:
        core = _tiny(spec.size) if spec.name == "tiny" else _application(spec, None)
    return _wrap(core, spec, name)


def _has_own_scaling(spec: BackboneSpec) -> bool:
    return spec.name in _APPLICATIONS and spec.name.startswith("efficientnet") and not spec.noisy_student


def _wrap(core: keras.Model, spec: BackboneSpec, name: str) -> keras.Model:
    if _has_own_scaling(spec):
        core = keras.Model(core.get_layer("stem_conv_pad").input, core.output, name=core.name)
    images = keras.Input((spec.size, spec.size, 3), name="images")
    x = InputScaling(**spec.scaling, name="scaling")(images)
    side = core.inputs[0].shape[1] or spec.size
    if side != spec.size:
        x = keras.layers.Resizing(side, side, name="to_whole_patches")(x)
    x = core(dict.fromkeys(core.input, x) if isinstance(core.input, dict) else x)
    if len(getattr(x, "shape", ())) == 3 and (patch := _patch(spec.hub_config)):
        x = PatchGrid(side // patch, name="grid")(x)
    if len(getattr(x, "shape", ())) != 4:
        raise InputError(f"{spec.name} gives neither one feature map nor patch tokens.")
    return keras.Model(images, x, name=name)


def _tiny(size: int) -> keras.Model:
    """Halve the image until it is at most 8×8, whatever its size."""
    x = images = keras.Input((size, size, 3))
    halvings = int(np.ceil(np.log2(size / 8)))
    for filters, stride in [*((min(16 << n, 48), 2) for n in range(halvings)), (48, 1)]:
        x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(images, x, name="tiny")


def _application(spec: BackboneSpec, weights: str | None) -> keras.Model:
    family = _optional("efficientnet.tfkeras", "noisy-student") if spec.noisy_student else keras.applications
    constructor = getattr(family, _APPLICATIONS[spec.name][0])
    return constructor(include_top=False, weights=weights, input_shape=(spec.size, spec.size, 3))


def _preset(spec: BackboneSpec, pretrained: bool) -> keras.Model:
    hub = _optional("keras_hub", "hub")
    patch = _patch(hub.models.Backbone.from_preset(spec.name, load_weights=False).get_config()) or 1
    side = max(round(spec.size / patch), 1) * patch
    core = hub.models.Backbone.from_preset(spec.name, load_weights=pretrained, image_shape=(side, side, 3))
    spec.hub_class = type(core).__name__
    spec.hub_config = {k: v for k, v in core.get_config().items() if k not in ("dtype", "trainable")}
    try:
        converter = hub.layers.ImageConverter.from_preset(spec.name)
    except (FileNotFoundError, ValueError):
        converter = None
    if converter is not None:
        scale, offset = (
            np.broadcast_to(v, 3).tolist() for v in (converter.scale or 1.0, converter.offset or 0.0)
        )
        spec.scaling = {"scale": scale, "offset": offset}
    elif spec.hub_class in _HUB_SCALING:
        spec.scaling = _HUB_SCALING[spec.hub_class]
    else:
        raise InputError(f"{spec.name} has no image converter, so its input scaling is unknown.")
    _hub_class(spec)  # what cannot be rebuilt is refused now, and not after training
    return core


def _patch(hub_config: dict[str, Any]) -> int:
    return int(np.ravel(hub_config.get("patch_size", 0))[0])


def _hub_class(spec: BackboneSpec) -> Any:
    """Only KerasHub's own backbones, with no nested objects in their config: a run carries no code."""
    hub = _optional("keras_hub", "hub")
    found = getattr(hub.models, spec.hub_class, None)
    if not (isinstance(found, type) and issubclass(found, hub.models.Backbone)):
        raise InputError(f"{spec.hub_class!r} is not a KerasHub backbone.")
    if "class_name" in repr(spec.hub_config):
        raise InputError(f"The config of {spec.name} holds serialised objects, which ciffnet does not load.")
    return found


def _optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This backbone needs the {extra} extra: pip install '.[{extra}]' ({error})."
        ) from None

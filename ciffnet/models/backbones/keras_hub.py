"""KerasHub presets, from a hub or a folder, at the run's image size."""

from contextlib import suppress
from typing import Any

import keras
import numpy as np

from ciffnet.models.backbones.hub import revision_of
from ciffnet.models.backbones.spec import TORCH, BackboneSpec, explaining_imports, import_extra, normalising
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.messages import warn

# For presets that say nothing of their input scaling.
_USUAL_SCALING = {"DINOV2Backbone": TORCH, "ResNetBackbone": TORCH, "ViTBackbone": normalising(0.5, 0.5)}
# These learn one embedding for each position, which KerasHub does not resample as it does DINOv2's.
_FIXED_POSITIONS = ("ViTBackbone", "DeiTBackbone")
_SWIN = "SwinTransformerBackbone"


@explaining_imports("hub")  # KerasHub imports some packages only when a preset needs them.
def fetch_preset(spec: BackboneSpec, pretrained: bool, path: str | None) -> keras.Model:
    """Build the preset that `spec` names, with its own weights or those at `path`, and fill in `spec`."""
    load = import_extra("keras_hub", "hub").models.Backbone.from_preset
    spec.revision = revision_of(spec.name)
    original = load(spec.name, load_weights=False)
    _describe(spec, original)
    hub_class(spec)  # What cannot be rebuilt is refused now, and not after training.
    spec.scaling, side = _scaling(spec), _input_side(spec)
    resampled = spec.hub_class in _FIXED_POSITIONS and original.image_shape[:2] != (side, side)
    core = load(spec.name, load_weights=pretrained and not resampled, image_shape=(side, side, 3))
    if pretrained and resampled:
        _copy_resampled(load(spec.name), core)
    if path:
        try:
            core.load_weights(path)
        except ValueError:
            if not resampled:
                raise
            original.load_weights(path)  # The file may be of the preset's own size.
            _copy_resampled(original, core)
    _describe(spec, core)
    return core


def hub_class(spec: BackboneSpec) -> Any:
    """Only KerasHub's own backbones, with no nested objects in their config: a run carries no code."""
    hub = import_extra("keras_hub", "hub")
    found = getattr(hub.models, spec.hub_class, None)
    if not (isinstance(found, type) and issubclass(found, hub.models.Backbone)):
        raise InputError(f"{spec.hub_class!r} is not a KerasHub backbone.")
    if "class_name" in repr(spec.hub_config):
        raise InputError(f"The config of {spec.name} holds serialised objects, which ciffnet does not load.")
    return found


def token_stride(spec: BackboneSpec) -> int:
    """Pixels from one output token to the next, or 0 for a backbone without patches."""
    patch = int(np.ravel(spec.hub_config.get("patch_size", 0))[0])
    return patch << (len(spec.hub_config["depths"]) - 1) if spec.hub_class == _SWIN else patch


def _describe(spec: BackboneSpec, core: keras.Model) -> None:
    spec.hub_class = type(core).__name__
    spec.hub_config = {k: v for k, v in core.get_config().items() if k not in ("dtype", "trainable")}


def _input_side(spec: BackboneSpec) -> int:
    """The whole number of patches that is nearest to the run's size, in pixels."""
    stride = token_stride(spec) or 1
    # KerasHub's Swin shifts and masks its windows before it pads them, which is right only for whole ones.
    if spec.hub_class == _SWIN and spec.size % (unit := stride * spec.hub_config["window_size"]):
        raise InputError(
            f"{spec.name} cannot take images of {spec.size} px, because its attention windows must fill "
            f"every stage. Give --size {unit}, {2 * unit} or another multiple of {unit}."
        )
    return max(round(spec.size / stride), 1) * stride


def _copy_resampled(original: keras.Model, resized: keras.Model) -> None:
    """Copy a ViT's weights to one of another size, as in section 3.2 of its paper (arXiv:2010.11929).

    The patches' position embeddings are resized as an image is, and those of the class tokens are kept.
    """
    old, new = (np.floor_divide(model.image_shape[:2], model.patch_size) for model in (original, resized))
    for stored, variable in zip(original.weights, resized.weights, strict=True):
        value = stored.numpy()
        if value.shape != tuple(variable.shape):
            leading, patches = np.split(value.reshape(-1, value.shape[-1]), [-old.prod()])
            resized = keras.ops.image.resize(
                patches.reshape(*old, -1), new.tolist(), "bicubic", antialias=True
            )
            grid = keras.ops.convert_to_numpy(resized)
            value = np.concatenate([leading, grid.reshape(new.prod(), -1)]).reshape(variable.shape)
        variable.assign(value)


def _scaling(spec: BackboneSpec) -> dict[str, Any]:
    """From the preset's image converter, or its Hugging Face preprocessor, or else what its class uses."""
    hub = import_extra("keras_hub", "hub")
    with suppress(FileNotFoundError, ValueError):
        if (converter := hub.layers.ImageConverter.from_preset(spec.name)) is not None:
            found = {"scale": converter.scale or 1.0, "offset": converter.offset or 0.0}
            return {key: np.broadcast_to(value, 3).tolist() for key, value in found.items()}
    with suppress(FileNotFoundError, KeyError):
        # KerasHub has no public way to read one of a preset's files.
        stated = import_extra("keras_hub.src.utils.preset_utils", "hub").load_json(
            spec.name, "preprocessor_config.json"
        )
        normalises = stated.get("do_normalize", True)
        mean, deviation = (stated["image_mean"], stated["image_std"]) if normalises else (0, 1)
        factor = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
        return normalising(np.divide(mean, factor), np.divide(deviation, factor))
    if spec.hub_class not in _USUAL_SCALING:
        raise InputError(
            f"{spec.name} has neither an image converter nor a preprocessor_config.json with a mean and a "
            "deviation, so its input scaling is unknown. Add one of them to the preset."
        )
    warn(
        f"{spec.name} does not state its input scaling, so it gets the usual one of its class, "
        f"{spec.hub_class}. If it was trained with another, add a preprocessor_config.json to the preset."
    )
    return _USUAL_SCALING[spec.hub_class]

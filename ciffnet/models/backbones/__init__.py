"""Backbones as models from 0-255 RGB to a feature map, each holding its own input scaling."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ciffnet.config import Config
from ciffnet.layers import InputScaling, PatchGrid, Summarise
from ciffnet.layers.base import Tensor
from ciffnet.models import custom
from ciffnet.models.backbones import applications, timm
from ciffnet.models.backbones.applications import REGISTRY
from ciffnet.models.backbones.depths import at_depths
from ciffnet.models.backbones.keras_hub import fetch_preset, hub_class, token_stride
from ciffnet.models.backbones.spec import TORCH, UNSCALED, BackboneSpec
from tfrecords_tools._support.errors import InputError


def fetch_backbone(config: Config, own: keras.Model | None = None) -> tuple[keras.Model, BackboneSpec]:
    """Build the config's backbone with its starting weights, which may need a download.

    Args:
        config: The settings. Without a `size`, it is 384.
        own: The user's model, if the config has a custom backbone.

    Returns:
        The backbone, and the description from which `rebuild_backbone` makes another.
    """
    if config.depths and not set(config.pooling) - {"class"}:
        raise InputError("The setting pooling needs mean, centre or spread.")
    pooled: dict[str, Any] = {}
    if config.depths:
        pooled = {"depths": config.depths, "pooling": config.pooling, "keeps_map": not config.only_averages}
    names, size = (config.backbone, *config.beside), config.size or 384
    spec, *spec.beside = (BackboneSpec(name=one, size=size, scaling=TORCH, **pooled) for one in names)
    if config.has_custom_backbone:
        cores = [_copy_custom(spec, own or custom.load_backbone_file(config.backbone), config.weights)]
    else:
        cores = [_fetch_core(spec, config.weights)]
    cores += [_fetch_core(other, "none" if config.weights == "none" else "imagenet") for other in spec.beside]
    return _wrap(cores, spec, "backbone"), spec


def _copy_custom(spec: BackboneSpec, model: keras.Model, weights: str) -> keras.Model:
    """The user's model is never trained itself. It takes 0-255 RGB, so it needs no scaling."""
    spec.custom, spec.scaling = custom.serialise(model, "backbone"), UNSCALED
    copy = custom.rebuild(spec.custom)
    core = _with_fixed_shapes(copy, keras.Input((spec.size, spec.size, 3)))
    if weights == "own":
        copy.set_weights(model.get_weights())
    elif weights != "none":
        copy.load_weights(weights)
    return core


def _with_fixed_shapes(model: keras.Model, inputs: Tensor) -> keras.Model:
    """Make a functional model of the same layers for one input shape, which the memory plan needs."""

    def call(layer: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(layer, keras.Model) and len(args) == 1 and isinstance(args[0], keras.KerasTensor):
            has_graph = isinstance(layer, keras.Function | keras.Sequential)
            if has_graph:
                layer = _with_fixed_shapes(layer, keras.Input(args[0].shape[1:], dtype=args[0].dtype))
        return layer(*args, **kwargs)

    if isinstance(model, keras.Function):
        given = keras.tree.map_structure(lambda _: inputs, model.input)
        return keras.models.clone_model(model, given, lambda layer: layer, call)
    x = inputs
    for layer in model.layers if isinstance(model, keras.Sequential) else [model]:
        x = call(layer, x)
    return keras.Model(inputs, x, name=model.name)


def _fetch_core(spec: BackboneSpec, weights: str) -> keras.Model:
    """Build the model that `spec` names, from scaled pixels to its last map, and fill in `spec`."""
    name, size = spec.name, spec.size
    path = None if weights in ("imagenet", "noisy-student", "none") else weights
    try:
        if name == "tiny":
            core = _tiny(size)
            if path:
                core.load_weights(path)
        elif weights == "noisy-student":
            core = timm.fetch(spec, timm.counterpart(name, "ns_jft_in1k"), True, None)
        elif name in REGISTRY:
            core = applications.fetch_application(spec, "imagenet" if weights == "imagenet" else None, path)
        elif timm.is_ours_to_load(name):
            core = timm.fetch(spec, name, weights == "imagenet", path)
        else:
            core = fetch_preset(spec, weights == "imagenet", path)
    except InputError:
        raise
    except Exception as error:  # Keras reports a failed download as a bare Exception
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        hint = "Without a connection, give a file of weights, or none at all: --weights PATH|none."
        if weights == "imagenet" and (on_the_hub := timm.counterpart(name)):
            hint = f"Hugging Face has weights for it too: --backbone {on_the_hub}. {hint}"
        raise InputError(
            f"Could not build {name} at {size} px with weights {weights}: {reason}\n{hint}"
        ) from None
    return core


def rebuild_backbone(spec: BackboneSpec, name: str = "backbone") -> keras.Model:
    """Build the architecture that `spec` describes, with random weights and no download."""
    return _wrap([_rebuild_core(one) for one in (spec, *spec.beside)], spec, name)


def _rebuild_core(spec: BackboneSpec) -> keras.Model:
    if spec.custom:
        return _with_fixed_shapes(custom.rebuild(spec.custom), keras.Input((spec.size, spec.size, 3)))
    if spec.hub_class:
        return hub_class(spec)(**spec.hub_config)
    if spec.name == "tiny":
        return _tiny(spec.size)
    if spec.timm_architecture:
        return timm.build(spec.timm_architecture, spec.size)
    if spec.noisy_student:
        return applications.from_stem(applications.as_in_keras(spec.name, spec.size), spec.name)
    return applications.unscaled(spec.name, spec.size)


def freeze_statistics(backbone: keras.Model) -> None:
    """Stop BatchNorm's moving statistics, whatever `training` is. Its scale and shift still learn."""
    for layer in backbone._flatten_layers():  # Only models list their layers in public.
        if isinstance(layer, keras.layers.BatchNormalization):
            learnt = layer.trainable_weights
            layer.trainable = False
            for variable in learnt:
                variable.trainable = True


def _wrap(cores: Sequence[keras.Model], spec: BackboneSpec, name: str) -> keras.Model:
    """Join the core of `spec` and those beside it into one model, and give `spec` the shapes that result."""
    images = keras.Input((spec.size, spec.size, 3), name="images")
    maps, parts = _apply(cores[0], spec, images, "")
    if not spec.depths:
        return keras.Model(images, maps, name=name)
    for number, (core, other) in enumerate(zip(cores[1:], spec.beside, strict=True), 1):
        suffix = f"_beside_{number}"
        core.name += suffix  # Two may be of one architecture.
        parts += _apply(core, other, images, suffix)[1]
    spec.pooled = sum(part.shape[-1] for part in parts)
    if spec.keeps_map:
        parts.append(keras.layers.Flatten(name="flat_map")(maps))
    return keras.Model(images, keras.layers.Concatenate(name="all_depths")(parts), name=name)


def _apply(core: keras.Model, spec: BackboneSpec, images: Tensor, suffix: str) -> tuple[Tensor, list[Tensor]]:
    """Return the last map, and what is pooled at each depth. `suffix` ends the new layers' names."""
    x = InputScaling(**spec.scaling, name=f"scaling{suffix}")(images)
    side = core.inputs[0].shape[1] or spec.size
    if side != spec.size:
        x = keras.ops.image.resize(x, (side, side))  # to whole patches
    if spec.depths:
        *earlier, x = keras.tree.flatten(at_depths(core, spec.depths, spec.name)(x))
    else:
        earlier, x = [], core(dict.fromkeys(core.input, x) if isinstance(core.input, dict) else x)
    maps, patches = x, side // (token_stride(spec) or 1)
    if len(getattr(x, "shape", ())) == 3 and token_stride(spec) and x.shape[1] >= patches**2:
        maps = PatchGrid(patches, name=f"grid{suffix}")(x)
    if len(getattr(maps, "shape", ())) != 4:
        raise InputError(f"{spec.name} gives neither one feature map nor patch tokens.")
    spec.map_shape = tuple(maps.shape[1:])
    depths = [*earlier, x] if spec.depths else []
    pools = (Summarise(spec.pooling, patches, name=f"depth_{n}{suffix}") for n in range(len(depths)))
    return maps, [pool(one) for pool, one in zip(pools, depths, strict=True)]


def _tiny(size: int) -> keras.Model:
    """Halve the image until it is at most 8×8, whatever its size."""
    x = images = keras.Input((size, size, 3))
    halvings = int(np.ceil(np.log2(size / 8)))
    for filters, stride in [*((min(16 << n, 48), 2) for n in range(halvings)), (48, 1)]:
        x = keras.layers.Conv2D(filters, 3, stride, "same", use_bias=False, kernel_initializer="he_normal")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(images, x, name="tiny")

"""Backbones as models from 0-255 RGB to a feature map, each holding its own input scaling."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ciffnet.config import FEATURES, Config
from ciffnet.layers import InputScaling, PatchGrid, Summarise
from ciffnet.layers.base import Tensor
from ciffnet.models import applications, timm_models
from ciffnet.models.applications import REGISTRY
from ciffnet.models.backbone_spec import TORCH, BackboneSpec
from ciffnet.models.depths import at_depths
from ciffnet.models.presets import fetch_preset, hub_class, token_stride
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.schema import order_by_name


def fetch_configured(
    config: Config, features: int = 0, feature_names: Sequence[str] = ()
) -> tuple[keras.Model, BackboneSpec]:
    """`features` is the length of the records' vectors, which the identity backbone hands on."""
    if config.backbone == FEATURES:
        order = order_by_name(feature_names)
        spec = BackboneSpec(
            name=FEATURES,
            size=0,
            scaling={},
            map_shape=(features or 1,),
            order=order,
            is_table_only=not features,
        )
        return rebuild_backbone(spec), spec
    if config.depths and not set(config.pooling) - {"class"}:
        raise InputError("The setting pooling needs mean, centre or spread.")
    pooled = {"depths": config.depths, "pooling": config.pooling, "keeps_map": not config.only_averages}
    return fetch_backbone(
        config.backbone,
        config.weights,
        config.size or 384,
        config.beside,
        **(pooled if config.depths else {}),
    )


def fetch_backbone(
    name: str, weights: str, size: int, beside: Sequence[str] = (), **pooled: Any
) -> tuple[keras.Model, BackboneSpec]:
    """Build a backbone with its starting weights, and describe it. `pooled` goes into the spec."""
    spec, *spec.beside = (
        BackboneSpec(name=one, size=size, scaling=TORCH, **pooled) for one in (name, *beside)
    )
    cores = [_fetch_core(spec, weights)]
    cores += [_fetch_core(other, "none" if weights == "none" else "imagenet") for other in spec.beside]
    return _wrap(cores, spec, "backbone"), spec


def _fetch_core(spec: BackboneSpec, weights: str) -> keras.Model:
    """The model that `spec` names, from scaled pixels to its last map. It fills in `spec`."""
    name, size = spec.name, spec.size
    path = None if weights in ("imagenet", "noisy-student", "none") else weights
    try:
        if name == "tiny":
            core = _tiny(size)
            if path:
                core.load_weights(path)
        elif weights == "noisy-student":
            core = timm_models.fetch(spec, timm_models.counterpart(name, "ns_jft_in1k"), True, None)
        elif name in REGISTRY:
            core = applications.fetch_application(spec, "imagenet" if weights == "imagenet" else None, path)
        elif timm_models.is_ours_to_load(name):
            core = timm_models.fetch(spec, name, weights == "imagenet", path)
        else:
            core = fetch_preset(spec, weights == "imagenet", path)
    except InputError:
        raise
    except Exception as error:  # Keras reports a failed download as a bare Exception
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        cure = "Without a connection, give a file of weights, or none at all: --weights PATH|none."
        if weights == "imagenet" and (on_the_hub := timm_models.counterpart(name)):
            cure = f"Hugging Face has weights for it too: --backbone {on_the_hub}. {cure}"
        raise InputError(
            f"Could not build {name} at {size} px with weights {weights}: {reason}\n{cure}"
        ) from None
    return core


def rebuild_backbone(spec: BackboneSpec, name: str = "backbone") -> keras.Model:
    """The architecture alone, with random weights."""
    if spec.is_identity:
        vectors = keras.Input(spec.input_shape, name="vectors")
        return keras.Model(vectors, keras.layers.Identity(dtype="float32")(vectors), name=name)
    return _wrap([_rebuild_core(one) for one in (spec, *spec.beside)], spec, name)


def _rebuild_core(spec: BackboneSpec) -> keras.Model:
    if spec.hub_class:
        return hub_class(spec)(**spec.hub_config)
    if spec.name == "tiny":
        return _tiny(spec.size)
    if spec.timm_architecture:
        return timm_models.build(spec.timm_architecture, spec.size)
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
    maps, parts = _through(cores[0], spec, images, "")
    if not spec.depths:
        return keras.Model(images, maps, name=name)
    for number, (core, other) in enumerate(zip(cores[1:], spec.beside, strict=True), 1):
        suffix = f"_beside_{number}"
        core.name += suffix  # Two may be of one architecture.
        parts += _through(core, other, images, suffix)[1]
    spec.pooled = sum(part.shape[-1] for part in parts)
    if spec.keeps_map:
        parts.append(keras.layers.Flatten(name="flat_map")(maps))
    return keras.Model(images, keras.layers.Concatenate(name="all_depths")(parts), name=name)


def _through(
    core: keras.Model, spec: BackboneSpec, images: Tensor, suffix: str
) -> tuple[Tensor, list[Tensor]]:
    """The last map, and what is pooled at each depth. `suffix` ends the new layers' names."""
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

"""timm's EfficientNets and ConvNeXts, from Hugging Face or a folder, built by `keras.applications`."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from safetensors.numpy import load_file

from ciffnet.models.backbones import applications, hub
from ciffnet.models.backbones.spec import BackboneSpec, normalising
from tfrecords_tools._support.errors import InputError, listing

_ON_THE_HUB = "hf://timm/"
_FAMILIES = ("tf_efficientnet", "convnext")
# Each of timm's architectures, with its row in the registry of applications.
ARCHITECTURES = {
    ("tf_" if name.startswith("efficientnet") else "") + name.replace("-", "_"): name
    for name in applications.REGISTRY
    if name.startswith(("efficientnet", "convnext"))
}
# The start of an application's name, and the weights that timm has for all of its sizes.
_USUAL_TAGS = {"efficientnet-": "ns_jft_in1k", "efficientnetv2-": "in1k", "convnext-": "fb_in22k"}
# These change only the classifier, the training, or shapes, which are checked. timm saves some by itself.
_HARMLESS_ARGUMENTS = {"in_chans", "num_classes", "global_pool", "drop_rate", "drop_path_rate"}
_MOMENTUM = 0.9  # timm's. With Keras's 0.99, BatchNorm's statistics lag behind a short fine-tuning.


def is_ours_to_load(name: str) -> bool:
    """Whether a backbone is of these families. KerasHub converts others of timm's, such as its ResNets."""
    if name.startswith(_ON_THE_HUB):
        return name.removeprefix(_ON_THE_HUB).startswith(_FAMILIES)
    return Path(name, "config.json").is_file() and _config(name).get("architecture", "").startswith(_FAMILIES)


def counterpart(application: str, tag: str = "") -> str:
    """The name on the hub of timm's model of the same architecture, or nothing if it has none."""
    for architecture, name in ARCHITECTURES.items():
        if name == application:
            return f"{_ON_THE_HUB}{architecture}.{tag or _USUAL_TAGS[name.partition('-')[0] + '-']}"
    return ""


def fetch(spec: BackboneSpec, place: str, pretrained: bool, path: str | None) -> keras.Model:
    """Build the model at `place`, with its own weights or those at `path`, and fill in `spec`."""
    if place.startswith(_ON_THE_HUB):  # This needs no download.
        _require_known(place.removeprefix(_ON_THE_HUB).partition(".")[0], place)
    spec.revision = hub.revision_of(place)
    config = _config(place, spec.revision)
    _require_known(config["architecture"], place)
    if changes := sorted(set(config.get("model_args", ())) - _HARMLESS_ARGUMENTS):
        raise InputError(
            f"{place} changes timm's {config['architecture']} by the model_args "
            f"{listing(changes)}, which ciffnet cannot follow."
        )
    spec.timm_architecture = config["architecture"]
    spec.scaling = normalising(config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"])
    core = build(spec.timm_architecture, spec.size)
    if path and not path.endswith(".safetensors"):
        core.load_weights(path)
    elif path or pretrained:
        assign_tensors(
            core, load_file(path or hub.file(place, "model.safetensors", spec.revision)), path or place
        )
    return core


def build(architecture: str, size: int) -> keras.Model:
    """With random weights. Its output is that of timm's `forward_features`."""
    core = applications.unscaled(ARCHITECTURES[architecture], size)
    if isinstance(core.layers[-1], keras.layers.LayerNormalization):
        # Keras ends a ConvNeXt with the norm that timm's classifier applies after pooling.
        core = keras.Model(core.input, core.layers[-1].input, name=core.name)
    for layer in core.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = _MOMENTUM
    return core


def _require_known(architecture: str, place: str) -> None:
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"{place} is a {architecture}, for which Keras has no model. Of its kind, ciffnet loads "
            f"{listing(ARCHITECTURES, len(ARCHITECTURES))}."
        )


def _config(place: str, revision: str = "") -> dict[str, Any]:
    return dict(json.loads(hub.file(place, "config.json", revision).read_bytes()))


_VARIABLES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_EFFICIENTNET_ENDS = {"stem_conv": "conv_stem", "stem_bn": "bn1", "top_conv": "conv_head", "top_bn": "bn2"}
_SQUEEZE = {"se_reduce": "se.conv_reduce", "se_expand": "se.conv_expand"}
_DEPTHWISE = {"dwconv": "conv_dw", "dwconv2": "conv_dw", **_SQUEEZE}
# The layers of an EfficientNet's block, by whether it expands, and whether it has a depthwise convolution.
_BLOCKS = {
    (True, True): {
        **_DEPTHWISE,
        "expand_conv": "conv_pw",
        "expand_bn": "bn1",
        "bn": "bn2",
        "project_conv": "conv_pwl",
        "project_bn": "bn3",
    },
    (False, True): {**_DEPTHWISE, "bn": "bn1", "project_conv": "conv_pw", "project_bn": "bn2"},
    (True, False): {
        "expand_conv": "conv_exp",
        "expand_bn": "bn1",
        "project_conv": "conv_pwl",
        "project_bn": "bn2",
    },
    (False, False): {"project_conv": "conv", "project_bn": "bn1"},
}
_CONVNEXT_STEM = {"conv": "stem.0", "layernorm": "stem.1"}
_CONVNEXT_DOWNSAMPLING = {"layernorm": "downsample.0", "conv": "downsample.1"}
_CONVNEXT_BLOCK = {
    "depthwise_conv": "conv_dw",
    "layernorm": "norm",
    "pointwise_conv_1": "mlp.fc1",
    "pointwise_conv_2": "mlp.fc2",
    "layer_scale": "gamma",
}
_NOT_IN_A_BACKBONE = re.compile(r"(classifier|head)\..*|.*\.num_batches_tracked")


def assign_tensors(core: keras.Model, tensors: Mapping[str, np.ndarray], called: str) -> None:
    """Give every variable its tensor. Anything lacking, spare or of another shape is refused beforehand."""
    wanted = {name: (layer, variable) for name, layer, variable in _named_variables(core)}
    values = {name: _in_keras_order(tensors[name], wanted[name][0]) for name in wanted if name in tensors}
    faults = {
        "lacks": [name for name in wanted if name not in tensors],
        "also has": [name for name in tensors if not (name in wanted or _NOT_IN_A_BACKBONE.fullmatch(name))],
        "has other shapes for": [
            n for n, value in values.items() if value.shape != tuple(wanted[n][1].shape)
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"it {words} {listing(names, 4)}" for words, names in faults.items() if names)
        raise InputError(f"{called} does not fit Keras's {core.name}: {found}.")
    for name, (_, variable) in wanted.items():
        variable.assign(values[name].astype(np.float32))


def _named_variables(core: keras.Model) -> Iterator[tuple[str, keras.Layer, keras.Variable]]:
    # Only models list their layers in public, and a ConvNeXt nests some.
    layers = {one.name: one for one in core._flatten_layers() if not isinstance(one, keras.Model)}
    for name, layer in layers.items():
        for variable in layer.weights:
            module = _in_convnext(name) if name.startswith("convnext") else _in_efficientnet(name, layers)
            is_a_tensor_itself = name.endswith("layer_scale")
            yield module if is_a_tensor_itself else f"{module}.{_VARIABLES[variable.name]}", layer, variable


def _in_efficientnet(name: str, layers: Mapping[str, keras.Layer]) -> str:
    """Keras's `block2c_bn` is in timm's `blocks.1.2`."""
    if name in _EFFICIENTNET_ENDS:
        return _EFFICIENTNET_ENDS[name]
    block, _, part = name.partition("_")
    stage, place = int(block[-2]) - 1, ord(block[-1]) - ord("a")
    kind = f"{block}_expand_conv" in layers, f"{block}_bn" in layers
    return f"blocks.{stage}.{place}.{_BLOCKS[kind][part]}"


def _in_convnext(name: str) -> str:
    if found := re.search(r"_stage_(\d)_block_(\d+)_(.+)", name):
        return f"stages.{found[1]}.blocks.{found[2]}.{_CONVNEXT_BLOCK[found[3]]}"
    if found := re.search(r"_downsampling_(\w+)_(\d)", name):
        return f"stages.{int(found[2]) + 1}.{_CONVNEXT_DOWNSAMPLING[found[1]]}"
    return _CONVNEXT_STEM[name.rpartition("_")[2]]


def _in_keras_order(tensor: np.ndarray, layer: keras.Layer) -> np.ndarray:
    """PyTorch's kernels have the axes (outputs, inputs, height, width)."""
    if tensor.ndim != 4:
        return tensor.T
    return tensor.transpose((2, 3, 0, 1) if isinstance(layer, keras.layers.DepthwiseConv2D) else (2, 3, 1, 0))

"""timm's EfficientNets and ConvNeXts, from Hugging Face or a folder, built by `keras.applications`."""

import json
from pathlib import Path
from typing import Any

import keras
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from ciffnet.models import applications
from ciffnet.models.backbone_spec import BackboneSpec, normalising
from ciffnet.models.timm_tensors import assign_tensors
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
    config = _config(place)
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
        assign_tensors(core, load_file(path or _file(place, "model.safetensors")), path or place)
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


def _config(place: str) -> dict[str, Any]:
    return dict(json.loads(_file(place, "config.json").read_bytes()))


def _file(place: str, name: str) -> Path:
    if place.startswith(_ON_THE_HUB):
        return Path(hf_hub_download(place.removeprefix("hf://"), name))
    return Path(place, name)

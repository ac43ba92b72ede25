"""New networks from settings alone, for use outside a run."""

from typing import Any

import keras

from ciffnet.config import Config, check_backbone
from ciffnet.models import architectures
from ciffnet.models.backbones import fetch_configured
from ciffnet.models.network import Network
from tfrecords_tools._support.errors import InputError


def new_network(phase: int | None, settings: dict[str, Any]) -> Network:
    """The network as it enters `phase`, or with None its last."""
    config = Config().updated({"size": 384} | settings)
    if config.inputs:
        raise InputError("The setting inputs needs records. Train a run with it, and use `api.load`.")
    check_backbone(config)
    architecture = architectures.find(config.architecture)
    backbone, spec = fetch_configured(config)
    backbone.trainable = not config.freeze_backbone
    network = architecture(architecture.with_defaults(config), spec, backbone)
    network.pretrained = backbone.get_weights if config.weights != "none" else None
    for _ in network.stages[:phase]:
        network.grow()
    return network


def build_single_image(**settings: Any) -> keras.Model:
    """Phase 1's model: `{"primary": images}` in 0-255 RGB to `{"logit": (P,)}`. Takes any run settings."""
    return new_network(1, settings).compose()


def build_ciffnet(**settings: Any) -> keras.Model:
    """The whole model, in the form in which each image passes once through each extractor.

    Inputs are `primary` (P, size, size, 3) and `context` (C, size, size, 3) in 0-255 RGB, and `index`
    (P, slots), which lists each primary's context images, with -1 for an empty slot. Outputs are `logit`
    (P,), `context_logit` (C,) and `attention` (P, slots). P and C may differ, so call the model itself
    and not its `predict`. It takes any run settings: `build_ciffnet(backbone="tiny", size=64, bfus=1)`.
    """
    return new_network(None, settings).compose()

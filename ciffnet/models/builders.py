"""Building a new network from settings."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from ciffnet.config import Config, check_backbone
from ciffnet.data.input_columns import InputColumn
from ciffnet.data.metadata import Metadata
from ciffnet.models import ciffnet, custom, rivals
from ciffnet.models.backbones import fetch_backbone, rebuild_backbone
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.network import Network, NewBackbone
from tfrecords_tools._support.errors import InputError

_LAST_PHASE = 3


def build_ciffnet(**settings: Any) -> keras.Model:
    """Build the whole model of the paper's figure 2, as phase 3 has it: BatchNorm's statistics are fixed.

    Args:
        **settings: Any of a run's settings, such as `backbone`, `size` (384 by default) or `bfus`.
            `backbone` may be a Keras model, and `fusion` a Keras layer. The result holds copies of them.

    Returns:
        A functional model, in which each image passes once through each extractor. Its inputs are `primary`
        (P, size, size, 3) and `context` (C, size, size, 3) in 0-255 RGB, and `index` (P, slots), which lists
        each primary's rows of `context`, with -1 for an empty slot. Its outputs are `logit` (P,),
        `context_logit` (C,) and `attention` (P, slots).

    Example:
        ```python
        model = build_ciffnet(backbone="tiny", size=64, bfus=1)
        model.compile("adam", loss=CompoundLoss())
        model.fit(api.dataset("records/train", fold=0, size=64), epochs=5)
        ```
    """
    return new_network(_LAST_PHASE, settings).compose()


def build_single_image(**settings: Any) -> keras.Model:
    """Build phase 1's model, which judges each image alone.

    Args:
        **settings: Any of a run's settings, as for `build_ciffnet`.

    Returns:
        A functional model from `{"primary": images}` in 0-255 RGB to `{"logit": (P,)}`.

    Example:
        ```python
        model = build_single_image(backbone="tiny", size=64)
        logits = model({"primary": images})["logit"]
        ```
    """
    return new_network(1, settings).compose()


def new_network(phase: int, settings: dict[str, Any]) -> Network:
    """Build a phase's network outside any run, with the backbone's pretrained weights."""
    settings, own_backbone = custom.as_settings(settings)
    config = Config().updated({"size": 384} | settings)
    if config.inputs:
        raise InputError("The setting inputs needs records. Train a run with it, and use `api.load`.")
    check_backbone(config)
    rivals.check_settings(config)
    custom.check_parts(config, own_backbone)
    first, spec = fetch_backbone(config, own_backbone)

    def new_backbone(name: str) -> keras.Model:
        if name == first.name:
            return first
        another = rebuild_backbone(spec, name)
        if config.weights != "none":
            another.set_weights(first.get_weights())
        return another

    network = build_network(config, spec, (), new_backbone, phase)
    network.copy_weights("context_")
    if config.freeze_backbone:
        first.trainable = False
        return replace(network, frozen_backbone=first)
    return network


def build_network(
    config: Config, spec: BackboneSpec, columns: Sequence[InputColumn], new_backbone: NewBackbone, phase: int
) -> Network:
    """Build the config's architecture as a phase has it. `columns` are those of the setting `inputs`."""
    build = ciffnet.build if config.architecture == "ciff-net" else rivals.module_of(config).build
    return build(config, spec, Metadata(config, columns), new_backbone, phase)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make the layers that are built in this context start from the same weights every time.

    Keras's initialisers and dropout take their seeds from Python's generator. Unlike
    `keras.utils.set_random_seed`, this leaves the caller's generators as they were.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

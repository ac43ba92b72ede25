"""The backbones to choose from, and their pooled vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ciffnet import backend
from ciffnet.config import Config
from ciffnet.data.loading import Images
from experiments.study import slug
from tfrecords_tools._support.files import atomic_write
from tfrecords_tools.records import Records


class Candidate(NamedTuple):
    backbone: str
    size: int = 224
    colour_constancy: bool = False


CANDIDATES = {
    "DINOv2-small": Candidate("hf://facebook/dinov2-small"),
    "DINOv2-base": Candidate("hf://facebook/dinov2-base"),
    "ConvNeXt-T": Candidate("hf://timm/convnext_tiny.fb_in22k"),
    "EfficientNetV2-S": Candidate("hf://timm/tf_efficientnetv2_s.in21k"),
    "B3": Candidate("hf://timm/tf_efficientnet_b3.ns_jft_in1k"),
    "B0": Candidate("hf://timm/tf_efficientnet_b0.ns_jft_in1k"),
    "B0 at 320 px": Candidate("hf://timm/tf_efficientnet_b0.ns_jft_in1k", size=320),
    "B0 with colour constancy": Candidate("hf://timm/tf_efficientnet_b0.ns_jft_in1k", colour_constancy=True),
}


def vectors_of(name: str, sets: Sequence[Records], folder: Path) -> np.ndarray:
    """A candidate's four pooled depths for the plain images of all the sets. They are kept in `folder`."""
    path = folder / f"{slug(name)}-{'-'.join(one.fingerprint[:8] for one in sets)}.npy"
    if not path.exists():
        vectors = _encode(name, sets)
        with atomic_write(path) as draft, draft.open("wb") as file:
            np.save(file, vectors)
    return np.asarray(np.load(path))


def _encode(name: str, sets: Sequence[Records]) -> np.ndarray:
    engine, candidate = backend.start(), CANDIDATES[name]
    # These import Keras, which must wait for the choice of the engine.
    import keras

    from ciffnet.inference.encoding import Reader
    from ciffnet.inference.passes import Passes
    from ciffnet.models.backbones import fetch_configured

    xla = "dinov2" in candidate.backbone
    config = Config(backbone=candidate.backbone, size=candidate.size, depths=4, mksa=False, xla=xla)
    backbone, _ = fetch_configured(config)
    if candidate.colour_constancy:  # Shades of Grey, with the 6-norm of each channel as the light's colour.
        images = keras.Input(backbone.input.shape[1:])
        light = keras.ops.power(keras.ops.mean(keras.ops.power(images / 255, 6), (1, 2), True), 1 / 6)
        grey = keras.ops.sqrt(keras.ops.mean(keras.ops.square(light), 3, True))
        backbone = keras.Model(images, backbone(keras.ops.clip(images * grey / light, 0, 255)))
    rows = np.arange(sum(map(len, sets)))
    reader = Reader(engine, Images(sets, config), batch_size=8)
    parts = reader.stream(Passes(engine, config).maps(backbone), rows, np.zeros_like(rows), name)
    return np.concatenate(list(parts))

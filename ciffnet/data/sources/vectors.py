"""The feature vectors of a user's own model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.config import AUGMENTATIONS, FEATURES, Config
from ciffnet.data import decoding
from ciffnet.data.siblings import BLACK, ring_of_vectors
from ciffnet.data.sources.arrays import Arrays
from ciffnet.data.sources.base import Loaded, StoredSource
from tfrecords_tools import metadata
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.input_columns import InputColumn
from tfrecords_tools.records import Records
from tfrecords_tools.schema import order_by_name

# On vectors there is no image to encode or augment, so these settings are fixed.
WITHOUT_IMAGES: dict[str, Any] = {
    "backbone": FEATURES,
    "weights": "none",
    "size": None,
    "freeze_backbone": True,
    "mksa": False,
    "comparator": "none",
    "depths": 0,
    "beside": (),
    "views": 1,
    **dict.fromkeys(AUGMENTATIONS, False),
}


class Vectors(StoredSource):
    """They pass through the identity backbone. Zeros stand for the black image."""

    def __init__(self, sets: Sequence[Records], config: Config, columns: Sequence[InputColumn] = ()) -> None:
        super().__init__(sets, config, columns)
        parts, start = [], 0
        for records in sets:
            parts.append((start + np.arange(len(records)), self.vectors_of(records)[None]))
            start += len(records)
        black = np.zeros((1, 1, parts[0][1].shape[-1]), np.float32)
        self._arrays = Arrays([*parts, (np.array([BLACK]), black)])
        self._order = list(order_by_name(sets[0].manifest.feature_names)) or slice(None)

    @staticmethod
    def reads(records: Records) -> bool:
        return records.manifest.features > 0

    @staticmethod
    def vectors_of(records: Records) -> np.ndarray:
        return records.vectors

    @staticmethod
    def configure(records: Records, base: Config | None, settings: Mapping[str, Any]) -> Config:
        defaults = feature_defaults(len(records), records.manifest.features)
        config = (base or defaults).updated(settings)
        refuse_image_settings(config, records)
        return config

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        return self._arrays.load(rows, views)

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        vectors = self.take(rows, np.zeros_like(rows))[:, self._order]
        vectors = np.hstack([vectors, self._columns[rows]])
        return np.array([decoding.checksum(vector) for vector in vectors], np.int64)

    def _ring(self, own: pd.DataFrame, rows: np.ndarray, count: int) -> np.ndarray:
        tie_break = metadata.encode(own) @ metadata.AS_ONE_NUMBER
        patient, lesion = own["patient"].to_numpy(), own["lesion"].to_numpy()
        # A clinic's grades and whole millimetres are often equal. Runs on features alone keep their rule.
        striding = bool(self.config.inputs)
        return ring_of_vectors(patient, lesion, self.checksums(rows), tie_break, count, striding)


def refuse_image_settings(config: Config, records: Records) -> None:
    if idle := [key for key, value in WITHOUT_IMAGES.items() if getattr(config, key) != value]:
        held = "features" if records.manifest.features else "no images"
        raise InputError(
            f"{records.path} holds {held}, so these have no use: {listing(idle)}. Leave them out."
        )


def feature_defaults(images: int, dimensions: int) -> Config:
    """The defaults of a run on vectors. On a few, dropout is only noise, so it grows with their number."""
    return Config(
        **WITHOUT_IMAGES,
        probe=True,
        contrast=True,
        width=64,
        dropout=round(min(dimensions / 1024, 0.5), 2),
        batch_size=min(max(images // 100, 32), 256),
        epochs=(0, 12, 0),
        learning_rates=(1e-4, 3e-3, 1e-5),
        schedule="cosine",
        weight_decay="auto",
        precision="float32",
    )

"""Stored images, alone or with their masks."""

import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from joblib import cpu_count
from PIL import Image

from ciffnet.config import Config
from ciffnet.data import augment, decoding
from ciffnet.data.siblings import BLACK
from ciffnet.data.sources.base import Loaded, Source, StoredSource
from tfrecords_tools.input_columns import InputColumn
from tfrecords_tools.records import Records


def _located(sets: Sequence[Records], rows: np.ndarray) -> list[tuple[Records, int]]:
    """Each row's record set and its place there. BLACK falls to the first, and its place means nothing."""
    starts = np.cumsum([0, *map(len, sets)])
    owners = np.maximum(np.searchsorted(starts, rows, side="right") - 1, 0)
    return [(sets[owner], row - starts[owner]) for row, owner in zip(rows, owners, strict=True)]


class Images(StoredSource):
    """At the config's size or, if it has none, the records'. Only the batch in hand is in memory."""

    def __init__(self, sets: Sequence[Records], config: Config, columns: Sequence[InputColumn] = ()) -> None:
        super().__init__(sets, config, columns)
        self.size = config.size or sets[0].manifest.size
        self._sides = {records.manifest.size for records in sets}
        self.known_checksums: dict[int, int] = {}

    @staticmethod
    def reads(records: Records) -> bool:
        return records.manifest.size > 0

    @staticmethod
    def configure(records: Records, base: Config | None, settings: Mapping[str, Any]) -> Config:
        config = (base or Config()).updated(settings)
        return config.updated({"size": config.size or records.manifest.size})

    def test_time_views(self, count: int, rows: int) -> list[Loaded]:
        flips_and_turns = (np.full(rows, view) for view in range(1, count))
        return [{"warp": augment.transforms(views, self.size, self.config)} for views in flips_and_turns]

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        largest, located = max(self._sides), _located(self.sets, rows)
        # An image from smaller records fills the top left corner, and its taps reach no further.
        stored = np.zeros((len(rows), largest, largest, 3), np.uint8)
        for image, row, (records, place) in zip(stored, rows.tolist(), located, strict=True):
            if row == BLACK:
                continue
            if (side := records.manifest.size) == largest:
                self._decode(row, records, place, into=image)
            else:
                image[:side, :side] = self._decode(row, records, place)
        loaded = {"stored": stored}
        if self._sides != {self.size}:
            each = [augment.resizing(records.manifest.size, self.size, largest) for records, _ in located]
            loaded["taps"], loaded["tap_weights"] = map(np.stack, zip(*each, strict=True))
        if views.any():
            loaded["warp"] = augment.transforms(views, self.size, self.config)
            if self.config.colour_jitter or self.config.coarse_dropout:
                loaded["colours"], loaded["kept"] = augment.distortions(views, self.config)
        return loaded

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        """The checksum of each image's stored pixels. One that has been loaded is not decoded again."""
        new = [row for row in rows.tolist() if row not in self.known_checksums]

        def note_checksum(row: int, located: tuple[Records, int]) -> None:
            self._decode(row, *located)

        with ThreadPoolExecutor(cpu_count()) as pool:
            list(pool.map(note_checksum, new, _located(self.sets, np.array(new, int))))
        return np.array([self.known_checksums[row] for row in rows.tolist()], np.int64)

    def _decode(self, row: int, records: Records, place: int, into: np.ndarray | None = None) -> np.ndarray:
        pixels = decoding.decode(records.jpeg(place), into)
        if row not in self.known_checksums:
            if self.on_decode:
                self.on_decode(row, pixels)
            self.known_checksums[row] = decoding.checksum(pixels)
        return pixels


class WithMasks(Source):
    """A source's images with their masks, from 0 to 1, as a fourth channel. Both get the same warp."""

    def __init__(self, source: Source, sets: Sequence[Records], config: Config) -> None:
        self.source, self.sets, self.size = source, sets, config.size or 0

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        stored = (Image.open(io.BytesIO(records.mask(row))) for records, row in _located(self.sets, rows))
        masks = np.array([one.resize((self.size,) * 2, Image.Resampling.BILINEAR) for one in stored])
        return self.source.load(rows, views) | {"mask": masks[..., None]}

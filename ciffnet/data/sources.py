"""Model inputs by row number: images or vectors from records, or arrays from a cache."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from joblib import cpu_count
from keras import ops
from PIL import Image

from ciffnet.config import Config
from ciffnet.data import augment, decoding
from ciffnet.data.context import BLACK, EMPTY, ring
from ciffnet.data.model_input import model_input, only_casts
from tfrecords_tools.records import Records

# Arrays with one row for each input. `stored` holds the values in their stored type, so that few bytes travel
# to the device. Any others say what `model_input` is to do with them there.
Loaded = dict[str, np.ndarray]


class Source(ABC):
    @abstractmethod
    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        """What makes each row's input, in the view of that number. Several threads may call it at once."""

    def take(self, rows: np.ndarray, views: np.ndarray) -> np.ndarray:
        """The inputs themselves. Nothing is compiled, so this is for a few rows."""
        loaded = self.load(rows, views)
        if only_casts(loaded):
            return loaded["stored"].astype(np.float32, copy=False)
        each = (
            {name: ops.convert_to_tensor(one[n]) for name, one in loaded.items()} for n in range(len(rows))
        )
        return np.stack([ops.convert_to_numpy(model_input(one)) for one in each])


def _located(sets: Sequence[Records], rows: np.ndarray) -> list[tuple[Records, int]]:
    """Each row's record set and its place there. BLACK stays as it is."""
    starts = np.cumsum([0, *map(len, sets)])
    owners = np.maximum(np.searchsorted(starts, rows, side="right") - 1, 0)
    return [(sets[owner], row - starts[owner]) for row, owner in zip(rows, owners, strict=True)]


class Images(Source):
    """The images of several record sets, numbered in a row. Only the batch in hand is in memory."""

    def __init__(self, sets: Sequence[Records], size: int, config: Config) -> None:
        self.sets, self.size, self.config = sets, size, config
        self._sides = {records.manifest.size for records in sets}
        self.known_checksums: dict[int, int] = {}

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


class Arrays(Source):
    """Cached feature maps or vectors. Each part is `(rows, array)`, the array of shape (views, rows, ...)."""

    def __init__(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._arrays = [np.asarray(array) for _, array in parts]  # Indexing a memmap object is slower.
        # Each row's part and its place there. The last entry is that of BLACK.
        self._places = np.full((2, max(rows.max() for rows, _ in parts) + 2), np.iinfo(np.int32).max)
        for number, (rows, _) in enumerate(parts):
            self._places[:, rows] = np.full(len(rows), number), np.arange(len(rows))

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        part, place = self._places[:, rows]
        picked = np.empty((len(rows), *self._arrays[0].shape[2:]), self._arrays[0].dtype)
        for number in np.unique(part):
            array, own = self._arrays[number], part == number
            picked[own] = array[views[own] % len(array), place[own]]
        return {"stored": picked}


class Resident(Source):
    """Cached vectors that stay on the devices, so that a batch carries only their places in `table`.

    The table has room for all `capacity` rows of the records, so that its shape is the same in every fold.
    """

    def __init__(self, rows: np.ndarray, vectors: np.ndarray, capacity: int) -> None:
        self._rows, self._vectors, self._room = rows, vectors, capacity + 1  # BLACK takes the last place.
        self.bytes = 4 * len(vectors) * self._room * vectors.shape[-1]

    def table(self) -> np.ndarray:
        table = np.zeros((len(self._vectors), self._room, self._vectors.shape[-1]), np.float32)
        table[:, self._rows] = self._vectors
        return table.reshape(-1, table.shape[-1])

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        return {"place": (views % len(self._vectors) * self._room + rows % self._room).astype(np.int32)}

    def take(self, rows: np.ndarray, views: np.ndarray) -> np.ndarray:
        return self.table()[self.load(rows, views)["place"]]


class Vectors(Arrays):
    """The users' own features in several record sets, numbered in a row. Zeros stand for the black image."""

    def __init__(self, sets: Sequence[Records]) -> None:
        starts = np.cumsum([0, *map(len, sets)])
        parts = [
            (start + np.arange(len(one)), one.vectors[None]) for start, one in zip(starts, sets, strict=False)
        ]
        super().__init__(
            [*parts, (np.array([BLACK]), np.zeros((1, 1, sets[0].manifest.features), np.float32))]
        )

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        """The ranks of the vectors' checksums. They keep equal vectors apart, which need not be copies."""
        own = [decoding.checksum(vector) for vector in self.take(rows, np.zeros_like(rows))]
        return np.argsort(np.argsort(own, kind="stable"))


def stored_inputs(sets: Sequence[Records], config: Config) -> Images | Vectors:
    return Vectors(sets) if sets[0].manifest.features else Images(sets, config.size or 0, config)


def siblings_of(stored: Images | Vectors, table: pd.DataFrame, rows: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` siblings for each of `rows`, which are whole patients, as places among them."""
    if not count:
        return np.full((len(rows), 1), EMPTY, np.int32)
    patient, lesion = (table[name].to_numpy()[rows] for name in ("patient", "lesion"))
    return ring(patient, lesion, stored.checksums(rows), count)

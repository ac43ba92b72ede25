"""Loading a batch's rows: from the records or a cache, on threads, and onto the devices.

A source loads the stored values in their stored type, so that few bytes travel to the device. The other
arrays that it loads tell `augmentation.model_input` what to do with them there.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, Protocol

import farmhash
import numpy as np
import pandas as pd
import simplejpeg
from joblib import cpu_count
from keras import ops

from ciffnet.config import Config
from ciffnet.data import augmentation
from ciffnet.data.sampling import Batch
from ciffnet.data.siblings import BLACK, Siblings, weighted_sums
from tfrecords_tools.records import Records
from tfrecords_tools.records.schema import order_by_name

Loaded = dict[str, np.ndarray]  # arrays with one row for each input, of which `stored` holds the values
Placed = Any  # arrays on the devices, in a form that only their engine reads
CHECKSUM_BITS = 31  # An image's key has its checksum in these low bits, and its sum of pixels above them.
# These are not split among the replicas. Each needs all the pool's labels, since it gets all its vectors.
_WHOLE = ("context_label", "class_weights")
_ROLES = ("primary", "context", "partner")


class Source(ABC):
    """Gives a model's inputs by their row numbers."""

    @abstractmethod
    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        """Load each row in the view of that number. Several threads may call it at once."""

    def take(self, rows: np.ndarray, views: np.ndarray) -> np.ndarray:
        """Return the inputs themselves. Nothing is compiled, so this is for a few rows."""
        loaded = self.load(rows, views)
        if augmentation.only_casts(loaded):
            return loaded["stored"].astype(np.float32, copy=False)
        each = (
            {name: ops.convert_to_tensor(one[n]) for name, one in loaded.items()} for n in range(len(rows))
        )
        return np.stack([ops.convert_to_numpy(augmentation.model_input(one)) for one in each])


class Arrays(Source):
    """Feature maps or vectors. Each part is `(rows, array)`, with an array of shape (views, rows, ...)."""

    def __init__(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._arrays = [np.asarray(array) for _, array in parts]  # Indexing a memmap object is slower.
        self._black = max(rows.max() for rows, _ in parts) + 1
        # A row that no part holds gets a place that raises an IndexError.
        self._part_and_place = np.full((2, self._black + 1), np.iinfo(np.int32).max)
        for number, (rows, _) in enumerate(parts):
            own = np.where(rows == BLACK, self._black, rows)
            self._part_and_place[:, own] = np.full(len(rows), number), np.arange(len(rows))

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        part, place = self._part_and_place[:, np.where(rows == BLACK, self._black, rows)]
        picked = np.empty((len(rows), *self._arrays[0].shape[2:]), self._arrays[0].dtype)
        for number in np.unique(part):
            array, own = self._arrays[number], part == number
            picked[own] = array[views[own] % len(array), place[own]]
        return {"stored": picked}


class RecordSource(Source):
    """What several record sets hold, with their rows numbered one after another."""

    merge_copies: ClassVar[bool]

    @abstractmethod
    def keys(self, rows: np.ndarray) -> np.ndarray:
        """Return numbers that depend on the content alone, by which a patient's lesions are put in order."""

    def siblings(self, table: pd.DataFrame, metadata: np.ndarray, rows: np.ndarray) -> Siblings:
        """Describe `rows`, which must be whole patients, for the choice of each one's siblings."""
        patient, lesion = (table[name].to_numpy()[rows] for name in ("patient", "lesion"))
        return Siblings(patient, lesion, self.keys(rows), metadata[rows], self.merge_copies)


class Vectors(Arrays, RecordSource):
    """A user's own features. Zeros stand for the black image, and one 0 for a row that has no features."""

    merge_copies = False

    def __init__(self, sets: Sequence[Records]) -> None:
        parts, start = [], 0
        for one in sets:
            vectors = one.vectors if one.manifest.features else np.zeros((len(one), 1), np.float32)
            parts.append((start + np.arange(len(one)), vectors[None]))
            start += len(one)
        super().__init__([*parts, (np.array([BLACK]), np.zeros((1, 1, vectors.shape[-1]), np.float32))])
        self._order = list(order_by_name(sets[0].manifest.feature_names)) or slice(None)

    def keys(self, rows: np.ndarray) -> np.ndarray:
        return weighted_sums(self.take(rows, np.zeros_like(rows))[:, self._order])


class Images(RecordSource):
    """Stored images, at the config's size or else at the records'. Only the current batch is in memory.

    Attributes:
        on_decode: If it is set, it is called with each row and its pixels when they are first decoded.
    """

    merge_copies = True

    def __init__(self, sets: Sequence[Records], config: Config) -> None:
        self.sets, self.config, self.size = sets, config, config.size or sets[0].manifest.size
        self.on_decode: Callable[[int, np.ndarray], None] | None = None
        self.known_keys: dict[int, int] = {}
        self._sides = {records.manifest.size for records in sets}

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        largest, located = max(self._sides), locate(self.sets, rows)
        # An image from smaller records fills the top left corner, and resizing reads only that corner.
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
            each = [
                augmentation.resizing(records.manifest.size, self.size, largest) for records, _ in located
            ]
            loaded["taps"], loaded["tap_weights"] = map(np.stack, zip(*each, strict=True))
        if views.any():
            loaded["warp"] = augmentation.transforms(views, self.size, self.config)
            if self.config.colour_jitter or self.config.coarse_dropout:
                loaded["colours"], loaded["kept"] = augmentation.distortions(views, self.config)
        return loaded

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """An image's key is its sum of pixels, followed by a checksum so that only copies share a key."""
        new = [row for row in rows.tolist() if row not in self.known_keys]

        def decode(row: int, located: tuple[Records, int]) -> None:
            self._decode(row, *located)

        with ThreadPoolExecutor(cpu_count()) as pool:
            list(pool.map(decode, new, locate(self.sets, np.array(new, int))))
        return np.array([self.known_keys[row] for row in rows.tolist()], np.int64)

    def _decode(self, row: int, records: Records, place: int, into: np.ndarray | None = None) -> np.ndarray:
        pixels = decode_jpeg(records.jpeg(place), into)
        if row not in self.known_keys:
            if self.on_decode:
                self.on_decode(row, pixels)
            total = int(pixels.reshape(len(pixels), -1).sum(axis=0, dtype=np.uint32).sum())
            # FarmHash is the checksum that a SavedModel can compute, as `tf.fingerprint`.
            checksum = farmhash.fingerprint64(pixels.tobytes()) % (1 << CHECKSUM_BITS)
            self.known_keys[row] = total << CHECKSUM_BITS | checksum
        return pixels


def source_of(sets: Sequence[Records], config: Config) -> RecordSource:
    """Return the source for whatever these record sets hold."""
    return Images(sets, config) if sets[0].manifest.size else Vectors(sets)


def decode_jpeg(jpeg: bytes, into: np.ndarray | None = None) -> np.ndarray:
    """Decode to uint8 RGB, in the memory of `into` if that is given. Other threads run meanwhile.

    The pixels equal TensorFlow's, which the SavedModel uses. Pillow's differ by up to 10 levels.
    """
    return np.asarray(simplejpeg.decode_jpeg(jpeg, "RGB", fastdct=True, buffer=into))


def locate(sets: Sequence[Records], rows: np.ndarray) -> list[tuple[Records, int]]:
    """Return each row's record set and its place there. BLACK's place means nothing."""
    starts = np.cumsum([0, *map(len, sets)])
    owners = np.maximum(np.searchsorted(starts, rows, side="right") - 1, 0)
    return [(sets[owner], row - starts[owner]) for row, owner in zip(rows, owners, strict=True)]


class Devices(Protocol):
    """What the loader needs of an engine."""

    replicas: int
    local: range
    loader_threads: int

    def put(self, split: Mapping[str, Any], whole: Mapping[str, np.ndarray]) -> Placed: ...


def own_share(batch: Batch, local: range, replicas: int) -> Batch:
    """Return the rows of this worker's `local` replicas. Padding with repeated rows evens them out."""
    share = {}
    for name, values in batch.items():
        each = -(-len(values) // replicas)
        padded = values
        if each * replicas > len(values) and name != "class_weights":
            padded = np.resize(values, (each * replicas, *values.shape[1:]))
            if name == "sample_weight":
                padded[len(values) :] = 0
        share[name] = padded if name in _WHOLE else padded[local.start * each : local.stop * each]
    return share


def load_ahead(
    batches: Iterable[Batch], source: Source, roles: Sequence[str], devices: Devices
) -> Iterator[Placed]:
    """Yield each batch on the devices, with what `source` loaded in the place of the rows of each role."""

    def load(batch: Batch) -> Placed:
        share = own_share(batch, devices.local, devices.replicas)
        whole = {name: share.pop(name) for name in _WHOLE if name in share}
        split: dict[str, Any] = {k: v for k, v in share.items() if k.removesuffix("_view") not in _ROLES}
        split |= {role: source.load(share[role], share[f"{role}_view"]) for role in roles}
        return devices.put(split, whole)

    pool = ThreadPoolExecutor(devices.loader_threads)
    ahead: deque[Future[Placed]] = deque()
    try:
        for batch in batches:
            ahead.append(pool.submit(load, batch))
            if len(ahead) > devices.loader_threads + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

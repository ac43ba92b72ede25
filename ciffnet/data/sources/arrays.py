"""Cached maps or vectors, on the host or on the devices."""

from collections.abc import Sequence

import numpy as np

from ciffnet.data.siblings import BLACK
from ciffnet.data.sources.base import Loaded, Source

_ABSENT = np.iinfo(np.int32).max  # As a place, it makes a row that no part holds an IndexError.


def _black_last(rows: np.ndarray, last: int) -> np.ndarray:
    return np.where(rows == BLACK, last, rows)


class Arrays(Source):
    """Cached feature maps or vectors. Each part is `(rows, array)`, the array of shape (views, rows, ...)."""

    def __init__(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._arrays = [np.asarray(array) for _, array in parts]  # Indexing a memmap object is slower.
        self._black = max(rows.max() for rows, _ in parts) + 1
        self._part_and_place = np.full((2, self._black + 1), _ABSENT)
        for number, (rows, _) in enumerate(parts):
            own = _black_last(rows, self._black)
            self._part_and_place[:, own] = np.full(len(rows), number), np.arange(len(rows))

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        part, place = self._part_and_place[:, _black_last(rows, self._black)]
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
        self._vectors, self._black, self._room = vectors, capacity, capacity + 1
        self._rows = _black_last(rows, self._black)
        self.bytes = 4 * len(vectors) * self._room * vectors.shape[-1]

    def table(self) -> np.ndarray:
        table = np.zeros((len(self._vectors), self._room, self._vectors.shape[-1]), np.float32)
        table[:, self._rows] = self._vectors
        return table.reshape(-1, table.shape[-1])

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        places = (views % len(self._vectors)) * self._room + _black_last(rows, self._black)
        return {"place": places.astype(np.int32)}

    def take(self, rows: np.ndarray, views: np.ndarray) -> np.ndarray:
        return self.table()[self.load(rows, views)["place"]]

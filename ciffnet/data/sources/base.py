"""What every source has, and what one that reads records has besides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from keras import ops

from ciffnet.config import Config
from ciffnet.data import decoding
from ciffnet.data.model_input import model_input, only_casts
from ciffnet.data.siblings import EMPTY, ring
from tfrecords_tools import input_columns
from tfrecords_tools.input_columns import InputColumn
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


class StoredSource(Source):
    """What several record sets hold, with their rows numbered one after another.

    The model's input `columns` play a part in the choice of siblings, so that names play none.

    Attributes:
        on_decode: If it is set, a source of pictures calls it with each row and its stored pixels, when it
            first decodes them.
    """

    on_decode: Callable[[int, np.ndarray], None] | None = None

    def __init__(self, sets: Sequence[Records], config: Config, columns: Sequence[InputColumn] = ()) -> None:
        self.sets, self.config = sets, config
        self._columns = np.concatenate([input_columns.encode(records, columns) for records in sets])

    @staticmethod
    @abstractmethod
    def reads(records: Records) -> bool: ...

    @staticmethod
    @abstractmethod
    def configure(records: Records, base: Config | None, settings: Mapping[str, Any]) -> Config:
        """The settings over `base` or, without one, over the defaults for such records."""

    @abstractmethod
    def checksums(self, rows: np.ndarray) -> np.ndarray:
        """Numbers that rest on the content alone, and order a patient's ring. Copies have the same."""

    def test_time_views(self, count: int, rows: int) -> list[Loaded]:
        """For each of the first `count` views that differs from the plain one, what it adds to `load`'s."""
        return []

    def siblings(self, table: pd.DataFrame, rows: np.ndarray, count: int) -> np.ndarray:
        """Up to `count` siblings for each of `rows`, which are whole patients, as places among them."""
        if not count:
            return np.full((len(rows), 1), EMPTY, np.int32)
        return self._ring(table.iloc[rows], rows, count)

    def _ring(self, own: pd.DataFrame, rows: np.ndarray, count: int) -> np.ndarray:
        """`own` is the table's part for `rows`."""
        tie_break = np.array([decoding.checksum(inputs) for inputs in self._columns[rows]], np.int64)
        return ring(
            own["patient"].to_numpy(), own["lesion"].to_numpy(), self.checksums(rows), count, tie_break
        )

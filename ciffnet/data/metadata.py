"""What follows an image's features in its vector: age, sex and site, and then the columns of `inputs`."""

from collections.abc import Sequence

import numpy as np

from ciffnet.config import Config
from tfrecords_tools import input_columns, metadata
from tfrecords_tools.input_columns import InputColumn
from tfrecords_tools.records import Records


class Metadata:
    """One model's. A row of zeros means that all is unknown, and `width` may be 0.

    Attributes:
        fields: For each input, the number of the column that it comes from.
        numbers: How many inputs, at the end, are numbers that each fold standardises.
    """

    def __init__(self, config: Config, columns: Sequence[InputColumn] = ()) -> None:
        self.has_age_sex_site, self.columns = config.metadata, columns
        usual = metadata.FIELD_OF if config.metadata else metadata.FIELD_OF[:0]
        own = input_columns.field_of(columns)
        self.fields = np.concatenate([usual, own + len(set(usual))])
        self.width, self.columns_width = len(self.fields), len(own)
        self.numbers = sum(not one.classes for one in columns)

    def of(self, *sets: Records) -> np.ndarray:
        """Of shape (rows, width), with the sets' rows one after another."""
        found = []
        for records in sets:
            own = input_columns.encode(records, self.columns)
            found.append(np.hstack([metadata.encode(records.rows), own]) if self.has_age_sex_site else own)
        return np.concatenate(found)

    def draw_known(self, rows: int, dropout: float, rng: np.random.Generator) -> np.ndarray:
        """For each field of so many rows, whether it stays known in training."""
        return rng.random((rows, self.fields.max() + 1)) >= dropout

    def only(self, known: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The inputs with zeros for the fields that `draw_known` dropped."""
        return np.asarray(inputs * known[:, self.fields])

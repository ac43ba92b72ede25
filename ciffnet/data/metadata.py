"""What a model knows of an image besides its pixels: age, sex, site, the columns of `inputs`, diagnoses."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ciffnet.config import Config
from ciffnet.data import input_columns
from ciffnet.data.input_columns import InputColumn
from tfrecords_tools.labels import Positive
from tfrecords_tools.labels.diagnoses import CLASSES
from tfrecords_tools.records import Records
from tfrecords_tools.tables import metadata


class Metadata:
    """The inputs that follow an image's features in its vector. A row of zeros means that all are unknown.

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
        """Encode records as an array of shape (rows, width), with the sets' rows one after another."""
        found = []
        for records in sets:
            own = input_columns.encode(records, self.columns)
            found.append(np.hstack([metadata.encode(records.rows), own]) if self.has_age_sex_site else own)
        return np.concatenate(found)

    def draw_known(self, rows: int, dropout: float, rng: np.random.Generator) -> np.ndarray:
        """Draw, for each field of this many rows, whether it stays known in training."""
        return rng.random((rows, self.fields.max() + 1)) >= dropout

    def only(self, known: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The inputs with zeros for the fields that `draw_known` dropped."""
        return np.asarray(inputs * known[:, self.fields])


# The other codes, and no code, leave the class open.
_CLASS_OF = {name: name for name in CLASSES} | {"AK": "AKIEC", "KA": "AKIEC"}
_CLASS_OF |= dict.fromkeys(("MAL_OTH", "INF", "INDET"), "OTHER")
_NEGATIVE = {"melanoma": set(CLASSES) - {"MEL"}, "malignant": set(CLASSES) - {"MEL", "BCC", "SCC"}}
_POSITIVE = {"melanoma": {"MEL"}, "malignant": {"MEL", "BCC", "SCC", "AKIEC", "OTHER"}}


def allowed_classes(rows: pd.DataFrame, positive: Positive) -> np.ndarray:
    """Mark each row's own diagnosis or, where it has none, all that its label allows, as (rows, classes)."""
    by_label = np.array([[name in side[positive] for name in CLASSES] for side in (_NEGATIVE, _POSITIVE)])
    allowed = by_label[rows["target"].to_numpy()]
    own = allowed & (rows["diagnosis"].map(_CLASS_OF).to_numpy(object)[:, None] == np.array(CLASSES, object))
    return np.where(own.any(axis=1, keepdims=True), own, allowed).astype(np.float32)


def has_diagnoses(rows: pd.DataFrame) -> bool:
    """Whether any row says more than its label does."""
    return bool((rows["diagnosis"].isin(_CLASS_OF) & (rows["diagnosis"] != "MEL")).any())

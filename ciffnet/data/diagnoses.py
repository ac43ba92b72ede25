"""Each row's diagnosis as the classes that it allows, since many rows say only benign or melanoma."""

import numpy as np
import pandas as pd

from tfrecords_tools.diagnoses import CLASSES
from tfrecords_tools.labels import Positive

# The other codes, and no code, leave the class open.
_CLASS_OF = {name: name for name in CLASSES} | {"AK": "AKIEC", "KA": "AKIEC"}
_CLASS_OF |= dict.fromkeys(("MAL_OTH", "INF", "INDET"), "OTHER")
_NEGATIVE = {"melanoma": set(CLASSES) - {"MEL"}, "malignant": set(CLASSES) - {"MEL", "BCC", "SCC"}}
_POSITIVE = {"melanoma": {"MEL"}, "malignant": {"MEL", "BCC", "SCC", "AKIEC", "OTHER"}}


def allowed_classes(rows: pd.DataFrame, positive: Positive) -> np.ndarray:
    """Of shape (rows, classes): 1 for a row's own class or, without one, for each that its label allows."""
    by_label = np.array([[name in side[positive] for name in CLASSES] for side in (_NEGATIVE, _POSITIVE)])
    allowed = by_label[rows["target"].to_numpy()]
    own = allowed & (rows["diagnosis"].map(_CLASS_OF).to_numpy(object)[:, None] == np.array(CLASSES, object))
    return np.where(own.any(axis=1, keepdims=True), own, allowed).astype(np.float32)


def has_diagnoses(rows: pd.DataFrame) -> bool:
    """Whether any row says more than its label does."""
    return bool((rows["diagnosis"].isin(_CLASS_OF) & (rows["diagnosis"] != "MEL")).any())

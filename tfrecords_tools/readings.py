"""What one column of labels says of each row.

A reading is a frame of 0, 1 or NaN under these names, which decide in this order.

- `melanoma` and `malignant`: what the column states.
- `usual`: the label of a borderline diagnosis.

The reading of a column of diagnoses also has each row's `word`, and the `code` of its class.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from tfrecords_tools.diagnoses import BY_CODE, Vocabulary

Positive = Literal["melanoma", "malignant"]
QUESTIONS = ["melanoma", "malignant"]
Readings = Mapping[str, pd.DataFrame]  # by the heading of the column that was read


class Meaning(NamedTuple):
    """How a column of verdicts is to be read."""

    question: str  # `melanoma` or `malignant`
    inferred: bool = False  # whether its heading leaves the question open


def other_question(positive: Positive) -> str:
    return "malignant" if positive == "melanoma" else "melanoma"


def _reading(index: pd.Index, **answers: pd.Series | None) -> pd.DataFrame:
    blank = dict.fromkeys(("melanoma", "malignant", "usual"), np.nan)
    return pd.DataFrame(blank | {name: one for name, one in answers.items() if one is not None}, index=index)


def of_diagnoses(words: pd.Series, positive: Positive, vocabulary: Vocabulary) -> pd.DataFrame:
    found = {word: vocabulary.identify(word) for word in words.unique()}
    codes = words.map({word: one.code if one else "" for word, one in found.items()})

    def fact(name: str) -> pd.Series:
        """A field of each row's class as 0 or 1, or NaN if the class is unknown or does not settle it."""
        return codes.map({code: np.float64(getattr(one, name)) for code, one in BY_CODE.items()}).astype(
            float
        )

    borderline = fact("borderline") == 1
    reading = _reading(
        words.index,
        melanoma=fact("melanoma"),
        malignant=fact("malignant").mask(borderline),
        usual=fact("malignant").where(borderline) if positive == "malignant" else None,
    )
    return reading.assign(word=words, code=codes)


def of_verdicts(values: pd.Series, unsure: pd.Series, meaning: Meaning) -> pd.DataFrame:
    firm = values.mask(unsure)
    # A verdict half answers the other question: a melanoma is malignant, and a benign lesion is no melanoma.
    return _reading(
        values.index,
        melanoma=firm if meaning.question == "melanoma" else firm.where(firm == 0),
        malignant=firm if meaning.question == "malignant" else firm.where(firm == 1),
        usual=values.where(unsure),
    )

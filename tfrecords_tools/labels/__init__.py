"""From a table's cells to each row's label: 1, 0 or UNLABELLED. `reading.read_labels` is the way in."""

from typing import Literal, NamedTuple

Positive = Literal["melanoma", "malignant"]
UNLABELLED = -1  # Such a lesion is context for its siblings, and counts in no loss and no figure.


class WordCount(NamedTuple):
    """How many rows with one diagnosis got each label."""

    word: str
    code: str
    negative: int
    positive: int
    unlabelled: int = 0

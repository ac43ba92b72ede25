"""The flow of images and patients from a table to its records, as a paper reports it."""

from collections.abc import Collection, Mapping

import pandas as pd
from pydantic import BaseModel

TABLE = "table"
MARKED_DUPLICATES = "marked duplicates"
OTHER_TYPE = "another image type"
MISSING = "missing files"
UNREADABLE = "unreadable files"
OPPOSITE_LABELS = "copies with opposite labels"
NO_LABEL = "no label (context only)"


class Step(BaseModel):
    """What remains after the exclusion that is called `name`.

    `positives` is None while rows remain that were later left out, and whose labels could not be read.
    """

    name: str
    images: int
    patients: int
    positives: int | None


def steps(rows: pd.DataFrame, exclusions: Mapping[str, Collection[str]]) -> list[Step]:
    """`rows` has every image_name of the table, with its patient_id, and its target or NaN."""
    found = [_remaining(TABLE, rows)]
    for reason, names in exclusions.items():
        if names:
            rows = rows[~rows["image_name"].isin(list(names))]
            found.append(_remaining(reason, rows))
    return found


def _remaining(name: str, rows: pd.DataFrame) -> Step:
    positives = None if rows["target"].isna().any() else int((rows["target"] == 1).sum())
    return Step(name=name, images=len(rows), patients=rows["patient_id"].nunique(), positives=positives)

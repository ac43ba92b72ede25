"""Finding one picture, or one feature vector, that is both positive and negative."""

import io
from collections.abc import Callable

import numpy as np
import pandas as pd
from PIL import Image

from tfrecords_tools.folds import linked

_COPIES = ("source_hash", "jpeg_hash", "copy_hash")
_LEAST_CONTRAST = 2.0  # Below this deviation of its 8-bit values, a picture is all but blank.


def find(rows: pd.DataFrame, jpeg: Callable[[int], bytes]) -> list[pd.DataFrame]:
    """The rows of each such picture, in order of name. `jpeg` gives the resized image at an index of `rows`.

    Different blank pictures may be equal once resized, so those are copies only if their files are equal.
    """
    suspects = _divided(rows)
    pictures = suspects[suspects["jpeg_hash"] != ""].drop_duplicates("jpeg_hash")["jpeg_hash"]
    blank = [digest for index, digest in pictures.items() if _is_blank(jpeg(index))]
    copies = _divided(
        suspects.assign(jpeg_hash=suspects["jpeg_hash"].mask(suspects["jpeg_hash"].isin(blank), ""))
    )
    return [part for _, part in copies.sort_values("image_name").groupby("picture", sort=False)]


def describe(copies: pd.DataFrame) -> str:
    """`a (positive) and b (negative)`."""
    sides = copies["target"].map({1: "positive", 0: "negative"})
    return " and ".join(f"{name} ({side})" for name, side in zip(copies["image_name"], sides, strict=True))


def _divided(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows whose copies have another label, with the number of their `picture`."""
    rows = rows.assign(picture=linked(rows, _COPIES))
    return rows[rows.groupby("picture")["target"].transform("nunique") > 1]


def _is_blank(jpeg: bytes) -> bool:
    with Image.open(io.BytesIO(jpeg)) as picture:
        return bool(np.asarray(picture).std(axis=(0, 1)).max() < _LEAST_CONTRAST)

"""Finding one image, or one feature vector, that is both positive and negative."""

import io
from collections.abc import Callable

import numpy as np
import pandas as pd
from PIL import Image

from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.links.groups import HASHES, sharing

_FEWEST_DISTINCT = 0.4  # Vectors that repeat more often may describe patients, whose lesions differ in label.
_LEAST_CONTRAST = 2.0  # Below this deviation of its 8-bit values, an image is all but blank.


def find(rows: pd.DataFrame, jpeg: Callable[[int], bytes]) -> list[pd.DataFrame]:
    """The rows of each such image, in order of name. `jpeg` gives the resized image at an index of `rows`.

    Equal vectors count only if they also have the same number in the column `copy`.
    Different blank images may be equal once resized, so those are copies only if their files are equal.
    """
    vector = rows["features_hash"] + rows["copy"].astype(str)
    are_of_images = rows["features_hash"].nunique() >= _FEWEST_DISTINCT * len(rows)
    suspects = _divided(rows.assign(vector=vector.where((rows["features_hash"] != "") & are_of_images, "")))
    images = suspects[suspects["jpeg_hash"] != ""].drop_duplicates("jpeg_hash")["jpeg_hash"]
    blank = [digest for index, digest in images.items() if _is_blank(jpeg(index))]
    copies = _divided(
        suspects.assign(jpeg_hash=suspects["jpeg_hash"].mask(suspects["jpeg_hash"].isin(blank), ""))
    )
    return [part for _, part in copies.sort_values("image_name").groupby("image", sort=False)]


def describe(copies: pd.DataFrame) -> str:
    """`a (positive) and b (negative)`."""
    sides = copies["target"].map({1: "positive", 0: "negative", UNLABELLED: "no label"})
    return " and ".join(f"{name} ({side})" for name, side in zip(copies["image_name"], sides, strict=True))


def _divided(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows whose copies have another label, with the number of their `image`."""
    rows = rows.assign(image=sharing([rows[name] for name in (*HASHES, "vector")]))
    labels = rows["target"].mask(rows["target"] == UNLABELLED)
    return rows[labels.groupby(rows["image"]).transform("nunique") > 1]


def _is_blank(jpeg: bytes) -> bool:
    with Image.open(io.BytesIO(jpeg)) as image:
        return bool(np.asarray(image).std(axis=(0, 1)).max() < _LEAST_CONTRAST)

"""What one set of images has in common with another, for `--extra` and for scoring alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from ciffnet_support.errors import counted, listing
from tfrecords_tools import near_duplicates, vector_copies
from tfrecords_tools.delimited import heading
from tfrecords_tools.input_columns import cells_of, columns_of
from tfrecords_tools.names import image_key
from tfrecords_tools.records import Records

# An image that has several things in common is counted under the first of these.
CONTENT, NAME, PICTURE, VECTOR, LESION, PATIENT, SIBLING = REASONS = (
    "by content", "by name", "by near-duplicate picture", "by feature vector", "by lesion", "by patient",
    "by a patient or lesion shared with one of those",
)  # fmt: skip
_MOST_LISTED = 20
# Unrelated sources count their images and patients alike: 1, 0002, IMG_0003, P4.
_SERIAL = r"(?i)(img|image|dsc[nf]?|photo|p|patient|l|lesion)?[ _-]?\d{1,6}"


@dataclass(frozen=True)
class Overlap:
    """The links from a set of `size` images to a known set.

    `links` has, for each reason, pairs of a row of the known set and a row of the other. Where many known
    rows share an id, the first stands for them all: no split parts them.
    """

    size: int
    links: dict[str, np.ndarray]
    caveats: tuple[str, ...] = ()

    def reasons(self, known_rows: np.ndarray) -> np.ndarray:
        """For each image, what links it to any of `known_rows`, or "" if nothing does."""
        found = np.full(self.size, "", dtype=object)
        for reason in reversed(REASONS):
            if (pairs := self.links.get(reason)) is not None:
                found[pairs[np.isin(pairs[:, 0], known_rows), 1]] = reason
        return found


def tally(reasons: np.ndarray) -> str:
    """`Overlap.reasons` in words, such as "3 by name, 12 by patient"."""
    counts = Counter(reasons)
    return ", ".join(f"{counts[reason]:,} {reason}" for reason in REASONS if counts[reason])


@lru_cache(maxsize=8)  # Every fold asks, and the answer takes a pass over all the pictures.
def between(known: Records, other: Records, inputs: tuple[str, ...] = ()) -> Overlap:
    """Compare two record sets by content, name, picture or vector, lesion and patient.

    In records of a table alone, the numbers among the columns of `inputs` are the vector.
    """
    if known.manifest.is_table_only:
        return by_ids(known.rows, other.rows, _copied_numbers(known, other, inputs), VECTOR)
    if known.manifest.features:
        return by_ids(
            known.rows, other.rows, vector_copies.copies_between(known.vectors, other.vectors), VECTOR
        )
    return by_ids(known.rows, other.rows, near_duplicates.copies_between(known, other))


def _copied_numbers(known: Records, other: Records, inputs: Sequence[str]) -> np.ndarray | None:
    shared = [key for key in inputs if all(heading(one.manifest.kept, key) for one in (known, other))]
    pairs = zip(columns_of(known, shared), columns_of(other, shared), strict=True)
    numbers = [ours for ours, theirs in pairs if not (ours.classes or theirs.classes)]
    if not numbers:
        return None
    ours, theirs = (cells_of(one, numbers) for one in (known, other))
    usual = ours.median().fillna(0)
    return vector_copies.copies_between(*(one.fillna(usual).to_numpy(np.float32) for one in (ours, theirs)))


def with_itself(records: Records) -> Overlap:
    """What `between` would find in two copies of one record set, without reading a picture."""
    return Overlap(len(records), {CONTENT: np.arange(len(records)).repeat(2).reshape(-1, 2)})


def by_ids(
    known: pd.DataFrame, other: pd.DataFrame, copies: np.ndarray | None = None, found_by: str = PICTURE
) -> Overlap:
    """Compare two tables by the columns that `known` has. `copies` are the pairs that look the same."""

    def equal(*columns: str) -> np.ndarray:
        pairs = [_equal(known[name], other[name]) for name in columns if name in known]
        return np.concatenate([np.empty((0, 2), int), *pairs])

    links = {CONTENT: equal("source_hash", "jpeg_hash"), LESION: equal("lesion_id")}
    links[found_by] = equal() if copies is None else copies
    # An image without a patient has an id made from its name, and names have their own rule.
    patients = other["patient_id"].mask(other["patient_id"] == "image:" + other["image_name"], "")
    links[PATIENT] = _equal(known["patient_id"], patients)
    links[NAME], caveats = _namesakes(known, other, np.concatenate([links[CONTENT], links[found_by]]))
    caveats += _listed(known, other, links[found_by], found_by)
    for reason, column in (PATIENT, "patient_id"), (LESION, "lesion_id"):
        shared = other[column].iloc[links[reason][:, 1]]
        if len(serial := shared[shared.str.fullmatch(_SERIAL)]):
            caveats.append(
                f"Both sets have a {column} such as {serial.iloc[0]!r}. If their sources only number alike, "
                "put a prefix before the ids in one table."
            )
    return Overlap(len(other), links, tuple(caveats))


def _listed(known: pd.DataFrame, other: pd.DataFrame, copies: np.ndarray, found_by: str) -> list[str]:
    """A sentence that names the copies under other names, so that a person can check them."""
    ours, theirs = known["image_name"].to_numpy()[copies[:, 0]], other["image_name"].to_numpy()[copies[:, 1]]
    pairs = sorted(f"{new} = {old}" for old, new in zip(ours, theirs, strict=True) if old != new)
    return [f"The matches {found_by} are {listing(pairs, _MOST_LISTED)}."] if pairs else []


def _equal(known: pd.Series, other: pd.Series) -> np.ndarray:
    """Pair each row of `other` with the first row of `known` that has its value, unless that is blank."""
    first = np.flatnonzero(~known.duplicated() & (known != ""))
    place = pd.Index(known.iloc[first]).get_indexer(other)
    return np.column_stack([first[place[place >= 0]], np.flatnonzero(place >= 0)])


def _namesakes(known: pd.DataFrame, other: pd.DataFrame, copies: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The pairs with one name, and a caveat if serial numbers were taken for a coincidence.

    Those count only where most of them also show the same picture, as in two exports of one collection.
    """
    keys = [rows["image_name"].map(image_key) for rows in (known, other)]
    stems = [key.str.replace(r".*/", "", regex=True) for key in keys]
    # A name's folder is passed over only where the rest of it identifies the image.
    telling = [stem.mask(stem.duplicated(keep=False) | stem.str.fullmatch(_SERIAL), "") for stem in stems]
    pairs = np.unique(np.concatenate([_equal(*keys), _equal(*telling)]), axis=0)
    serial = keys[1].str.fullmatch(_SERIAL).to_numpy(bool)[pairs[:, 1]]
    as_one_number = [len(other), 1]  # `isin` compares numbers, and not pairs.
    confirmed = np.isin(pairs[serial] @ as_one_number, copies @ as_one_number)
    if 2 * confirmed.sum() >= len(confirmed):
        return pairs, []
    example = other["image_name"].iloc[pairs[serial][~confirmed][0, 1]]
    return pairs[~serial], [
        f"Both sets have {counted(int((~confirmed).sum()), 'name')} such as {example!r}: a serial number "
        "alone is not taken for the same image."
    ]

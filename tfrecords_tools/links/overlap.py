"""The links between two sets of images, as between a run's training images and those that it is tested on."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import listing
from tfrecords_tools.links import image_copies, vector_copies
from tfrecords_tools.links.groups import HASHES, NO_PAIRS, equal_pairs, id_keys
from tfrecords_tools.names import image_key

ID_COLUMNS = ("image_name", "patient_id", "lesion_id", *HASHES)
# An image that has several things in common is counted under the first of these.
CONTENT, NAME, COPY, LESION, PATIENT, GROUP = REASONS = (
    "by content", "by name", "as a copy", "by lesion", "by patient",
    "by a patient or lesion shared with one of those",
)  # fmt: skip
_MOST_LISTED = 20
# Unrelated sources count their images and patients alike: 1, 0002, IMG_0003, P4.
_SERIAL = r"(?i)(img|image|dsc[nf]?|photo|p|patient|l|lesion)?[ _-]?\d{1,6}"


class Identities(NamedTuple):
    """The ids and content by which a set's images can be recognised.

    Attributes:
        rows: Each image's ID_COLUMNS.
        signatures: Each image's signature, or None if the set has no images.
        numbers: Otherwise, each one's features or measurements.
    """

    rows: pd.DataFrame
    signatures: np.ndarray | None = None
    numbers: pd.DataFrame | None = None

    def copies(self) -> np.ndarray:
        """Find the copies within the set.

        Returns:
            Pairs of positions, of shape (pairs, 2).
        """
        if self.signatures is not None:
            return image_copies.copies_among(self.signatures)
        return NO_PAIRS if self.numbers is None else vector_copies.copies_among(self.numbers)

    def compact(self) -> "Identities":
        """Keep only what is needed to search this set for another's images.

        Returns:
            The same, with fewer columns of numbers.
        """
        if self.numbers is None:
            return self
        return self._replace(numbers=vector_copies.telling_columns(self.numbers))


@dataclass(frozen=True)
class Overlap:
    """The links from a new set to a known one.

    Attributes:
        group: The group of each new image, within its own set.
        links: For each of REASONS, pairs of a known row and a new one. Where many known rows share an id, the
            first stands for them all, since no split parts them.
        details: Sentences that let a person check the links. They hold names and ids.
    """

    group: np.ndarray
    links: dict[str, np.ndarray]
    details: tuple[str, ...] = ()

    def reasons(self, known_rows: np.ndarray) -> np.ndarray:
        """Say what links each new image to some of the known ones.

        Args:
            known_rows: Positions in the known set.

        Returns:
            For each new image, one of REASONS, or "" if nothing links it or its group to those rows.
        """
        found = np.full(len(self.group), "", dtype=object)
        for reason in reversed(REASONS):
            pairs = self.links.get(reason, NO_PAIRS)
            found[pairs[np.isin(pairs[:, 0], known_rows), 1]] = reason
        found[(found == "") & np.isin(self.group, self.group[found != ""])] = GROUP
        return found


def tally(reasons: np.ndarray) -> str:
    """Put `Overlap.reasons` in words.

    Args:
        reasons: What it returned.

    Returns:
        A phrase such as "3 by name, 12 by patient".
    """
    counts = Counter(reasons)
    return ", ".join(f"{counts[reason]:,} {reason}" for reason in REASONS if counts[reason])


def between(known: Identities, new: Identities, group: np.ndarray) -> Overlap:
    """Compare two sets by content, name, lesion and patient.

    Args:
        known: The set to search among, as `Identities.compact` gives it.
        new: The set whose images are looked for.
        group: The group of each of its images.

    Returns:
        The links that were found.
    """
    copies = NO_PAIRS
    if known.signatures is not None and new.signatures is not None:
        copies = image_copies.copies_between(known.signatures, new.signatures)
    elif known.numbers is not None and new.numbers is not None:
        copies = vector_copies.copies_between(known.numbers, new.numbers)
    same_bytes = np.concatenate([equal_pairs(known.rows[name], new.rows[name]) for name in HASHES])
    links = {CONTENT: same_bytes, COPY: copies}
    links[NAME] = _namesakes(known.rows, new.rows, np.concatenate([same_bytes, copies]))
    details = _renamed(known.rows, new.rows, copies)
    for reason, column in (PATIENT, "patient_id"), (LESION, "lesion_id"):
        links[reason] = equal_pairs(id_keys(known.rows[column]), id_keys(new.rows[column]))
        shared = new.rows[column].iloc[links[reason][:, 1]]
        if len(serial := shared[shared.str.fullmatch(_SERIAL)]):
            details.append(
                f"Both sets have a {column} such as {serial.iloc[0]!r}. If their sources only number alike, "
                "put a prefix before the ids in one table."
            )
    return Overlap(group, links, tuple(details))


def _renamed(known: pd.DataFrame, new: pd.DataFrame, copies: np.ndarray) -> list[str]:
    ours, theirs = known["image_name"].to_numpy()[copies[:, 0]], new["image_name"].to_numpy()[copies[:, 1]]
    pairs = sorted(f"{name} = {old}" for old, name in zip(ours, theirs, strict=True) if old != name)
    return [f"The copies are {listing(pairs, _MOST_LISTED)}."] if pairs else []


def _namesakes(known: pd.DataFrame, new: pd.DataFrame, copies: np.ndarray) -> np.ndarray:
    """The pairs with one name.

    Serial numbers count only where most of them also have the same content, as in two exports of one
    collection.
    """
    keys = [rows["image_name"].map(image_key) for rows in (known, new)]
    stems = [key.str.replace(r".*/", "", regex=True) for key in keys]
    # A name's folder is passed over only where the rest of it identifies the image.
    telling = [stem.mask(stem.duplicated(keep=False) | stem.str.fullmatch(_SERIAL), "") for stem in stems]
    pairs = np.unique(np.concatenate([equal_pairs(*keys), equal_pairs(*telling)]), axis=0)
    serial = keys[1].str.fullmatch(_SERIAL).to_numpy(bool)[pairs[:, 1]]
    as_one_number = [len(new), 1]  # `isin` compares numbers, and not pairs.
    confirmed = np.isin(pairs[serial] @ as_one_number, copies @ as_one_number)
    return np.asarray(pairs if 2 * confirmed.sum() >= len(confirmed) else pairs[~serial])

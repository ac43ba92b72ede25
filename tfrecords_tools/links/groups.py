"""Numbering the lesions and groups of one set of images."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

NO_PAIRS = np.empty((0, 2), int)
NO_PATIENT = "image:"  # An image for which the table names no patient gets this and its own name as an id.
HASHES = ("source_hash", "jpeg_hash")  # of the user's file, and of the stored image
_TRAILING_ZEROS = re.compile(r"^(\d+[.,]\d*?)0+$")
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")


def id_key(text: str) -> str:
    """What all the spellings of an id have in common.

    Spreadsheets rewrite `0007` as `7` or `7.0`, and people write `P-07` for `p7`.

    Args:
        text: A patient's or a lesion's id, as it was typed.

    Returns:
        Its words in lower case and its numbers without leading zeros, or "" for a blank id.
    """
    if text.startswith(NO_PATIENT):
        return ""
    plain = _TRAILING_ZEROS.sub(r"\1", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(part.lstrip("0") or "0" for part in _WORD_OR_NUMBER.findall(plain)) or text


def id_keys(ids: pd.Series) -> pd.Series:
    """Apply `id_key` to a column, once for each distinct id.

    Args:
        ids: A column of text.

    Returns:
        The keys, with the same index.
    """
    codes, distinct = pd.factorize(ids)
    return pd.Series(np.array([id_key(one) for one in distinct.tolist()], object)[codes], ids.index)


def equal_pairs(known: pd.Series, new: pd.Series) -> np.ndarray:
    """Pair each value of `new` with the first equal one of `known`. Blanks are equal to nothing.

    Args:
        known: The column to search in.
        new: The column whose values are looked up. It may be the same one.

    Returns:
        Pairs of a position in `known` and a position in `new`, of shape (pairs, 2).
    """
    first = np.flatnonzero(~known.duplicated() & (known != ""))
    place = pd.Index(known.iloc[first]).get_indexer(new)
    return np.column_stack([first[place[place >= 0]], np.flatnonzero(place >= 0)])


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """Number the sets of rows that pairs connect, directly or in a chain.

    Args:
        count: The number of rows.
        pairs: Pairs of their positions, of shape (pairs, 2).

    Returns:
        Each row's set. The sets are numbered from 0, in the order of their first rows.
    """
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def sharing(columns: Sequence[pd.Series], pairs: np.ndarray = NO_PAIRS) -> np.ndarray:
    """Number the sets of rows that share a value in any column, directly or in a chain.

    Args:
        columns: Columns of one length.
        pairs: Further pairs of rows that belong together.

    Returns:
        Each row's set, as `connected` numbers them.
    """
    return connected(len(columns[0]), np.concatenate([pairs, *(equal_pairs(one, one) for one in columns)]))


def with_groups(rows: pd.DataFrame, copies: np.ndarray = NO_PAIRS) -> pd.DataFrame:
    """Work out which rows show one lesion, and which no split may part.

    Args:
        rows: A frame with `patient_id`, `lesion_id` and any of HASHES.
        copies: The pairs of rows whose content is the same.

    Returns:
        The rows with two more columns of numbers. Those with one `lesion` are never each other's context.
        A `group` is one or more patients, joined by the spellings of an id or by a lesion that they share.
    """
    # Two spellings may be two patients or two lesions after all, so they are only kept on one side of a
    # split.
    lesion = sharing([rows["lesion_id"], *(rows[name] for name in HASHES if name in rows)], copies)
    group = sharing([pd.Series(lesion), id_keys(rows["patient_id"]), id_keys(rows["lesion_id"])])
    return rows.assign(lesion=lesion, group=group)


def describe_split_groups(rows: pd.DataFrame) -> list[str]:
    """Say which groups lie in several folds.

    Args:
        rows: A frame with `image_name`, `patient_id`, `lesion`, `group` and `fold`.

    Returns:
        A line for each such group, which names one of its images in each fold. Where copies or images of one
        lesion are the cause, it names those.
    """
    split = rows[rows.groupby("group")["fold"].transform("nunique") > 1]
    across_folds = split.groupby("lesion")["fold"].transform("nunique") > 1
    by_lesion = across_folds.groupby(split["group"]).transform("any")
    lines: dict[tuple[str, int], list[str]] = {}
    for kind, key, own in (
        ("one lesion", "lesion", split[across_folds]),
        ("one patient", "group", split[~by_lesion]),
    ):
        for row in own.sort_values(["fold", "image_name"]).drop_duplicates([key, "fold"]).itertuples():
            whose = "" if row.patient_id.startswith(NO_PATIENT) else f" of patient {row.patient_id}"
            lines.setdefault((kind, getattr(row, key)), []).append(
                f"{row.image_name}{whose} in fold {row.fold}"
            )
    return sorted(f"{kind}: {', '.join(images)}" for (kind, _), images in lines.items())

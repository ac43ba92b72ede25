"""Duplicates, and folds of whole patients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ciffnet_support.errors import InputError, listing

SAME_LESION = ("lesion_id", "source_hash", "jpeg_hash")


def linked(rows: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Number the sets of rows that share a non-blank value in any of `columns`, directly or in a chain."""
    # The graph has an edge from each row to the first row with the same value.
    starts, ends = [], []
    for name in columns:
        filled = np.flatnonzero((rows[name] != "").to_numpy())
        codes = pd.factorize(rows[name].iloc[filled])[0]
        _, first_with_code = np.unique(codes, return_index=True)
        starts.append(filled)
        ends.append(filled[first_with_code[codes]])
    edges = np.concatenate(starts), np.concatenate(ends)
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(len(rows), len(rows)))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def split_groups(rows: pd.DataFrame) -> np.ndarray:
    """Number the sets of rows that no split may part: patients, joined by any duplicates between them."""
    return linked(rows, ["patient_id", *SAME_LESION, "copy_hash"])


def balanced_split(group: np.ndarray, labels: np.ndarray, parts: int, seed: int) -> np.ndarray:
    """Give each row a part, keeping groups whole and evening out positives, images and group sizes.

    Groups are dealt like cards, `parts` at a time and largest first, the largest of each round going
    to the part that has least. Those with positives go first. The seed orders groups that are alike.
    """
    _, member = np.unique(group, return_inverse=True)
    sizes = np.bincount(member)
    positives = np.bincount(member, labels == 1)
    jittered_sizes = sizes * np.random.default_rng(seed).uniform(0.9, 1.1, len(sizes))
    order = np.lexsort((-jittered_sizes, -positives))  # `lexsort` sorts by its last key first.

    part_of = np.zeros(len(sizes), dtype=np.int64)
    groups_held, images_held, positives_held = np.zeros((3, parts))

    def deal(one: int, part: int) -> None:
        part_of[one] = part
        groups_held[part] += 1
        images_held[part] += sizes[one]
        positives_held[part] += positives[one]

    for one in order[positives[order] > 0]:
        deal(one, np.lexsort((groups_held, images_held, positives_held))[0])
    without_positives = order[positives[order] == 0]
    for start in range(0, len(without_positives), parts):
        hand = without_positives[start : start + parts]
        largest_first = hand[np.argsort(-sizes[hand], kind="stable")]
        emptiest_first = np.lexsort((groups_held, images_held))
        for one, part in zip(largest_first, emptiest_first, strict=False):
            deal(one, part)
    return part_of[member]


def assign_folds(rows: pd.DataFrame, count: int, seed: int) -> np.ndarray:
    """The fold of each row: the table's own, renumbered from 0, or else a balanced split."""
    group = split_groups(rows)
    if "fold" in rows:
        check_given_folds(rows, group)
        return np.unique(rows["fold"], return_inverse=True)[1]
    if group.max() + 1 < count:
        raise InputError(
            f"{count} folds need {count} separate patients, but found {group.max() + 1}. Lower --folds."
        )
    return balanced_split(group, rows["target"].to_numpy(), count, seed)


def check_given_folds(rows: pd.DataFrame, group: np.ndarray) -> None:
    split = rows["fold"].groupby(group).transform("nunique") > 1
    if split.any():
        raise InputError(
            "The table's fold column splits these patients, or duplicates among their images: "
            f"{listing(rows['patient_id'][split].unique())}. Correct the column or remove it."
        )

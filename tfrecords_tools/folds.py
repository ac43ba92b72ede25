"""Folds of whole groups of linked images."""

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.labels import UNLABELLED
from tfrecords_tools.links.groups import describe_split_groups


def balanced_split(group: np.ndarray, labels: np.ndarray, parts: int, seed: int) -> np.ndarray:
    """Give each row a part, keeping groups whole and evening out positives, images and group sizes.

    Groups are dealt like cards, `parts` at a time and largest first, the largest of each round going
    to the part that has least. Those with positives go first. The seed orders groups that are alike.
    Only labelled images count, since the others are in no loss and no figure.
    """
    _, member = np.unique(group, return_inverse=True)
    sizes = np.bincount(member, labels != UNLABELLED)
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
    group = rows["group"].to_numpy()
    if "fold" in rows:
        check_given_folds(rows)
        return np.unique(rows["fold"], return_inverse=True)[1]
    if group.max() + 1 < count:
        raise InputError(
            f"{count} folds need {count} separate patients, but found {group.max() + 1}. Lower --folds."
        )
    return balanced_split(group, rows["target"].to_numpy(), count, seed)


def check_given_folds(rows: pd.DataFrame) -> None:
    """Refuse a table whose own folds part images that are linked.

    Args:
        rows: The table's rows, as `with_groups` gives them.
    """
    if split := describe_split_groups(rows):
        lines = listing(split, 200, "\n  ")
        raise InputError(
            f"The table's fold column splits patients, or copies of an image:\n  {lines}\n"
            "Give each line's images one fold, or remove the column."
        )

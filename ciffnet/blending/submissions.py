"""The members' test scores: set side by side."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from ciffnet.runs.members import Members
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.names import pair_names


class Submission(NamedTuple):
    member: str
    source: str  # what messages call it
    column: str
    by: str  # what paired it with its member: "key", "name", "order" or "run"
    scores: pd.Series  # by image name


def side_by_side(submissions: Sequence[Submission], members: Members) -> pd.DataFrame:
    """A column for each member, and a row for each image, named and ordered as in the first submission."""
    first, by_member = submissions[0], {}
    names = first.scores.index
    for one in submissions:
        places = pair_names(names.tolist(), one.scores.index.tolist(), one.source)
        found = [place for place in places if place is not None]
        if odd := [*names[pd.isna(places)], *one.scores.index.delete(found)]:
            raise InputError(
                f"The test scores of {first.source} and {one.source} differ in these images: {listing(odd)}. "
                "Every member must score the same test images."
            )
        by_member[one.member] = one.scores.to_numpy()[found]
    frame = pd.DataFrame(by_member, names)
    _require_own_scores(submissions, frame, members)
    return frame


def _require_own_scores(submissions: Sequence[Submission], scores: pd.DataFrame, members: Members) -> None:
    for one in submissions:
        if one.scores.nunique() == 1:
            raise InputError(
                f"Column {one.column} of {one.source} is {one.scores.iloc[0]:g} for every image, so it ranks "
                f"none. Give the scores of {one.member} for the whole test set."
            )
    for one, other in combinations(submissions, 2):
        are_copies = scores[one.member].equals(scores[other.member])
        if are_copies and not members.rank_alike(one.member, other.member):
            raise InputError(
                f"{one.source} and {other.source} hold the same scores, though {one.member} and "
                f"{other.member} differ. Give each member its own test scores."
            )

"""The members' test scores: read as their out-of-fold scores are, and set side by side."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.runs import score_columns
from ciffnet.runs.members import Members
from ciffnet_support.errors import InputError, listing
from tfrecords_tools.delimited import column_key, numbers
from tfrecords_tools.labels import UNLABELLED, Positive
from tfrecords_tools.names import image_key
from tfrecords_tools.table import ALIASES, read_named

_DESCRIBING = {alias for aliases in ALIASES.values() for alias in aliases}


class Submission(NamedTuple):
    member: str
    source: str  # what messages call it
    column: str
    by: str  # what paired it with its member: "key", "name", "order" or "run"
    scores: pd.Series  # by image name


def read_scores(path: Path, positive: Positive, columns: Mapping[str, str]) -> tuple[str, pd.Series]:
    """The name of the column that holds a file's test scores, and those scores by image name."""
    named = {column_key(role): name for role, name in columns.items()}
    name_column = next((named[role] for role in ALIASES["image_name"] if role in named), None)
    cells = read_named(path, name_column)
    cells = cells.set_axis(cells["image_name"].to_numpy())
    describing = _DESCRIBING | {
        column_key(name) for role, name in named.items() if role not in ("target", "score")
    }
    candidates = cells.drop(columns=list(describing), errors="ignore")
    asked = named.get("score")
    if asked and _is_plain_submission(candidates, asked):
        asked = None
    labels = np.full(len(cells), UNLABELLED)
    try:
        used = score_columns.choose(path, cells if asked else candidates, labels, positive, asked)
    except InputError as error:
        raise InputError(f"{error} In a submission, call that column as in the members' files.") from None
    scores = np.sum([_finite(cells[name], path) for name in used], axis=0)
    return "+".join(used), pd.Series(scores, cells.index)


def _is_plain_submission(candidates: pd.DataFrame, asked: str) -> bool:
    """Whether a file has one column of numbers under another name, as Kaggle's `target` beside `pred`."""
    asked_for = {column_key(name) for name in [asked, *asked.split("+")]}
    numeric = [name for name in candidates if numbers(candidates[name]).notna().any()]
    return len(numeric) == 1 and asked_for.isdisjoint(candidates.columns)


def _finite(cells: pd.Series, path: Path) -> np.ndarray:
    values = numbers(cells).to_numpy()
    bad = cells[~np.isfinite(values)]
    if len(bad):
        found = listing(f"{name} has {cell!r}" for name, cell in bad.items())
        raise InputError(f"Column {cells.name} of {path} needs a finite score for each image, but {found}.")
    return values


def side_by_side(submissions: Sequence[Submission], members: Members) -> pd.DataFrame:
    """A column for each member, and a row for each `image_key`, in the order of the first submission."""
    keyed = [one.scores.set_axis(one.scores.index.map(image_key)) for one in submissions]
    first, keys = submissions[0], keyed[0].index
    for one, scores in zip(submissions, keyed, strict=True):
        odd = [*first.scores.index[~keys.isin(scores.index)], *one.scores.index[~scores.index.isin(keys)]]
        if odd:
            raise InputError(
                f"The test scores of {first.source} and {one.source} differ in these images: {listing(odd)}. "
                "Every member must score the same test images."
            )
    by_member = {one.member: scores.loc[keys] for one, scores in zip(submissions, keyed, strict=True)}
    frame = pd.DataFrame(by_member)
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

"""Several runs' and files' out-of-fold scores on the same images, for `compare` and `blend`."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet.runs.group_order import in_fixed_order
from ciffnet.runs.named_files import Files, folder_names, named
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.labels import Positive
from tfrecords_tools.links.groups import sharing
from tfrecords_tools.names import pair_names

_DESCRIBING = ["image_name", "label", "patient_id", "count", "sex", "age", "site"]


class Members(NamedTuple):
    """`rows` is as in `score_files`, without a score. The frames have a column for each member."""

    rows: pd.DataFrame
    scores: pd.DataFrame
    folds: pd.DataFrame  # all 0 for a member that names none
    notes: list[str]
    positive: Positive = "melanoma"
    runs: Sequence[Run] = ()  # the first members

    @property
    def by_content(self) -> list[str]:
        """The members' names in an order that depends neither on the one given nor on that of the rows."""
        ranks = self.scores.rank()[self.rows["label"] == 1]
        return sorted(self.scores, key=lambda name: (sorted(ranks[name]), name))

    @property
    def shared_folds(self) -> np.ndarray:
        """Numbers the sets of images that every member scored with one model."""
        return np.unique(self.folds[self.by_content].to_numpy(), axis=0, return_inverse=True)[1].ravel()

    @property
    def folds_differ(self) -> bool:
        """Whether the members that have folds divide the images in different ways."""
        fold_counts = [count for count in self.folds.nunique() if count > 1]
        return bool(fold_counts and self.shared_folds.max() + 1 > min(fold_counts))

    def rank_alike(self, one: str, other: str) -> bool:
        return bool(self.scores[one].rank().equals(self.scores[other].rank()))

    def doubts(self) -> list[str]:
        """A sentence for each member that is likely not what was meant."""
        ranks, positive = self.scores.rank(), self.rows["label"] == 1
        if positive.all() or not positive.any():
            return ["the labels are all of one class, so AUC is undefined. Check --table and --positive."]
        found = []
        for name, own in ranks.items():
            if own.nunique() == 1:
                found.append(f"{name} gives every image one score. Check its column, or leave it out.")
            elif own[positive].mean() < own[~positive].mean():
                found.append(f"{name} has an AUC under 0.5. Check that its higher scores mean positive.")
        for one, other in combinations(ranks, 2):
            if ranks[one].equals(ranks[other]):
                found.append(f"{one} and {other} rank all images alike. If they are one model, give it once.")
        return found


def read_members(
    runs: Sequence[Path],
    predictions: Files,
    tables: Sequence[Path],
    positive: Positive | None,
    columns: Mapping[str, str] | None,
    diagnoses: Mapping[str, str] | None,
    allow_missing: bool,
) -> Members:
    """The runs come first, each at its last phase, and then the files."""
    files = named(predictions)
    _require_different([*runs, *(file.path for file in files)])
    if bool(files) != bool(tables) or ((columns or diagnoses) and not files):
        raise InputError("--predictions needs --table, and --table, --column and --diagnosis need it.")
    opened = [Run(path) for path in runs]
    positive = _agreed_positive(opened, positive)
    of_files = [file.name for file in files]
    names = [*folder_names(runs, of_files), *of_files]

    frames = [score_files.from_run(run, max(run.trained().values())) for run in opened]
    notes = [f"{run.path} is optimistic: monitor = fold." for run in opened if run.config.monitor == "fold"]
    labelled = None
    if files:
        table = score_files.read_labels(tables, positive, columns, diagnoses)
        labelled = pd.Index(table.rows["image_name"])
        read = [score_files.beside_labels(file.path, table, allow_missing) for file in files]
        frames += [one.rows for one in read]
        by_column = pd.Series(names[len(runs) :]).groupby([one.column for one in read])
        notes += [f"Scores are from column {column} in {listing(some, 3)}." for column, some in by_column]

    frames, left_out = _on_shared_images(names, frames, labelled, allow_missing)
    if left_out:
        notes.append(f"Left out for want of a score from every model: {counted(left_out, 'image')}.")
    by_name = dict(zip(names, frames, strict=True))
    _require_same_labels(by_name)
    rows = max(frames, key=_detail)[_DESCRIBING].assign(group=sharing([frame["group"] for frame in frames]))
    scores = pd.DataFrame({name: frame["score"] for name, frame in by_name.items()})
    folds = pd.DataFrame({name: frame.get("fold", 0) for name, frame in by_name.items()}, rows.index)
    members = Members(rows, scores, folds, notes, positive, opened)
    known = pd.concat([scores[members.by_content], folds[members.by_content]], axis=1)
    return members._replace(rows=in_fixed_order(rows, known))


def _require_different(paths: Sequence[Path]) -> None:
    cure = "Give two or more different models, as runs or as --predictions."
    if len(paths) < 2:
        raise InputError(cure)
    for one, other in combinations(paths, 2):
        if one.resolve() == other.resolve():
            raise InputError(f"{one} is given twice. {cure}")


def _detail(rows: pd.DataFrame) -> tuple[int, int, int]:
    """How well a member describes the images. Runs from different tables may know more or less."""
    known = rows["age"].notna().sum() + (rows[["sex", "site"]].fillna("") != "").to_numpy().sum()
    return -rows["patient_id"].nunique(), int(known), int(rows["count"].sum())


def _agreed_positive(runs: Sequence[Run], asked: Positive | None) -> Positive:
    meanings = {run.description.records.positive for run in runs}
    if asked:
        meanings.add(asked)
    if len(meanings) > 1:
        raise InputError(
            "The runs and --positive disagree on whether melanoma or any malignancy is positive."
        )
    return meanings.pop() if meanings else "melanoma"


def _on_shared_images(
    names: Sequence[str], frames: Sequence[pd.DataFrame], labelled: pd.Index | None, allow_missing: bool
) -> tuple[list[pd.DataFrame], int]:
    """The frames on the images that they all have, in one order, and how many images that leaves out.

    `labelled` has the names of a table's images, which count as left out even if no member scored them.
    """
    known = [] if labelled is None else labelled.tolist()
    keyed = []
    for name, frame in zip(names, frames, strict=True):
        own = frame["image_name"].tolist()
        places = pair_names(own, known, f"the images that {name} is compared with")
        spelt = [image if place is None else known[place] for image, place in zip(own, places, strict=True)]
        known += [image for image, place in zip(own, places, strict=True) if place is None]
        keyed.append(frame.set_axis(spelt))
    keys = [frame.index for frame in keyed]
    shared = reduce(pd.Index.intersection, keys)
    every = reduce(pd.Index.union, keys, shared if labelled is None else labelled)
    left_out = len(every) - len(shared)
    if left_out and not (allow_missing and len(shared)):
        fewest = int(np.argmin([len(own) for own in keys]))
        raise InputError(
            f"{names[fewest]} has no score for {listing(every.difference(keys[fewest]))}. The models share "
            f"{len(shared):,} of {len(every):,} images. To use only those, add --allow-missing."
        )
    return [frame.loc[shared].reset_index(drop=True) for frame in keyed], left_out


def _require_same_labels(frames: Mapping[str, pd.DataFrame]) -> None:
    first = next(iter(frames))
    for name, frame in frames.items():
        clash = frame["label"] != frames[first]["label"]
        if clash.any():
            raise InputError(
                f"{name} and {first} disagree on the label of {listing(frame['image_name'][clash])}."
            )

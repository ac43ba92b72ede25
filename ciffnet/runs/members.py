"""Several runs' and files' out-of-fold scores on the same images, for `compare` and `blend`."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.runs import score_files
from ciffnet.runs.folder import Run
from ciffnet_support.errors import InputError, counted, listing
from tfrecords_tools.labels import Positive
from tfrecords_tools.names import image_key

_DESCRIBING = ["image_name", "label", "patient_id", "count", "sex", "age", "site"]


class Members(NamedTuple):
    """`rows` is as in `score_files`, without a score. The frames have a column for each member."""

    rows: pd.DataFrame
    scores: pd.DataFrame
    folds: pd.DataFrame  # all 0 for a member that names none
    notes: list[str]

    @property
    def shared_folds(self) -> np.ndarray:
        """Numbers the sets of images that every member scored with one model."""
        return np.unique(self.folds.to_numpy(), axis=0, return_inverse=True)[1].ravel()

    @property
    def folds_differ(self) -> bool:
        """Whether the members that have folds divide the images in different ways."""
        fold_counts = [count for count in self.folds.nunique() if count > 1]
        return bool(fold_counts and self.shared_folds.max() + 1 > min(fold_counts))


def read_members(
    runs: Sequence[Path],
    files: Sequence[Path],
    tables: Sequence[Path],
    positive: Positive | None,
    columns: Mapping[str, str] | None,
    diagnoses: Mapping[str, str] | None,
    allow_missing: bool,
) -> Members:
    """The runs come first, each at its last phase, and then the files."""
    paths = [*runs, *files]
    if len(paths) < 2 or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Give two or more different models, each as --run or --predictions.")
    if bool(files) != bool(tables) or ((columns or diagnoses) and not files):
        raise InputError("--predictions needs --table, and --table, --column and --diagnosis need it.")
    opened = [Run(path) for path in runs]
    positive = _agreed_positive(opened, positive)
    names = _names(runs, files)

    frames = [score_files.from_run(run, max(run.trained().values())) for run in opened]
    notes = [f"{run.path} is optimistic: monitor = fold." for run in opened if run.config.monitor == "fold"]
    labelled = None
    if files:
        table = score_files.read_labels(tables, positive, columns, diagnoses)
        labelled = table.keys
        read = [score_files.beside_labels(path, table, allow_missing) for path in files]
        frames += [one.rows for one in read]
        by_column = pd.Series(names[len(runs) :]).groupby([one.column for one in read])
        notes += [f"Scores are from column {column} in {listing(some, 3)}." for column, some in by_column]

    frames, left_out = _on_shared_images(names, frames, labelled, allow_missing)
    if left_out:
        notes.append(f"Left out for want of a score from every model: {counted(left_out, 'image')}.")
    by_name = dict(zip(names, frames, strict=True))
    _require_same_labels(by_name)
    rows = frames[0][_DESCRIBING]
    scores = pd.DataFrame({name: frame["score"] for name, frame in by_name.items()})
    folds = pd.DataFrame({name: frame.get("fold", 0) for name, frame in by_name.items()}, rows.index)
    return Members(rows, scores, folds, notes)


def _agreed_positive(runs: Sequence[Run], asked: Positive | None) -> Positive:
    meanings = {run.description.records.positive for run in runs}
    if asked:
        meanings.add(asked)
    if len(meanings) > 1:
        raise InputError(
            "The runs and --positive disagree on whether melanoma or any malignancy is positive."
        )
    return meanings.pop() if meanings else "melanoma"


def _names(runs: Sequence[Path], files: Sequence[Path]) -> list[str]:
    """The folders' and files' own names, or their whole paths if two would be alike."""
    names = [run.resolve().name for run in runs] + [file.stem for file in files]
    if len(set(names)) == len(names):
        return names
    return [str(path) for path in (*runs, *files)]


def _on_shared_images(
    names: Sequence[str], frames: Sequence[pd.DataFrame], labelled: pd.Index | None, allow_missing: bool
) -> tuple[list[pd.DataFrame], int]:
    """The frames on the images that they all have, in one order, and how many images that leaves out.

    `labelled` has the keys of a table's images, which count as left out even if no member scored them.
    """
    keyed = [frame.set_index(frame["image_name"].map(image_key).to_numpy()) for frame in frames]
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

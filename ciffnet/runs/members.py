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
from tfrecords_tools.table import image_key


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
        named = self.folds.nunique()[lambda counts: counts > 1]
        return bool(len(named) and self.shared_folds.max() + 1 > named.min())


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
    meanings = {run.description.records.positive for run in opened} | ({positive} if positive else set())
    if len(meanings) > 1:
        raise InputError(
            "The runs and --positive disagree on whether melanoma or any malignancy is positive."
        )
    short = [path.resolve().name if path in runs else path.stem for path in paths]
    names = short if len(set(short)) == len(short) else list(map(str, paths))
    frames = [score_files.from_run(run, max(run.trained().values())) for run in opened]
    notes = [f"{run.path} is optimistic: monitor = fold." for run in opened if run.config.monitor == "fold"]
    if files:
        table = score_files.read_labels(tables, next(iter(meanings), "melanoma"), columns, diagnoses)
        read = [score_files.beside_labels(path, table, allow_missing) for path in files]
        frames += [one.rows for one in read]
        used = pd.Series(names[len(runs) :]).groupby([one.column for one in read])
        notes += [f"Scores are from column {column} in {listing(some, 3)}." for column, some in used]
    frames = [frame.set_index(frame["image_name"].map(image_key).to_numpy()) for frame in frames]
    common = reduce(pd.Index.intersection, (frame.index for frame in frames))
    every = reduce(pd.Index.union, (frame.index for frame in frames), table.keys if files else common)
    if len(common) < len(every):
        name, frame = min(zip(names, frames, strict=True), key=lambda pair: len(pair[1]))
        if not (allow_missing and len(common)):
            raise InputError(
                f"{name} has no score for {listing(every.difference(frame.index))}. The models share "
                f"{len(common):,} of {len(every):,} images. To use only those, add --allow-missing."
            )
        notes.append(
            f"Left out for want of a score from every model: {counted(len(every) - len(common), 'image')}."
        )
    frames = [frame.loc[common].reset_index(drop=True) for frame in frames]
    for name, frame in zip(names, frames, strict=True):
        if (clash := frame["label"] != frames[0]["label"]).any():
            raise InputError(
                f"{name} and {names[0]} disagree on the label of {listing(frame['image_name'][clash])}."
            )
    scores, folds = (
        pd.DataFrame(
            {name: frame.get(key, 0) for name, frame in zip(names, frames, strict=True)}, frames[0].index
        )
        for key in ("score", "fold")
    )
    described = ["image_name", "label", "patient_id", "count", "sex", "age", "site"]
    return Members(frames[0][described], scores, folds, notes)

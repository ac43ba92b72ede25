"""Reads several models' out-of-fold scores on the same images, for `compare` and `blend`."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.evaluation import score_files
from ciffnet.evaluation.score_files import in_fixed_order
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.labels import Positive
from tfrecords_tools.links.groups import sharing
from tfrecords_tools.names import pair_names
from tfrecords_tools.tables.files import TableSource

_IMAGE_COLUMNS = ["image_name", "label", "patient_id", *score_files.PATIENT_COUNTS, "sex", "age", "site"]


def names_of(files: Sequence[TableSource]) -> list[str]:
    """Name each model by its key in a dict, or by its file's stem, or by its path if two stems are equal."""
    names = [file.name for file in files]
    return names if len(set(names)) == len(names) else list(map(str, files))


def folder_names(runs: Sequence[Path], taken: Sequence[str] = ()) -> list[str]:
    """Name each run by its folder, or by its whole path if two names, or one of `taken`, would be equal."""
    for spell in (lambda run: run.resolve().name), str, (lambda run: str(run.resolve())):
        names = list(map(spell, runs))
        if len({*names, *taken}) == len(names) + len(taken):
            return names
    raise InputError(f"Two of the models have one name: {listing([*names, *taken], 30)}. Rename one.")


class ModelScores(NamedTuple):
    """Several models' scores of the same images.

    `rows` is as in `score_files`, without a score. `scores` and `folds` have a column for each model.
    """

    rows: pd.DataFrame
    scores: pd.DataFrame
    folds: pd.DataFrame  # all 0 for a model that names none
    notes: list[str]
    positive: Positive = "melanoma"
    runs: Sequence[Run] = ()  # the models that are runs, which come first

    @property
    def canonical_order(self) -> list[str]:
        """The models' names in an order that depends neither on the one given nor on that of the rows."""
        ranks = self.scores.rank()[self.rows["label"] == 1]
        return sorted(self.scores, key=lambda name: (sorted(ranks[name]), name))

    @property
    def shared_folds(self) -> np.ndarray:
        """Number the sets of images that share a fold in every model."""
        return np.unique(self.folds[self.canonical_order].to_numpy(), axis=0, return_inverse=True)[1].ravel()

    @property
    def folds_differ(self) -> bool:
        """Whether the models that have folds divide the images in different ways."""
        fold_counts = [count for count in self.folds.nunique() if count > 1]
        return bool(fold_counts and self.shared_folds.max() + 1 > min(fold_counts))

    def rank_alike(self, one: str, other: str) -> bool:
        return bool(self.scores[one].rank().equals(self.scores[other].rank()))

    def warnings(self) -> list[str]:
        """A warning for each model whose scores are constant, reversed or a copy of another's."""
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
                found.append(f"{one} and {other} rank the images identically. Are they the same model?")
        return found


def read_models(
    runs: Sequence[Path],
    files: Sequence[TableSource],
    tables: Sequence[TableSource],
    positive: Positive | None,
    columns: Mapping[str, str] | None,
    diagnoses: Mapping[str, str] | None,
    allow_missing: bool,
) -> ModelScores:
    """Read the runs, each at its last phase, and then the files. The arguments are the flags of `compare`.

    Returns:
        The scores on the images that all the models have. Without `allow_missing`, that must be every image.
    """
    require_different([*runs, *(file.path for file in files)], "Give two or more different models.")
    if len(runs) + len(files) < 2:
        raise InputError("Give two or more different models, as runs or as --predictions.")
    if (tables or columns or diagnoses) and not files:
        raise InputError("--table, --column and --diagnosis have a use only with --predictions.")
    opened = [Run(path) for path in runs]
    positive = _agreed_positive(opened, positive)
    of_files = names_of(files)
    names = [*folder_names(runs, of_files), *of_files]

    frames = [score_files.from_run(run, max(run.trained().values())) for run in opened]
    notes = [f"{run.path} is optimistic: monitor = fold." for run in opened if run.config.monitor == "fold"]
    labelled = None
    if files:
        table, read = None, []
        for file in files:
            if not (table and tables):  # Without --table, each file has its own labels.
                table = score_files.read_labels(tables, file, positive, columns, diagnoses)
            read.append(score_files.from_file(file, table, allow_missing))
        if table and tables:
            labelled = pd.Index(score_files.only_labelled(table.rows)["image_name"])
        frames += [one.rows for one in read]
        by_column = pd.Series(names[len(runs) :]).groupby([one.column for one in read])
        notes += [f"Scores are from column {column} in {listing(some, 3)}." for column, some in by_column]

    frames, left_out = _on_shared_images(names, frames, labelled, allow_missing)
    if left_out:
        notes.append(f"Left out because not every model scored them: {counted(left_out, 'image')}.")
    by_name = dict(zip(names, frames, strict=True))
    _require_same_labels(by_name)
    rows = max(frames, key=_detail)[_IMAGE_COLUMNS].assign(
        group=sharing([frame["group"] for frame in frames])
    )
    scores = pd.DataFrame({name: frame["score"] for name, frame in by_name.items()})
    folds = pd.DataFrame({name: frame.get("fold", 0) for name, frame in by_name.items()}, rows.index)
    models = ModelScores(rows, scores, folds, notes, positive, opened)
    known = pd.concat([scores[models.canonical_order], folds[models.canonical_order]], axis=1)
    return models._replace(rows=in_fixed_order(rows, known))


def require_different(paths: Sequence[Path | None], hint: str) -> None:
    """Refuse a file or a run that is given twice. None stands for data that is in memory."""
    for one, other in combinations(filter(None, paths), 2):
        if one.resolve() == other.resolve():
            raise InputError(f"{one} is given twice. {hint}")


def _detail(rows: pd.DataFrame) -> tuple[int, int, int]:
    """How well a model describes the images. Runs from different tables may know more or less."""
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

    `labelled` has the names of a table's images, which count as left out even if no model scored them.
    """
    known = [] if labelled is None else labelled.tolist()
    keyed = []
    for name, frame in zip(names, frames, strict=True):
        own = frame["image_name"].tolist()
        indices = pair_names(own, known, f"the images that {name} is compared with")
        spelt = [image if index is None else known[index] for image, index in zip(own, indices, strict=True)]
        known += [image for image, index in zip(own, indices, strict=True) if index is None]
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

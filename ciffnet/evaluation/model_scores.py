"""Reads several models' out-of-fold scores on the same images, for `compare` and `blend`."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce, wraps
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ciffnet.evaluation import score_files
from ciffnet.evaluation.score_files import in_fixed_order
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools.in_memory import takes_data
from tfrecords_tools.labels import Positive
from tfrecords_tools.links.groups import sharing
from tfrecords_tools.names import pair_names

_IMAGE_COLUMNS = ["image_name", "label", "patient_id", "count", "sex", "age", "site"]

Result = TypeVar("Result")
Files = PathLike | Sequence[PathLike] | Mapping[str, PathLike]


class NamedFile(NamedTuple):
    name: str
    path: Path


def paths_of(files: Files) -> list[Path]:
    return as_paths(list(files.values()) if isinstance(files, Mapping) else files)


def named_files(files: Files) -> list[NamedFile]:
    """Name each file by its key in a dict, or else by its stem, or by its path if two stems are equal."""
    paths = paths_of(files)
    if isinstance(files, Mapping):
        names = list(files)
    elif len({path.stem for path in paths}) == len(paths):
        names = [path.stem for path in paths]
    else:
        names = [str(path) for path in paths]
    return [NamedFile(name, path) for name, path in zip(names, paths, strict=True)]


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
                found.append(f"{one} and {other} rank all images alike. If they are one model, give it once.")
        return found


def read_models(
    runs: Sequence[Path],
    predictions: Files,
    tables: Sequence[Path],
    positive: Positive | None,
    columns: Mapping[str, str] | None,
    diagnoses: Mapping[str, str] | None,
    allow_missing: bool,
) -> ModelScores:
    """Read the runs, each at its last phase, and then the files. The arguments are the flags of `compare`.

    Returns:
        The scores on the images that all the models have. Without `allow_missing`, that must be every image.
    """
    files = named_files(predictions)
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
        read = [score_files.from_file(file.path, table, allow_missing) for file in files]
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


def _require_different(paths: Sequence[Path]) -> None:
    hint = "Give two or more different models, as runs or as --predictions."
    if len(paths) < 2:
        raise InputError(hint)
    for one, other in combinations(paths, 2):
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


def takes_data_by_model(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap `compare` or `blend` as `takes_data` does. A dict's keys are checked, and name the models."""
    with_files = takes_data(function)

    @wraps(function)
    def with_data(*args: Any, **kwargs: Any) -> Result:
        for argument in "predictions", "submission":
            if isinstance(given := kwargs.get(argument), Mapping):
                kwargs[argument] = dict(zip(_keys(argument, given), given.values(), strict=True))
        return with_files(*args, **kwargs)

    return with_data


def _keys(argument: str, given: Mapping[object, object]) -> list[str]:
    if empty := [repr(key) for key, scores in given.items() if scores is None]:
        raise InputError(f"`{argument}` has None for {listing(empty)}. Give scores, or remove that key.")
    keys = [str(key) for key in given]
    if len(set(keys)) < len(keys):
        raise InputError(f"`{argument}` has keys that read alike: {listing(map(repr, given))}. Rename one.")
    return keys

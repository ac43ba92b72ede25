"""Reads the scores of a run, or anyone's file of scores, and joins them to their labels.

The result is the frame that this package calls `rows`. It has `image_name`, `score`, `label`, `patient_id`,
`group` (of linked images), `count` (the patient's images), `sex`, `age`, `site` and, if known, `fold`.
"""

import csv
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.evaluation import score_columns
from ciffnet.runs.folder import Run
from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.delimited import NoHeaderError, column_key, heading, headings, numbers
from tfrecords_tools.flow import Step, steps
from tfrecords_tools.joining import by_image
from tfrecords_tools.labels import UNLABELLED, Positive
from tfrecords_tools.links.groups import NO_PATIENT, describe_split_groups, with_groups
from tfrecords_tools.names import pair_names, stem_key, twin_hint
from tfrecords_tools.numerals import read_numbers
from tfrecords_tools.roles import ALIASES
from tfrecords_tools.table import read_named, read_table

# Columns under these names describe an image, so they cannot hold its score.
_METADATA_HEADINGS = {alias for aliases in ALIASES.values() for alias in aliases}


class ScoreFile(NamedTuple):
    """A file's scores with their labels, and what was left out."""

    rows: pd.DataFrame
    column: str  # the column that held the scores
    left_out: int  # the table's rows that have no score
    positives_left_out: int
    flow: list[Step]


class Labels(NamedTuple):
    """A table of labels, and how the user said that it and the files of scores are to be read."""

    rows: pd.DataFrame
    positive: Positive
    columns: dict[str, str]  # by role, which may also be a file's `score`
    cells: pd.DataFrame  # the text of the columns that `by` names, by the images' names


def from_run(run: Run, phase: int) -> pd.DataFrame:
    """Read a run's out-of-fold scores after this phase."""
    scores = run.predictions(phase).rename(columns={"target": "score"})
    metadata = run.images[["image_name", "sex", "age", "site"]]
    return with_lesion_counts(scores.merge(metadata, on="image_name", validate="1:1"))


def read_labels(
    tables: Sequence[Path],
    positive: Positive,
    columns: Mapping[str, str] | None,
    diagnoses: Mapping[str, str] | None,
    by: Sequence[str] = (),
) -> Labels:
    """Read the tables of `--table`. The other arguments are the flags of `evaluate`."""
    named = {column_key(role): name for role, name in (columns or {}).items()}
    of_table = {role: name for role, name in named.items() if role != "score"}
    table = read_table(tables, positive, of_table, diagnoses=diagnoses, keep=by, keep_flag="--by")
    if not table.label_source:
        hint = " ".join(["Name their column with --column target=NAME.", *table.remarks])
        raise InputError(f"{listing(tables)} has no labels. {hint}")
    for message in table.remarks:
        if message.startswith("Warning: "):
            warn(message.removeprefix("Warning: "))
        else:
            logger.info(message)
    rows = with_lesion_counts(with_groups(table.rows).rename(columns={"target": "label"}))
    return Labels(rows, positive, named, table.kept.set_axis(rows["image_name"]))


def read_test_scores(path: Path, positive: Positive, columns: Mapping[str, str]) -> tuple[str, pd.Series]:
    """Read a submission. Return the heading of its scores, and the scores by image name."""
    named = {column_key(role): name for role, name in columns.items()}
    cells = read_named(path, _name_column(named))
    candidates = cells.drop(columns=headings(cells, _metadata_headings(named)))
    asked = named.get("score")
    if asked and _is_plain_submission(candidates, asked):
        asked = None
    unknown_labels = np.full(len(cells), UNLABELLED)
    used = score_columns.choose(path, cells if asked else candidates, unknown_labels, positive, asked)
    return "+".join(used), pd.Series(_sum_of(cells, used, path), cells.index)


def _is_plain_submission(candidates: pd.DataFrame, asked: str) -> bool:
    """Whether a file has one column of numbers under another name, as Kaggle's `target` is for `pred`."""
    numeric = [name for name in candidates if numbers(candidates[name]).notna().any()]
    return len(numeric) == 1 and not heading(candidates, *map(column_key, [asked, *asked.split("+")]))


def from_file(path: Path, table: Labels, allow_missing: bool) -> ScoreFile:
    """Read a file of scores, and join it to the labels. `allow_missing` leaves out unscored images."""
    names = table.rows["image_name"].tolist()
    cells = _without_header(path, set(map(stem_key, names)))
    if cells is None:
        cells = _with_header(path, _name_column(table.columns))
    indices = _indices_in_file(names, cells["image_name"].tolist(), path)
    scored = indices >= 0
    missing = table.rows[~scored]
    if len(missing) and not allow_missing:
        raise InputError(
            f"{path} has no row for {len(missing):,} of the table's {len(table.rows):,} images: "
            f"{listing(missing['image_name'])}. {twin_hint(missing['image_name'].tolist(), names)}"
            "To leave them out, add --allow-missing."
        )
    rows = table.rows[scored].copy()
    cells = cells.iloc[indices[scored]]
    labels = rows["label"].to_numpy()

    asked = table.columns.get("score")
    candidates = cells if asked else _score_candidates(cells, labels, table.columns)
    used = score_columns.choose(path, candidates, labels, table.positive, asked)
    rows["score"] = _sum_of(cells, used, path)
    score_columns.require_same_labels(path, cells.drop(columns=used), labels, rows["score"].to_numpy())
    # The file's own folds come before the table's, since they tell which model gave each score.
    fold = heading(cells, column_key(table.columns.get("fold", "fold")), "fold")
    if fold and ("fold" not in rows or numbers(cells[fold]).notna().all()):
        rows["fold"] = _folds(cells[fold], path)
    if "fold" in rows and (split := describe_split_groups(rows)):
        warn(
            f"the folds of {path} split linked images, so the model that gave these scores had seen "
            f"some of the patients or lesions that it scored: {listing(split, 5, '; ')}."
        )
    rows = rows.sort_values(["patient_id", "image_name"], ignore_index=True)
    flow = steps(table.rows.rename(columns={"label": "target"}), {"no score": missing["image_name"].tolist()})
    return ScoreFile(rows, "+".join(used), len(missing), int(missing["label"].sum()), flow)


def _name_column(named: Mapping[str, str]) -> str | None:
    """The column that the user named for the images, under any alias of that role."""
    return next((named[role] for role in ALIASES["image_name"] if role in named), None)


def _indices_in_file(names: Sequence[str], scored: Sequence[str], path: Path) -> np.ndarray:
    """The file's row for each of the table's `names`, or -1. Each of its images must be in the table."""
    indices = pair_names(names, scored, str(path))
    taken = set(indices)
    if extra := [name for index, name in enumerate(scored) if index not in taken]:
        raise InputError(
            f"{path} has extra rows, which the table lacks: {listing(extra)}. Remove them, or give the "
            "--table that has their labels."
        )
    return np.array([-1 if index is None else index for index in indices])


def _metadata_headings(named: Mapping[str, str]) -> set[str]:
    """The keys of the columns that cannot hold a score. `named` has the user's own headings, by role."""
    own = {column_key(name) for role, name in named.items() if role not in ("target", "score")}
    return _METADATA_HEADINGS | own


def _score_candidates(cells: pd.DataFrame, labels: np.ndarray, named: Mapping[str, str]) -> pd.DataFrame:
    """Drop the columns that describe an image, which leaves those that may hold its score."""
    describing = _metadata_headings(named)
    # A file that describes its images is a table, so a `target` of 0 and 1 holds labels and not predicted
    # classes. One that equals our labels stays, since `score_columns.choose` knows it and can say so.
    is_table = heading(cells, "sex", "diagnosis", *ALIASES["age"])
    if is_table and (target := heading(cells, "target")):
        stated = numbers(cells[target])
        if stated.isin([0, 1]).all() and (stated != labels).any():
            describing.add("target")
    return cells.drop(columns=headings(cells, describing))


def _with_header(path: Path, name_column: str | None) -> pd.DataFrame:
    try:
        return read_named(path, name_column)
    except NoHeaderError as error:
        raise InputError(f"{error} With no header, line 1 must name one of the table's images.") from None


def _without_header(path: Path, keys: Collection[str]) -> pd.DataFrame | None:
    """The cells of a file whose first line names one of the table's images, as `read_named` gives them."""
    if not path.is_file() or path.stat().st_size > limits.TABLE_BYTES:
        return None  # `read_named` refuses both.
    try:
        with path.open(encoding="utf-8-sig") as text:
            first = next((line for line in islice(text, 50) if line.strip(",;| \t\n")), "")
    except UnicodeDecodeError:
        return None
    for separator in ",;\t| ":
        names_an_image = [stem_key(cell.strip(' \n"')) in keys for cell in first.split(separator)]
        if any(names_an_image):
            return _numbered_columns(path, separator, names_an_image.index(True))
    return None


def _numbered_columns(path: Path, separator: str, name_index: int) -> pd.DataFrame:
    try:
        with path.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
            lines = [[cell.strip() for cell in line] for line in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a readable table: {error}. Save it as 'CSV UTF-8'.") from None
    cells = pd.DataFrame([line for line in lines if any(line)]).fillna("")
    cells.index += 1
    names = cells.pop(name_index)
    cells = cells.loc[:, (cells != "").any()].rename(columns=lambda index: f"column_{index + 1}")
    return by_image(cells.assign(image_name=names), "image_name", path)


def _sum_of(cells: pd.DataFrame, columns: Sequence[str], path: Path) -> np.ndarray:
    """The columns are added in one order, so that the order in which they were named changes no digit."""
    return np.asarray(np.sum([_finite(cells[name], path) for name in sorted(columns)], axis=0))


def _folds(cells: pd.Series, path: Path) -> np.ndarray:
    folds = _finite(cells, path)
    if (odd := folds % 1 != 0).any():
        raise InputError(
            f"Column {cells.name} of {path} needs a fold number for {listing(cells.index[odd])}."
        )
    return folds.astype(int)


def _finite(cells: pd.Series, path: Path) -> np.ndarray:
    values = read_numbers(cells.to_frame(), path)[cells.name].to_numpy()
    bad = cells[~np.isfinite(values)]
    if len(bad):
        found = listing(f"{name} has {cell!r}" for name, cell in bad.items())
        raise InputError(
            f"Column {cells.name} of {path} needs finite numbers, not blanks or NaN, but {found}."
        )
    return values


def with_lesion_counts(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with `count`, the number of them that the same patient has."""
    return rows.assign(count=rows.groupby("patient_id")["image_name"].transform("size"))


def in_fixed_order(rows: pd.DataFrame, scores: pd.DataFrame | None = None) -> pd.DataFrame:
    """Renumber the groups, so that renaming the images changes no resample and no cross-fitted figure.

    Groups are ordered by their patients' ids. An image without a patient has an id made from its name, so
    such images are ordered by what else is known of them: their own columns, and any other models' `scores`.
    """
    own = rows.filter(["score", "fold", "label", "age", "sex", "site"])
    known = pd.concat([scores, own], axis=1, ignore_index=True)
    lone = known[rows["patient_id"].str.startswith(NO_PATIENT)].sort_values(list(known)).index
    patients = rows["patient_id"].copy()
    patients[lone] = [f"{NO_PATIENT}{number:09}" for number in pd.factorize(rows["group"][lone])[0]]
    first = (
        pd.Series(pd.factorize(patients, sort=True)[0], rows.index).groupby(rows["group"]).transform("min")
    )
    return rows.assign(patient_id=patients, group=np.unique(first, return_inverse=True)[1])

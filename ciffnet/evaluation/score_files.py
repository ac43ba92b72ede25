"""Reads the scores of a run, or anyone's file of scores, and joins them to their labels.

The result is the frame that this package calls `rows`. It has `image_name`, `score`, `label`, `patient_id`,
`group` (of linked images), the columns of `with_lesion_counts`, `sex`, `age`, `site` and, if known, `fold`.
It has no unlabelled lesions, though they are among those that are counted.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet.evaluation import score_columns
from ciffnet.runs.folder import Run
from ciffnet.runs.results import LINKED_GROUP
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.labels import UNLABELLED, Positive
from tfrecords_tools.links.groups import NO_PATIENT, describe_split_groups, sharing, with_groups
from tfrecords_tools.names import pair_names, stem_key, twin_hint
from tfrecords_tools.records.flow import NO_LABEL, Step, steps
from tfrecords_tools.tables.cells import numbers, read_numbers
from tfrecords_tools.tables.columns import ALIASES, column_key, heading, headings, matching
from tfrecords_tools.tables.files import NoHeaderError, TableSource, read_without_header
from tfrecords_tools.tables.frames import RowNames
from tfrecords_tools.tables.joining import by_image, read_named
from tfrecords_tools.tables.table import read_table

# Columns under these names describe an image, so they cannot hold its score.
_METADATA_HEADINGS = {alias for aliases in ALIASES.values() for alias in aliases} | {LINKED_GROUP}
PATIENT_COUNTS = ("count", "visits", "visit", "images_in_visit")


class ScoreFile(NamedTuple):
    """A file's scores with their labels, and what was left out."""

    rows: pd.DataFrame
    column: str  # the column that held the scores
    left_out: int  # the table's rows that have no score
    positives_left_out: int
    flow: list[Step]


class Labels(NamedTuple):
    """A table of labels, and how the user said that it and the files of scores are to be read."""

    rows: pd.DataFrame  # with the unlabelled ones
    positive: Positive
    columns: dict[str, str]  # by role, which may also be a file's `score`
    cells: pd.DataFrame  # the text of the columns that `by` names, by the images' names
    row_names: RowNames


def from_run(run: Run, phase: int) -> pd.DataFrame:
    """Read a run's out-of-fold scores after this phase."""
    scores = run.predictions(phase).rename(columns={"target": "score"})
    described = with_lesion_counts(run.images)[["image_name", "sex", "age", "site", *PATIENT_COUNTS]]
    return scores.merge(described, on="image_name", validate="1:1")


def read_labels(
    tables: Sequence[TableSource],
    scores: TableSource,
    positive: Positive,
    columns: Mapping[str, str] | None,
    diagnoses: Mapping[str, str] | None,
    by: Sequence[str] = (),
) -> Labels:
    """Read the labels from `--table`, or else from the file of `scores`. The rest are `evaluate`'s flags."""
    named = {column_key(role): name for role, name in (columns or {}).items()}
    of_table = {role: name for role, name in named.items() if role != "score"}
    hint = "Name their column with --column target=NAME."
    if not tables:
        tables, of_table = _as_its_own_table(scores, of_table, by)
        hint = "Give the --table that has them, or name their column with --column target=NAME."
    table = read_table(tables, positive, of_table, diagnoses=diagnoses, keep=by, keep_flag="--by")
    if not table.label_source:
        raise InputError(" ".join([f"{listing(tables)} has no labels.", hint, *table.remarks]))
    for message in table.remarks:
        if message.startswith("Warning: "):
            warn(message.removeprefix("Warning: "))
        else:
            logger.info(message)
    rows = with_lesion_counts(with_groups(table.rows).rename(columns={"target": "label"}))
    return Labels(rows, positive, named, table.kept.set_axis(rows["image_name"]), table.row_names)


def _as_its_own_table(
    source: TableSource, named: Mapping[str, str], by: Sequence[str]
) -> tuple[list[TableSource], dict[str, str]]:
    """A file of scores as a table of labels, with its headings by role."""
    if not (source.path or isinstance(source.data, pd.DataFrame)):
        raise InputError(f"`{source}` has no labels. Give the `table` that has them.")
    cells, named = read_named(source, _name_column(named)), dict(named)
    if not named.keys() & {"target", "diagnosis"} and (label := score_columns.label_column(source, cells)):
        named["target"] = label
    wanted = _metadata_headings(named) | {column_key(one) for name in by for one in matching(name, cells)}
    scores = [name for name in score_columns.with_scores(cells) if column_key(name) not in wanted]
    return [TableSource(str(source), cells.drop(columns=scores).reset_index(drop=True))], named


def read_test_scores(
    source: TableSource, positive: Positive, columns: Mapping[str, str], row_names: RowNames
) -> tuple[str, pd.Series]:
    """Read a submission. Return the heading of its scores, and the scores by image name."""
    named = {column_key(role): name for role, name in columns.items()}
    cells = _read_scores(source, _name_column(named), row_names)
    candidates = cells.drop(columns=headings(cells, _metadata_headings(named)))
    asked = named.get("score")
    if asked and _is_plain_submission(candidates, asked):
        asked = None
    unknown_labels = np.full(len(cells), UNLABELLED)
    used = score_columns.choose(source, cells if asked else candidates, unknown_labels, positive, asked)
    return "+".join(used), pd.Series(_sum_of(cells, used, source), cells.index)


def _is_plain_submission(candidates: pd.DataFrame, asked: str) -> bool:
    """Whether a file has one column of numbers under another name, as Kaggle's `target` is for `pred`."""
    numeric = [name for name in candidates if numbers(candidates[name]).notna().any()]
    return len(numeric) == 1 and not heading(candidates, *map(column_key, [asked, *asked.split("+")]))


def from_file(source: TableSource, table: Labels, allow_missing: bool) -> ScoreFile:
    """Read a file of scores, and join it to the labels. `allow_missing` leaves out unscored images."""
    names = table.rows["image_name"].tolist()
    cells = _read_scores(source, _name_column(table.columns), table.row_names)
    indices = _indices_in_file(names, cells["image_name"].tolist(), source)
    is_labelled = (table.rows["label"] != UNLABELLED).to_numpy()
    scored, missing = is_labelled & (indices >= 0), table.rows[is_labelled & (indices < 0)]
    if len(missing) and not allow_missing:
        raise InputError(
            f"{source} has no row for {len(missing):,} of the table's {is_labelled.sum():,} images: "
            f"{listing(missing['image_name'])}. {twin_hint(missing['image_name'].tolist(), names)}"
            "To leave them out, add --allow-missing."
        )
    rows = table.rows[scored].copy()
    cells = cells.iloc[indices[scored]]
    labels = rows["label"].to_numpy()

    asked = table.columns.get("score")
    candidates = cells if asked else _score_candidates(cells, labels, table.columns)
    used = score_columns.choose(source, candidates, labels, table.positive, asked)
    rows["score"] = _sum_of(cells, used, source)
    score_columns.require_same_labels(source, cells.drop(columns=used), labels, rows["score"].to_numpy())
    # The file's own folds come before the table's, since they tell which model gave each score.
    fold = heading(cells, column_key(table.columns.get("fold", "fold")), "fold")
    if fold and ("fold" not in rows or numbers(cells[fold]).notna().all()):
        rows["fold"] = _folds(cells[fold], source)
    if linked := heading(cells, LINKED_GROUP):
        rows["group"] = sharing([rows["group"].reset_index(drop=True), cells[linked].reset_index(drop=True)])
    if "fold" in rows and (split := describe_split_groups(rows)):
        warn(
            f"the folds of {source} split linked images, so the model that gave these scores had seen "
            f"some of the patients or lesions that it scored: {listing(split, 5, '; ')}."
        )
    rows = rows.sort_values(["patient_id", "image_name"], ignore_index=True)
    exclusions = {
        NO_LABEL: table.rows["image_name"][~is_labelled].tolist(),
        "no score": missing["image_name"].tolist(),
    }
    flow = steps(table.rows.rename(columns={"label": "target"}), exclusions)
    return ScoreFile(rows, "+".join(used), len(missing), int(missing["label"].sum()), flow)


def _name_column(named: Mapping[str, str]) -> str | None:
    """The column that the user named for the images, under any alias of that role."""
    return next((named[role] for role in ALIASES["image_name"] if role in named), None)


def _indices_in_file(names: Sequence[str], scored: Sequence[str], source: TableSource) -> np.ndarray:
    """The file's row for each of the table's `names`, or -1. Each of its images must be in the table."""
    indices = pair_names(names, scored, str(source))
    taken = set(indices)
    if extra := [name for index, name in enumerate(scored) if index not in taken]:
        raise InputError(
            f"{source} has extra rows, which the table lacks: {listing(extra)}. Remove them, or give the "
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


def _read_scores(source: TableSource, name_column: str | None, row_names: RowNames) -> pd.DataFrame:
    """The cells of a file, a frame, a series or an array of scores, indexed by the images' names."""
    if not (source.path or isinstance(source.data, pd.DataFrame)):
        source = TableSource(source.name, _as_frame(source, row_names))
    try:
        return read_named(source, name_column)
    except NoHeaderError as error:
        cells = read_without_header(source)
        keys = set() if row_names.in_table is None else set(map(stem_key, row_names.in_table))
        names = next((name for name in cells if len(cells) and stem_key(cells[name].iloc[0]) in keys), None)
        if names is None:
            raise InputError(f"{error} With no header, line 1 must name one of the table's images.") from None
        return by_image(cells, names, source).drop(columns=names)


def _as_frame(source: TableSource, row_names: RowNames) -> pd.DataFrame:
    scores = np.asarray(source.data)
    if scores.ndim != 1:
        raise InputError(
            f"`{source}` needs a file, a data frame or one score for each image, and has the shape "
            f"{scores.shape}. Of several classes' scores, give the positive one's."
        )
    if isinstance(source.data, pd.Series):
        # Scores are often sorted or joined, and then numbered afresh, so their row numbers prove nothing.
        names = row_names.of_index(source.name, source.data.index, follows_row_numbers=False)
    elif row_names.in_table is None:
        raise InputError(f"An array as `{source}` needs a table, whose rows it follows.")
    else:
        names = row_names.by_position(source.name, len(scores))
    return pd.DataFrame({"image_name": names, "score": scores})


def _sum_of(cells: pd.DataFrame, columns: Sequence[str], source: TableSource) -> np.ndarray:
    """The columns are added in one order, so that the order in which they were named changes no digit."""
    return np.asarray(np.sum([_finite(cells[name], source) for name in sorted(columns)], axis=0))


def _folds(cells: pd.Series, source: TableSource) -> np.ndarray:
    folds = _finite(cells, source)
    if (odd := folds % 1 != 0).any():
        raise InputError(
            f"Column {cells.name} of {source} needs a fold number for {listing(cells.index[odd])}."
        )
    return folds.astype(int)


def _finite(cells: pd.Series, source: TableSource) -> np.ndarray:
    values = read_numbers(cells, source).to_numpy()
    bad = cells[~np.isfinite(values)]
    if len(bad):
        found = listing(f"{name} has {cell!r}" for name, cell in bad.items())
        raise InputError(
            f"Column {cells.name} of {source} needs finite numbers, not blanks or NaN, but {found}."
        )
    return values


def with_lesion_counts(rows: pd.DataFrame) -> pd.DataFrame:
    """Add PATIENT_COUNTS: the patient's images and visits, this visit's number, and its images.

    A visit is a distinct age, since tables give no dates.
    """
    age, patient = rows["age"].fillna(-1), pd.factorize(rows["patient_id"])[0]
    by_patient = age.groupby(patient)
    return rows.assign(
        count=by_patient.transform("size"),
        visits=by_patient.transform("nunique"),
        visit=by_patient.rank("dense"),
        images_in_visit=age.groupby([patient, age]).transform("size"),
    )


def only_labelled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["label"] != UNLABELLED]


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

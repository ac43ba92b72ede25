"""Users' tables, of any ISIC layout, as one frame with our column names."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from tfrecords_tools import labels, limits, table_remarks
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.files import PathLike, as_paths
from tfrecords_tools._support.messages import logger
from tfrecords_tools.delimited import (
    NoHeaderError,
    column_key,
    heading,
    numbers,
    read_delimited,
)
from tfrecords_tools.diagnoses import Vocabulary
from tfrecords_tools.joining import Joined, by_image, join_tables, numbered_by_patient
from tfrecords_tools.kept import find_columns
from tfrecords_tools.label_columns import is_label_column
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.patient_checks import require_real_patients
from tfrecords_tools.patient_facts import SHORT_SEXES
from tfrecords_tools.roles import (
    DESCRIBED_ROLES,
    OTHER_NAME_COLUMNS,
    candidate_columns,
    chosen_columns,
    chosen_label_columns,
    column_of,
    roles_of,
    without_metadata,
)


class Table(NamedTuple):
    """`rows` has the columns of ALIASES (`fold` only if given) and `target`, in the input's order."""

    rows: pd.DataFrame
    label_source: str
    diagnoses: pd.DataFrame | None = None  # each row's `word` and `code`, if the table has diagnoses
    name_columns: Sequence[str] = ("image_name",)  # what each table calls its images' names
    marked: Sequence[str] = ()  # the images that `drop_marked` left out
    of_other_types: Sequence[str] = ()  # those that `image_type` left out
    headings: Mapping[str, str] = {}  # what the tables call age, sex and site, as typed
    remarks: Sequence[str] = ()  # what a summary should say of the tables
    image_types: Mapping[str, int] = {}  # the number of rows of each
    kept: pd.DataFrame = pd.DataFrame()  # the cells of the columns that `keep` names, row for row with `rows`
    kept_roles: Mapping[str, str] = {}  # of those kept columns that have one, or `label`
    unused: Sequence[str] = ()  # the headings of the columns that are neither read nor kept
    left_out: pd.DataFrame | None = None  # image_name, patient_id and target of `marked` and `of_other_types`
    files: Sequence[Path] = ()


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    """Read `--column ROLE=NAME` flags."""
    return _parse_pairs(
        [pair.split("=", 1) for pair in pairs], "--column", "ROLE=NAME, such as patient_id=subject"
    )


def parse_diagnoses(pairs: Sequence[str]) -> dict[str, str]:
    """Read `--diagnosis WORD=KNOWN` flags."""
    return _parse_pairs(
        [pair.rsplit("=", 1) for pair in pairs], "--diagnosis", "WORD=KNOWN, such as Melanom=MEL"
    )


def _parse_pairs(pairs: Sequence[list[str]], flag: str, form: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs:
        if len(pair) != 2 or not all(pair):
            raise InputError(f"{flag} needs {form}, not {'='.join(pair)!r}.")
        if parsed.setdefault(pair[0], pair[1]) != pair[1]:
            raise InputError(f"{flag} gives {pair[0]} both {parsed[pair[0]]} and {pair[1]}. Keep one.")
    return parsed


def read_table(
    paths: PathLike | Sequence[PathLike],
    positive: labels.Positive | None = "melanoma",
    columns: Mapping[str, str] | None = None,
    *,
    diagnoses: Mapping[str, str] | None = None,
    drop_marked: bool = False,
    image_type: str | None = None,
    keep: str | Sequence[str] = (),
    keep_flag: str = "--keep",
) -> Table:
    """Read and join tables. The first that names images gives the rows, and the others add columns.

    With `positive=None`, labels and folds are not read. `diagnoses` maps the tables' own words to known
    ones. `drop_marked` leaves out the duplicates that Kaggle's common tables mark with `tfrecord` = -1.
    `image_type` keeps only the rows that have this in the column of that name. `keep` has names or
    patterns of further columns to give as they are, and messages call it `keep_flag`.
    """
    files = as_paths(paths)
    keep = as_names(keep, "keep")
    _check_arguments(files, positive, {"columns": columns, "diagnoses": diagnoses})
    chosen = chosen_columns(columns or {})
    vocabulary = Vocabulary(diagnoses)
    joined = _join(files, chosen, vocabulary, keep)
    cells = joined.cells
    typed = [name for name in cells if name != "image_name" or name in joined.name_columns]
    kept = find_columns(keep, typed, keep_flag, listing(files))
    chosen = {role: heading(cells, column_key(name)) or name for role, name in chosen.items()}
    marked: list[str] = []
    if drop_marked:
        cells, marked = _without_marked(cells)

    def labels_of(cells: pd.DataFrame) -> labels.Labels:
        if not positive:
            return labels.unlabelled(len(cells))
        candidates = without_metadata(cells, chosen)
        return labels.read_labels(candidates, positive, chosen, vocabulary, joined.origins)

    try:
        cells, of_other_types = _of_type(cells, image_type)
        rows = _metadata(cells, chosen)
        require_real_patients(rows)
        found = labels_of(cells)
        rows["target"] = found.values
        folds = column_of(cells, "fold", chosen)
        if positive and (folds != "").any():
            rows["fold"] = _folds(folds)
    except InputError as error:
        raise InputError(f"{listing(files)}: {error}") from None
    described = {role: column_of(cells, role, chosen) for role in DESCRIBED_ROLES}
    own_headings = {role: str(column.name) for role, column in described.items() if (column != "").any()}
    roles = roles_of(cells, chosen, joined.name_columns, vocabulary)
    return Table(
        rows=_with_patients(rows.reset_index(drop=True)),
        label_source=found.source,
        diagnoses=None if found.diagnoses is None else found.diagnoses.reset_index(drop=True),
        name_columns=joined.name_columns,
        marked=marked,
        of_other_types=of_other_types,
        headings=own_headings,
        remarks=[*found.remarks, *table_remarks.of_rows(rows, own_headings)],
        image_types=_image_types(cells).value_counts().sort_index().to_dict(),
        kept=cells[kept].reset_index(drop=True),
        kept_roles={name: roles[name] for name in kept if name in roles},
        unused=[name for name in cells if name not in roles and name not in kept],
        left_out=_left_out(joined.cells, [*marked, *of_other_types], chosen, labels_of),
        files=files,
    )


def as_names(keep: str | Sequence[str], argument: str) -> list[str]:
    names = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"`{argument}` needs the name of a column, or a list of names, not {keep!r}.")
    return names


def _left_out(
    cells: pd.DataFrame,
    names: Sequence[str],
    chosen: Mapping[str, str],
    labels_of: Callable[[pd.DataFrame], labels.Labels],
) -> pd.DataFrame | None:
    """These rows are only counted, so a fault in their labels is no error. It makes their targets NaN."""
    if not names:
        return None
    patients = column_of(cells, "patient_id", chosen)
    patients = patients.mask(patients == "", NO_PATIENT + cells["image_name"])
    rows = pd.DataFrame({"image_name": cells["image_name"], "patient_id": patients, "target": np.nan})
    with suppress(InputError), redirect_stderr(io.StringIO()):  # The notes on labels were given already.
        rows["target"] = labels_of(cells).values
    return rows.loc[list(names)]


def _join(
    files: Sequence[Path], chosen: Mapping[str, str], vocabulary: Vocabulary, keep: Sequence[str]
) -> Joined:
    def is_label(name: str) -> bool:
        return column_key(name) in chosen_label_columns(chosen) or is_label_column(name, vocabulary)

    joined = join_tables(files, candidate_columns(chosen), is_label, keep)
    present = joined.cells.columns
    for role, name in chosen.items():
        if not heading(present, column_key(name)) and role != "image_name":
            raise InputError(f"--column {role}={name}: no such column among {listing(present, 30)}.")
    return joined


def _without_marked(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The rows that are not marked as duplicates, and the names of those that are."""
    if not (name := heading(cells, "tfrecord")):
        return cells, []
    marked = numbers(cells[name]) == -1
    if marked.all():  # Then -1 cannot mean a duplicate, and would leave no rows.
        return cells, []
    return cells[~marked], cells.index[marked].tolist()


def _image_types(cells: pd.DataFrame) -> pd.Series:
    name = heading(cells, "image_type")
    return cells[name].replace("", "(none)") if name else pd.Series(dtype=str)


def _of_type(cells: pd.DataFrame, image_type: str | None) -> tuple[pd.DataFrame, list[str]]:
    """The rows of one type of image, and the names of the others."""
    if image_type is None:
        return cells, []
    types = _image_types(cells)
    kept = types.str.lower() == image_type.strip().lower()
    if not kept.any():
        found = f"the types are {listing(map(repr, sorted(types.unique())))}"
        raise InputError(
            f"--image-type {image_type}: {found if len(types) else 'there is no column image_type'}."
        )
    logger.info(f"Left out {counted((~kept).sum(), 'row')} whose type is not {image_type}.")
    return cells[kept], cells.index[~kept].tolist()


def _check_arguments(files: Sequence[Path], positive: object, mappings: Mapping[str, object]) -> None:
    if not files:
        raise InputError("Give at least one --table.")
    if positive not in (*get_args(labels.Positive), None):
        raise InputError(f"--positive must be melanoma or malignant, not {positive!r}.")
    for name, given in mappings.items():
        if given is not None and not _maps_text_to_text(given):
            raise InputError(f"`{name}` must be a dict of strings, not {given!r}.")


def _maps_text_to_text(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(x, str) for x in [*given, *given.values()])


def _metadata(cells: pd.DataFrame, chosen: Mapping[str, str]) -> pd.DataFrame:
    patients = column_of(cells, "patient_id", chosen)
    lesions = column_of(cells, "lesion_id", chosen)
    if numbered_by_patient(patients, lesions):
        logger.info(f"Patients share values of {lesions.name}, so each value is read within its patient.")
        lesions = lesions.mask((patients != "") & (lesions != ""), patients + "/" + lesions)
    return pd.DataFrame(
        {
            "image_name": cells["image_name"],
            "patient_id": patients,
            "lesion_id": lesions,
            "sex": column_of(cells, "sex", chosen).str.lower().replace(SHORT_SEXES),
            "age": _numeric(column_of(cells, "age", chosen)),
            "site": column_of(cells, "site", chosen).str.lower(),
        }
    )


def one_patient(names: Sequence[str]) -> Table:
    """The table of a folder that holds one patient's images."""
    blank = {"lesion_id": "", "sex": "", "age": np.nan, "site": "", "target": labels.UNLABELLED}
    rows = _with_patients(pd.DataFrame({"image_name": names, "patient_id": "patient", **blank}))
    return Table(rows, "", kept=rows[[]])


def _with_patients(rows: pd.DataFrame) -> pd.DataFrame:
    """Make each image without a patient a patient of its own, and check patients' sizes."""
    patients = rows["patient_id"].mask(rows["patient_id"] == "", NO_PATIENT + rows["image_name"])
    sizes = patients.value_counts()
    if sizes.iloc[0] > limits.LESIONS_PER_PATIENT:
        raise InputError(
            f"Patient {sizes.index[0]!r} has {sizes.iloc[0]} images, over the limit of "
            f"{limits.LESIONS_PER_PATIENT}. If that id stands for 'unknown', leave it blank."
        )
    return rows.assign(patient_id=patients)


def read_named(path: Path, name_column: str | None = None) -> pd.DataFrame:
    """A file of features or scores, indexed by its column of names, which becomes `image_name`."""
    candidates = candidate_columns({"image_name": name_column} if name_column else {})["image_name"]
    try:
        cells = read_delimited(path, candidates)
    except NoHeaderError:
        candidates = (*candidates, *OTHER_NAME_COLUMNS)
        cells = read_delimited(path, candidates)
    column = heading(cells, *candidates)
    named = by_image(cells, column, path)
    return named if column_key(column) == "image_name" else named.drop(columns=column)


def _numeric(cells: pd.Series) -> pd.Series:
    values = numbers(cells)
    bad = ~np.isfinite(values) & (cells != "")
    if bad.any():
        found = listing(f"{name} has {cell!r}" for name, cell in cells[bad].items())
        raise InputError(f"Column {cells.name} needs numbers, but {found}.")
    return values


def _folds(cells: pd.Series) -> pd.Series:
    folds = _numeric(cells)
    bad = folds.isna() | (folds % 1 != 0) | (folds < 0) | (folds > len(folds))
    if bad.any():
        raise InputError(f"Column {cells.name} needs a fold number for {listing(cells.index[bad])}.")
    return folds.astype(int)

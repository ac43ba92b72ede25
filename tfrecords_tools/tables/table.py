"""Users' tables, of any ISIC layout, as one frame with our column names."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from tfrecords_tools._support.arguments import as_names
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import logger, silenced
from tfrecords_tools.labels import UNLABELLED, Positive
from tfrecords_tools.labels.columns import is_label_column
from tfrecords_tools.labels.diagnoses import Vocabulary
from tfrecords_tools.labels.reading import Labels, read_labels
from tfrecords_tools.links.groups import NO_PATIENT
from tfrecords_tools.tables import patients
from tfrecords_tools.tables.cells import MISSING, numbers
from tfrecords_tools.tables.columns import (
    ALIASES,
    candidate_columns,
    chosen_columns,
    chosen_label_columns,
    column_key,
    find_columns,
    heading,
    headings,
)
from tfrecords_tools.tables.files import Tables, TableSource, as_sources
from tfrecords_tools.tables.frames import RowNames
from tfrecords_tools.tables.joining import Joined, join_tables, numbered_by_patient
from tfrecords_tools.tables.metadata import SHORT_SEXES

FROM_FOLDERS = "the folders' names"  # the `label_source` of images that have no table
_METADATA_ROLES = ("age", "sex", "site")
_SITE_LEVELS = tuple(f"anatom_site_{level}" for level in range(1, 6))
_UNKNOWN = MISSING | {"-1", "-1.0", "unknown"}


class Table(NamedTuple):
    """`rows` has the columns of ALIASES (`fold` only if given) and `target`, in the input's order."""

    rows: pd.DataFrame
    label_source: str  # the columns that gave the labels, or "" if no row has one
    diagnoses: pd.DataFrame | None = None  # each row's `word` and `code`, if the table has diagnoses
    name_columns: Sequence[str] = ("image_name",)  # what each table calls its images' names
    marked: Sequence[str] = ()  # the images that `drop_marked` left out
    of_other_types: Sequence[str] = ()  # those that `image_type` left out
    headings: Mapping[str, str] = {}  # what the tables call age, sex and site, as typed
    remarks: Sequence[str] = ()  # what a summary should say of the tables
    kept: pd.DataFrame = pd.DataFrame()  # the cells of the columns that `keep` names, row for row with `rows`
    kept_roles: Mapping[str, str] = {}  # of those kept columns that have one, or `label`
    unused: Sequence[str] = ()  # the headings of the columns that are neither read nor kept
    left_out: pd.DataFrame | None = None  # image_name, patient_id and target of `marked` and `of_other_types`
    sources: Sequence[TableSource] = ()
    row_names: RowNames = RowNames()


def read_table(
    tables: Tables | TableSource,
    positive: Positive | None = "melanoma",
    columns: Mapping[str, str] | None = None,
    *,
    diagnoses: Mapping[str, str] | None = None,
    drop_marked: bool = False,
    image_type: str | None = None,
    keep: str | Sequence[str] = (),
    keep_flag: str = "--keep",
) -> Table:
    """Read and join tables. The first that names images gives the rows, and the others add columns.

    Args:
        tables: One or more files or frames.
        positive: What counts as positive. With None, labels and folds are not read.
        columns: The tables' own headings, by role.
        diagnoses: Known diagnoses for the tables' own words.
        drop_marked: Whether to leave out the duplicates that Kaggle's tables mark with `tfrecord` = -1.
        image_type: Keep only the rows that have this in the column of that name.
        keep: Names or patterns of further columns to give as they are.
        keep_flag: What messages call `keep`.

    Returns:
        The table.
    """
    sources, keep = as_sources(tables, "table"), as_names(keep, "keep")
    _check_arguments(sources, positive, {"columns": columns, "diagnoses": diagnoses})
    chosen, vocabulary = chosen_columns(columns or {}), Vocabulary(diagnoses)
    joined = _join(sources, chosen, vocabulary, keep)
    cells = joined.cells
    typed = [name for name in cells if name != "image_name" or name in joined.name_columns]
    kept = find_columns(keep, typed, keep_flag, listing(sources))
    chosen = {role: heading(cells, column_key(name)) or name for role, name in chosen.items()}
    cells, marked = _without_marked(cells) if drop_marked else (cells, [])
    try:
        cells, of_other_types = _of_type(cells, image_type)
        rows = _ids_and_metadata(cells, chosen)
        patients.require_real_patients(rows)
        labels = _labels(cells, positive, chosen, vocabulary)
        rows["target"] = labels.values
        if positive and ((folds := _column_of(cells, "fold", chosen)) != "").any():
            rows["fold"] = _folds(folds)
    except InputError as error:
        raise InputError(f"{listing(sources)}: {error}") from None
    metadata = {role: _column_of(cells, role, chosen) for role in _METADATA_ROLES}
    own_headings = {role: str(column.name) for role, column in metadata.items() if (column != "").any()}
    roles = _roles_of(cells, chosen, joined.name_columns, vocabulary) | dict.fromkeys(
        labels.headings, "label"
    )
    return Table(
        rows=patients.with_patients(rows.reset_index(drop=True)),
        label_source=labels.source,
        diagnoses=None if labels.diagnoses is None else labels.diagnoses.reset_index(drop=True),
        name_columns=joined.name_columns,
        marked=marked,
        of_other_types=of_other_types,
        headings=own_headings,
        remarks=[*labels.remarks, *patients.remarks_on(rows, own_headings), *_remarks_on_types(cells)],
        kept=cells[kept].reset_index(drop=True),
        kept_roles={name: roles[name] for name in kept if name in roles},
        unused=[name for name in cells if name not in roles and name not in kept],
        left_out=_left_out(joined.cells, [*marked, *of_other_types], positive, chosen, vocabulary),
        sources=sources,
        row_names=joined.row_names,
    )


def one_patient(names: Sequence[str]) -> Table:
    """Make the table of some images that are all one patient's.

    Args:
        names: Their names.

    Returns:
        A table with no labels or metadata.
    """
    blank = {"lesion_id": "", "sex": "", "age": np.nan, "site": "", "target": UNLABELLED}
    rows = patients.with_patients(pd.DataFrame({"image_name": names, "patient_id": "patient", **blank}))
    return Table(rows, "", kept=rows[[]])


def of_class_folders(
    paths: Sequence[PurePosixPath], positive: Positive, diagnoses: Mapping[str, str] | None
) -> Table:
    """Make the table of images that lie in a folder for each class.

    The classes are at the first level whose folders differ, and at which one is named by a known diagnosis.

    Args:
        paths: The images' paths within their collection.
        positive: What counts as positive.
        diagnoses: Known diagnoses for the folders' own names.

    Returns:
        A table in which each image is named by its path, and is a patient of its own.
    """
    vocabulary = Vocabulary(diagnoses)
    folders = pd.DataFrame([dict(enumerate(path.parts[:-1])) for path in paths])
    varied = [level for _, level in folders.items() if level.nunique(dropna=False) > 1]
    classes = next((one for one in varied if any(map(vocabulary.identify, one.dropna().unique()))), None)
    if classes is None:
        found = listing(sorted({str(path.parent) for path in paths} - {"."}), 20) or "none"
        raise InputError(
            "Give a --table, or put the images of each class in a folder that is named by its diagnosis, "
            f"such as melanoma and nevus. The folders of --images are: {found}. Map other names with "
            "--diagnosis WORD=KNOWN."
        )
    names = pd.Series(map(str, paths))
    if classes.isna().any():
        raise InputError(f"These images are in no class's folder: {listing(names[classes.isna()])}.")
    source = TableSource("--images", pd.DataFrame({"image_name": names, "diagnosis": classes}))
    table = read_table(source, positive, diagnoses=diagnoses)
    return table._replace(label_source=FROM_FOLDERS, sources=())


def _check_arguments(sources: Sequence[object], positive: object, mappings: Mapping[str, object]) -> None:
    if not sources:
        raise InputError("Give at least one --table.")
    if positive not in (*get_args(Positive), None):
        raise InputError(f"--positive must be melanoma or malignant, not {positive!r}.")
    for name, given in mappings.items():
        if given is not None and not _maps_text_to_text(given):
            raise InputError(f"`{name}` must be a dict of strings, not {given!r}.")


def _maps_text_to_text(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(x, str) for x in [*given, *given.values()])


def _join(
    sources: Sequence[TableSource], chosen: Mapping[str, str], vocabulary: Vocabulary, keep: Sequence[str]
) -> Joined:
    def is_label(name: str) -> bool:
        return column_key(name) in chosen_label_columns(chosen) or is_label_column(name, vocabulary)

    joined = join_tables(sources, candidate_columns(chosen), is_label, keep)
    present = joined.cells.columns
    for role, name in chosen.items():
        if not heading(present, column_key(name)) and role != "image_name":
            raise InputError(f"--column {role}={name}: no such column among {listing(present, 30)}.")
    return joined


# The columns that have a role


def _column_of(cells: pd.DataFrame, role: str, chosen: Mapping[str, str]) -> pd.Series:
    """A role's first column that has any values, with blanks for the unknown ones."""
    names = [chosen[role]] if role in chosen else headings(cells, ALIASES[role])
    columns = {name: cells[name].mask(cells[name].str.lower().isin(_UNKNOWN), "") for name in names}
    filled = [name for name, column in columns.items() if (column != "").any()]
    if not filled:
        return pd.Series("", index=cells.index, name=role)
    column = columns[filled[0]]
    # The ISIC Archive spreads a site over levels, any of which may be blank.
    if column_key(filled[0]) in _SITE_LEVELS:
        for name in headings(filled, _SITE_LEVELS):
            column = column.mask(column == "", columns[name])
    return column


def _ids_and_metadata(cells: pd.DataFrame, chosen: Mapping[str, str]) -> pd.DataFrame:
    patient, lesion = (_column_of(cells, role, chosen) for role in ("patient_id", "lesion_id"))
    if numbered_by_patient(patient, lesion):
        logger.info(f"Patients share values of {lesion.name}, so each value is read within its patient.")
        lesion = lesion.mask((patient != "") & (lesion != ""), patient + "/" + lesion)
    return pd.DataFrame(
        {
            "image_name": cells["image_name"],
            "patient_id": patient,
            "lesion_id": lesion,
            "sex": _column_of(cells, "sex", chosen).str.lower().replace(SHORT_SEXES),
            "age": _numeric(_column_of(cells, "age", chosen)),
            "site": _column_of(cells, "site", chosen).str.normalize("NFKC").str.lower(),
        }
    )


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


def _labels(
    cells: pd.DataFrame, positive: Positive | None, chosen: Mapping[str, str], vocabulary: Vocabulary
) -> Labels:
    if not positive:
        return Labels(np.full(len(cells), UNLABELLED))
    with_other_roles = set().union(*candidate_columns(chosen).values()) - chosen_label_columns(chosen)
    return read_labels(cells.drop(columns=headings(cells, with_other_roles)), positive, chosen, vocabulary)


def _roles_of(
    cells: pd.DataFrame, chosen: Mapping[str, str], name_columns: Sequence[str], vocabulary: Vocabulary
) -> dict[str, str]:
    """What each column is read as. Where it has two roles, the later one here counts."""
    by_key = {column_key(name): "label" for name in cells if is_label_column(name, vocabulary)}
    by_key |= {"image_type": "image_type", "tfrecord": "fold"}
    for role in *_METADATA_ROLES, "fold", "lesion_id", "patient_id":
        by_key[column_key(str(_column_of(cells, role, chosen).name))] = role
    if by_key.keys() & set(_SITE_LEVELS):
        by_key = dict.fromkeys(_SITE_LEVELS, "site") | by_key
    by_key |= dict.fromkeys(("image_name", *name_columns), "image_name")
    by_key |= dict.fromkeys(chosen_label_columns(chosen), "label")
    return {name: by_key[column_key(name)] for name in cells if column_key(name) in by_key}


# The rows that are left out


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


def _remarks_on_types(cells: pd.DataFrame) -> list[str]:
    counts = _image_types(cells).value_counts().sort_index()
    if len(counts) < 2:
        return []
    types = listing(f"{name} ({count:,})" for name, count in counts.items())
    example = next((name for name in counts.index if name.lower().startswith("dermoscop")), counts.idxmax())
    return [
        f"Warning: the images are of {len(counts)} types: {types}. To keep one, prepare them into another "
        f"--out with a flag such as --image-type {shlex.quote(example)}."
    ]


def _left_out(
    cells: pd.DataFrame,
    names: Sequence[str],
    positive: Positive | None,
    chosen: Mapping[str, str],
    vocabulary: Vocabulary,
) -> pd.DataFrame | None:
    """These rows are only counted, so a fault in their labels is no error. It makes their targets NaN."""
    if not names:
        return None
    patient = _column_of(cells, "patient_id", chosen)
    patient = patient.mask(patient == "", NO_PATIENT + cells["image_name"])
    rows = pd.DataFrame({"image_name": cells["image_name"], "patient_id": patient, "target": np.nan})
    with suppress(InputError), silenced():  # The messages about the labels were given already.
        rows["target"] = _labels(cells, positive, chosen, vocabulary).values
    return rows.loc[list(names)]

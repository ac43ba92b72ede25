"""Several tables as one frame of cells, with a row for each image."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools._support.messages import logger
from tfrecords_tools.labels.columns import as_binary
from tfrecords_tools.names import pair_names, require_distinct
from tfrecords_tools.tables.cells import MISSING, numbers
from tfrecords_tools.tables.columns import (
    OTHER_NAME_COLUMNS,
    candidate_columns,
    column_key,
    heading,
    matching,
)
from tfrecords_tools.tables.files import NoHeaderError, TableSource, read_cells, read_without_header
from tfrecords_tools.tables.frames import RowNames, as_text, has_names
from tfrecords_tools.tables.output import spreadsheet_plain

Names = Mapping[str, Sequence[str]]  # the keys of the columns that may hold each role, in order of precedence


class Joined(NamedTuple):
    cells: pd.DataFrame
    name_columns: list[str]  # the key of each table of images' column of names
    row_names: RowNames


def by_image(cells: pd.DataFrame, column: str, source: TableSource) -> pd.DataFrame:
    """Index a table's cells by its `column` of names, and add those as `image_name`."""
    names = spreadsheet_plain(as_text(cells[column]))
    if (names == "").any():
        raise InputError(f"{source} has no image name in row {listing(names.index[names == ''])}.")
    require_distinct(names.tolist(), source)
    cells = cells.drop(columns=heading(cells, "image_name") or [])
    return cells.assign(image_name=names).set_axis(names.to_numpy())


def read_named(
    source: TableSource, name_column: str | None, limit: int = limits.TABLE_BYTES, keep_numbers: bool = False
) -> pd.DataFrame:
    """Read a table of features or scores.

    Args:
        source: The table.
        name_column: The heading that the user gave for the images' names, which this table need not have.
        limit: As in `read_cells`.
        keep_numbers: As in `read_cells`.

    Returns:
        Its cells, indexed by its column of names, which becomes `image_name`.
    """
    keys = candidate_columns({"image_name": name_column} if name_column else {})["image_name"]
    try:
        cells = read_cells(source, keys, limit, keep_numbers)
    except NoHeaderError:
        keys = (*keys, *OTHER_NAME_COLUMNS)
        cells = read_cells(source, keys, limit, keep_numbers)
    column = heading(cells, *keys)
    named = by_image(cells, column, source)
    return named if column_key(column) == "image_name" else named.drop(columns=column)


def join_tables(
    sources: Sequence[TableSource], names: Names, is_label: Callable[[str], bool], keep: Sequence[str] = ()
) -> Joined:
    """The first table of images gives the rows. The others add columns, by image, lesion or patient.

    Tables must agree on the columns that are read: those with a role, labels, and those that `keep` means.
    """
    tables = [(source, _read(source, names)) for source in sources]
    tables.sort(key=lambda table: not heading(table[1], *names["image_name"]))
    name_columns = [name for _, cells in tables if (name := heading(cells, *names["image_name"]))]
    if not name_columns:
        read_cells(sources[0], names["image_name"])  # This raises the error that asks for image names.
    first, row_numbers = tables[0][0], tables[0][1].index
    if isinstance(first.data, pd.DataFrame) and not has_names(first.data.index):
        row_numbers = first.data.index[row_numbers - 1]
    for number, column in enumerate(name_columns):
        source, cells = tables[number]
        tables[number] = source, by_image(cells, column, source)
    (_, joined), *others = tables
    metadata = {name for role, columns in names.items() if role != "image_name" for name in columns}
    for source, other in others:
        other = _spelt_as(other, joined)
        if "image_name" in other:
            keys = _their_names(joined, other, source)
        else:
            keys, other = _by_lesion_or_patient(joined, other, source, names, is_label)
        absent = ~keys.isin(other.index)
        if absent.any():
            raise InputError(
                f"{source} has no row for {listing(joined['image_name'][absent])}. Repeated tables are "
                "joined side by side, and the first gives the rows. Add these, with blanks for what is "
                "unknown."
            )
        if spare := (~other.index.isin(keys)).sum():
            logger.info(f"Left out {counted(spare, 'row')} of {source}, for which {first} has no image.")
        other = other.loc[keys].set_axis(joined.index)
        shared = joined.columns.intersection(other.columns)
        kept = {name for wanted in keep for name in matching(wanted, shared)} - {"image_name"}
        for name in shared:
            if column_key(name) in metadata or is_label(name) or name in kept:
                joined[name] = _merged(joined, other[name], source)
        joined = joined.join(other.drop(columns=joined.columns, errors="ignore"))
    return Joined(
        joined, list(map(column_key, name_columns)), RowNames(joined["image_name"].set_axis(row_numbers))
    )


def _spelt_as(other: pd.DataFrame, joined: pd.DataFrame) -> pd.DataFrame:
    """A column that two tables have keeps the heading that it has in the first."""
    known = {column_key(name): name for name in joined}
    return other.rename(columns=lambda name: known.get(column_key(name), name))


def _their_names(joined: pd.DataFrame, other: pd.DataFrame, source: TableSource) -> pd.Index:
    """What `other` calls each image of `joined`, or nothing where it lacks one."""
    theirs = other["image_name"].tolist()
    places = pair_names(joined["image_name"].tolist(), theirs, str(source))
    return pd.Index(["" if place is None else theirs[place] for place in places])


def _read(source: TableSource, names: Names) -> pd.DataFrame:
    """Read a table of images, or else one of lesions or patients, or else one with no header."""
    try:
        return read_cells(source, names["image_name"])
    except NoHeaderError as no_names:
        try:
            return read_cells(source, [*names["lesion_id"], *names["patient_id"]])
        except NoHeaderError:
            # ISIC 2016's ground truth has no header: each line is a numbered image and its label.
            cells = read_without_header(source)
            if cells.shape[1] != 2 or as_binary(cells.iloc[:, 1]).isna().any():
                raise no_names from None
            if not re.search(r"\d", cells.iloc[0, 0]):
                raise no_names from None
            return cells.set_axis(["image_name", "target"], axis=1)


def _by_lesion_or_patient(
    joined: pd.DataFrame,
    other: pd.DataFrame,
    source: TableSource,
    names: Names,
    is_label: Callable[[str], bool],
) -> tuple[pd.Index, pd.DataFrame]:
    """The key of each row of `joined`, and `other` indexed by that key."""
    ours = _id_columns(joined, names)
    theirs = _id_columns(other, names)
    shared = [role for role in ours if role in theirs]
    # A table that has lesions or labels says things that need not hold for all of a patient's images.
    is_of_patients = shared == ["patient_id"] and "lesion_id" not in theirs and not any(map(is_label, other))
    if "lesion_id" not in shared and not is_of_patients:
        raise InputError(
            f"{source} has no image names, and shares no lesion_id with the other tables, so its rows "
            "cannot be given to images. Name a column with --column image_name=NAME or --column "
            "lesion_id=NAME."
        )
    our_keys = _keys(joined, [ours[role] for role in shared])
    their_keys = _keys(other, [theirs[role] for role in shared])
    if their_keys.has_duplicates:
        repeated = listing(map(repr, their_keys[their_keys.duplicated()].unique()))
        raise InputError(f"{source} has more than one row for the {' and '.join(shared)} {repeated}.")
    only_we_have_patients = "patient_id" in ours and "patient_id" not in theirs
    if only_we_have_patients and numbered_by_patient(joined[ours["patient_id"]], joined[ours["lesion_id"]]):
        raise InputError(f"{source} needs a patient_id column, since patients share lesion numbers.")
    return our_keys, other.set_axis(their_keys)


def _id_columns(cells: pd.DataFrame, names: Names) -> dict[str, str]:
    """The columns of `patient_id` and `lesion_id`, of those that the table has."""
    found = {role: heading(cells, *names[role]) for role in ("patient_id", "lesion_id")}
    return {role: column for role, column in found.items() if column}


def _keys(cells: pd.DataFrame, columns: list[str]) -> pd.Index:
    return pd.MultiIndex.from_frame(cells[columns]).map(" ".join)


def numbered_by_patient(patients: pd.Series, lesions: pd.Series) -> bool:
    """Whether an id under two patients is two lesions, like `1`, and not one that was filed twice."""
    pairs = pd.DataFrame({"patient": patients, "lesion": lesions})
    pairs = pairs[(pairs != "").all(axis=1)].drop_duplicates()
    shared = pairs[pairs["lesion"].duplicated(keep=False)]
    if shared["lesion"].str.fullmatch(r"[A-Z]+_\d{7}").all():  # ISIC's ids are unique across the archive.
        return False
    most_patients = 2 * shared["patient"].nunique() > pairs["patient"].nunique()
    return most_patients or bool(numbers(shared["lesion"]).notna().all())


def _merged(joined: pd.DataFrame, other: pd.Series, source: TableSource) -> pd.Series:
    """A column that two tables have, with the blanks of each filled from the other."""
    ours, theirs = joined[other.name].str.lower(), other.str.lower()
    clash = (ours != theirs) & (numbers(ours) != numbers(theirs)) & (as_binary(ours) != as_binary(theirs))
    clash &= ~ours.isin(MISSING) & ~theirs.isin(MISSING)
    if clash.any():
        raise InputError(
            f"{source} disagrees with an earlier table on {other.name} for "
            f"{listing(joined['image_name'][clash])}. Correct one of them."
        )
    return joined[other.name].mask(ours.isin(MISSING), other)

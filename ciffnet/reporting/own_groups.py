"""`evaluate --by`: subgroups from a study's own columns."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from ciffnet.evaluation import subgroups
from ciffnet.runs.folder import Run
from tfrecords_tools import kept
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.delimited import column_key
from tfrecords_tools.names import pair_names
from tfrecords_tools.records import Records
from tfrecords_tools.table import read_table

_ALWAYS_GIVEN = ("sex", "age", "site", "lesion_count")


def cells_of(
    owner: Run | Records, by: Sequence[str], tables: Sequence[Path], columns: Mapping[str, str] | None
) -> pd.DataFrame:
    """The columns' text by the names of the `owner`'s images: from any `tables`, and else those it kept."""
    names, headings = _names_and_headings(owner)
    if tables:
        return _from_tables(names, by, tables, columns)
    wanted = [name for name in by if column_key(name) not in _ALWAYS_GIVEN or kept.matching(name, headings)]
    try:
        found = kept.find_columns(wanted, headings, "--by", f"those that {owner.path} kept")
    except InputError as error:
        raise InputError(f"{error} For any other, give the --table that has it.") from None
    return owner.kept_columns(found).set_axis(names)


def kept_of(owner: Run | Records, wanted: Sequence[str], rows: pd.DataFrame) -> dict[str, pd.Series]:
    """As `of_rows`, for those of the `wanted` columns that the `owner` kept."""
    names, headings = _names_and_headings(owner)
    keys = set(map(column_key, wanted))
    return of_rows(
        owner.kept_columns([one for one in headings if column_key(one) in keys]).set_axis(names), rows
    )


def _names_and_headings(owner: Run | Records) -> tuple[pd.Series, list[str]]:
    if isinstance(owner, Run):
        return owner.images["image_name"], owner.description.records.kept
    return owner.rows["image_name"], owner.manifest.kept


def _from_tables(
    names: pd.Series, by: Sequence[str], tables: Sequence[Path], columns: Mapping[str, str] | None
) -> pd.DataFrame:
    table = read_table(tables, None, columns, keep=by, keep_flag="--by")
    places = pair_names(names.tolist(), table.rows["image_name"].tolist(), listing(tables))
    if len(absent := names[pd.isna(places)]):
        raise InputError(
            f"{listing(tables)} has no row for {len(absent):,} of the {len(names):,} images: "
            f"{listing(absent)}. Add them, with blank cells where their group is unknown."
        )
    return table.kept.iloc[places].set_axis(names)


def of_rows(cells: pd.DataFrame, rows: pd.DataFrame) -> dict[str, pd.Series]:
    """Each column row for row with `rows`, as numbers if it holds them, and else as words."""
    found = {}
    for heading, column in cells.loc[rows["image_name"]].set_axis(rows.index).items():
        numbers = kept.as_numbers(column, "the table", cells)
        found[heading] = kept.as_words(column) if numbers is None else numbers
    return found


def groupings(rows: pd.DataFrame, own: Mapping[str, pd.Series]) -> subgroups.Groupings:
    """The study's `own` come first. One that is called like a usual grouping takes its place."""
    found = {}
    for heading, column in own.items():
        has_numbers = pd.api.types.is_numeric_dtype(column)
        found[heading] = subgroups.of_numbers(column) if has_numbers else subgroups.of_words(column)
    return found | {name: groups for name, groups in subgroups.usual(rows).items() if name not in found}

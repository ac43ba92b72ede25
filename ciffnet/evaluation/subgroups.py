"""Subgroups by sex, age, site and lesion count, or by the columns of `--by`, and their figures."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ciffnet.evaluation import intervals
from ciffnet.evaluation.calibration import slope_and_intercept
from ciffnet.evaluation.comparison import WHY_NO_INTERVAL, with_intervals
from ciffnet.evaluation.operating_point import Decisions, threshold_metrics
from ciffnet.runs.folder import Run
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.names import pair_names
from tfrecords_tools.records import Records
from tfrecords_tools.tables.cells import as_numbers, as_words
from tfrecords_tools.tables.columns import column_key, find_columns, matching
from tfrecords_tools.tables.files import TableSource
from tfrecords_tools.tables.table import read_table

UNKNOWN = "unknown"
_OTHER = "other"
_MOST_GROUPS = 12
_MOST_OWN_GROUPS = 30  # in a column that the user asked for
_MOST_GRADES = 10  # A column with no more numbers than this, as skin types have, is not cut into bands.
# Each band's name and its lowest value.
_AGE_BANDS: dict[str, float] = {"under 40": -np.inf, "40-54": 40, "55-69": 55, "70 and over": 70}
_COUNT_BANDS: dict[str, float] = {"1": 1, "2-5": 2, "6-10": 6, "11-30": 11, "over 30": 31}
# The JSON keeps those names. Tables have these, since a spreadsheet would take 2-5 for a date.
BAND_WORDS = {
    (column, name): name.replace("-", " to ")
    for column, bands in {"age": _AGE_BANDS, "lesion_count": _COUNT_BANDS}.items()
    for name in bands
}

_STANDARD_GROUPINGS = ("sex", "age", "site", "lesion_count")
Groupings = dict[str, pd.Series]  # by a column's name, each row's subgroup as an ordered category


def read_columns(
    source: Run | Records, by: Sequence[str], tables: Sequence[TableSource], columns: Mapping[str, str] | None
) -> pd.DataFrame:
    """Read the text of the columns of `--by`, by image name: from `tables`, or else from the `source`."""
    names, headings = _names_and_headings(source)
    if tables:
        return _from_tables(names, by, tables, columns)
    wanted = [name for name in by if column_key(name) not in _STANDARD_GROUPINGS or matching(name, headings)]
    try:
        found = find_columns(wanted, headings, "--by", f"those that {source.path} kept")
    except InputError as error:
        raise InputError(f"{error} For any other, give the --table that has it.") from None
    return source.kept_columns(found).set_axis(names)


def kept_columns(source: Run | Records, wanted: Sequence[str], rows: pd.DataFrame) -> dict[str, pd.Series]:
    """Parse those of the `wanted` columns that the run or the records kept, in the order of `rows`."""
    names, headings = _names_and_headings(source)
    keys = set(map(column_key, wanted))
    return parse_columns(
        source.kept_columns([one for one in headings if column_key(one) in keys]).set_axis(names), rows
    )


def _names_and_headings(source: Run | Records) -> tuple[pd.Series, list[str]]:
    if isinstance(source, Run):
        return source.images["image_name"], source.description.records.kept
    return source.rows["image_name"], source.manifest.kept


def _from_tables(
    names: pd.Series, by: Sequence[str], tables: Sequence[TableSource], columns: Mapping[str, str] | None
) -> pd.DataFrame:
    table = read_table(tables, None, columns, keep=by, keep_flag="--by")
    indices = pair_names(names.tolist(), table.rows["image_name"].tolist(), listing(tables))
    if len(absent := names[pd.isna(indices)]):
        raise InputError(
            f"{listing(tables)} has no row for {len(absent):,} of the {len(names):,} images: "
            f"{listing(absent)}. Add them, with blank cells where their group is unknown."
        )
    return table.kept.iloc[indices].set_axis(names)


def parse_columns(cells: pd.DataFrame, rows: pd.DataFrame) -> dict[str, pd.Series]:
    """Put each column in the order of `rows`, as numbers if it holds numbers, and else as words."""
    found = {}
    for heading, column in cells.loc[rows["image_name"]].set_axis(rows.index).items():
        numbers = as_numbers(column, "the table", cells)
        found[heading] = as_words(column) if numbers is None else numbers
    return found


def groupings_of(rows: pd.DataFrame, columns: Mapping[str, pd.Series]) -> Groupings:
    """Group the rows by each of the user's `columns`, and then by sex, age, site and lesion count.

    A user's column that has the name of a standard grouping takes its place.
    """
    found = {}
    for heading, column in columns.items():
        has_numbers = pd.api.types.is_numeric_dtype(column)
        found[heading] = group_numbers(column) if has_numbers else _commonest(column, _MOST_OWN_GROUPS)
    standard = {
        "sex": _commonest(rows["sex"], _MOST_GROUPS),
        "age": _banded(rows["age"], _AGE_BANDS),
        "site": _commonest(rows["site"], _MOST_GROUPS),
        "lesion_count": _banded(rows["count"], _COUNT_BANDS),
    }
    return found | {name: groups for name, groups in standard.items() if name not in found}


def group_numbers(values: pd.Series) -> pd.Series:
    """Make a group of each value if there are few, and else bands that are cut at the quartiles."""
    distinct = np.unique(values.dropna())
    if not len(distinct):
        return _banded(values, {"any": -np.inf})
    if len(distinct) <= _MOST_GRADES:
        return _banded(values, {_plain(value): value for value in distinct})
    cuts = _cuts(values.dropna().to_numpy())
    bands = {f"under {_plain(cuts[0])}": -np.inf}
    bands |= {f"{_plain(low)} to under {_plain(high)}": low for low, high in pairwise(cuts)}
    return _banded(values, bands | {f"{_plain(cuts[-1])} and over": cuts[-1]})


def _cuts(values: np.ndarray) -> list[float]:
    """Round the quartiles to as few digits as leave about the same number of values below each."""
    above_lowest = values[values > values.min()].min()  # Where most values are 0, so are the quartiles.
    cuts = set()
    for quartile in np.maximum(np.quantile(values, [0.25, 0.5, 0.75], method="higher"), above_lowest):
        for digits in range(2, 18):
            cut = float(f"{quartile:.{digits}g}")
            if cut > values.min() and abs((values < cut).mean() - (values < quartile).mean()) < 0.02:
                break
        cuts.add(cut)
    return sorted(cuts)


def _plain(number: float) -> str:
    return np.format_float_positional(number, trim="-")


def _banded(column: pd.Series, bands: Mapping[str, float]) -> pd.Series:
    banded = pd.cut(column, [*bands.values(), np.inf], right=False, labels=list(bands))
    return banded.cat.add_categories(UNKNOWN).fillna(UNKNOWN)


def _commonest(column: pd.Series, most: int) -> pd.Series:
    """Keep the commonest values, so that a column of free text does not make an endless table."""
    known = column.notna() & (column != "")
    # Sorting by value first keeps the rows' order from deciding among values that are equally common.
    common = column[known].value_counts().sort_index().nlargest(most).index
    groups = column.where(column.isin(common), _OTHER).where(known, UNKNOWN)
    order = [*sorted(set(common) - {_OTHER, UNKNOWN}), _OTHER, UNKNOWN]
    return groups.astype(pd.CategoricalDtype(order, ordered=True))


def breakdown(
    rows: pd.DataFrame,
    groupings: Groupings,
    scores: Mapping[str, np.ndarray],
    decisions: Decisions,
    resamples: int,
    seed: int,
) -> dict[str, Any]:
    """By column and subgroup, the figures of the `model` among `scores`, and its gain over `no_context`.

    No threshold or calibration is fitted to a subgroup: `decisions` are those that were made for all.
    """
    rarer_patients = intervals.patients_of_rarer_class(
        intervals.patient_numbers(rows), rows["label"].to_numpy() == 1
    )

    def measure(chosen: np.ndarray) -> dict[str, Any]:
        own = rows[chosen]
        control = scores["no_context"][:, chosen] if "no_context" in scores else None
        found = with_intervals(own, resamples, seed, scores["model"][:, chosen], control)
        if decisions.flagged is not None:
            found |= threshold_metrics(own, decisions.flagged[:, chosen], resamples, seed, rarer_patients)
        if decisions.risks is not None:
            risks = decisions.risks[:, chosen]
            found["mean_risk"] = float(risks.mean())
            found |= slope_and_intercept(own, risks, resamples, seed)
        found["note"] = "" if found["auc_ci"] else f"Too small for an interval of AUC: {WHY_NO_INTERVAL}."
        return found

    found = {}
    for name, groups in groupings.items():
        present = groups.cat.remove_unused_categories().cat.categories
        found[name] = {str(value): measure((groups == value).to_numpy()) for value in present}
    return found

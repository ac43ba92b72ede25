"""Reading a column's text as numbers or as classes.

`1,234` and `1.234` can each be read in two ways. The column's other cells tell which, or else the table's
other columns. If nothing does, a point is a decimal point, and a comma is refused.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.tables.columns import column_key

BLANK = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null"})
MISSING = BLANK | {"none", "-"}  # These two may also be answers, as in "none, mild, severe".
_NO_NUMBER = MISSING | {"unknown", "unk", "missing", "?", "."}
_NO_WORD = _NO_NUMBER - {"none"}
_MOST_NUMBERED_CLASSES = 12  # Stages such as 1, 2, 3a and 3b are words. With more numbers, it is a measure.
_ALMOST_A_NUMBER = re.compile(r"\W{0,2}\d+([.,．]\d+)?\D{0,8}")  # such as <0.1, (2.5), 3.1- and 4 mm
_EITHER_WAY = re.compile(r"[+−-]?[1-9]\d{0,2}[.,]\d{3}")
_ANY_SEPARATOR = re.compile(r"[,'’\s]|\.\d{3}\.")
_SHOWS_A_POINT = re.compile(r"\.(\d{1,2}|\d{4,})_")  # in cells that are joined by `_`
_PLAIN = {mark: re.compile(rf"[+−-]?\d*[{mark}]\d+([eE][+-]?\d+)?") for mark in ".,"}
# For each decimal mark, a number whose thousands are set apart by something else.
_GROUPED = {
    mark: re.compile(rf"[+−-]?[1-9]\d{{0,2}}([{other}'’\s])\d{{3}}(\1\d{{3}})*([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


def numbers(cells: pd.Series) -> pd.Series:
    """Cells as floats, with a decimal point or comma. Anything else becomes NaN."""

    def parse(cell: str) -> float:
        try:
            return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            return float("nan")

    try:  # Where all are plain or blank, this is several times faster.
        return pd.Series([float(cell or "nan") for cell in cells.tolist()], cells.index, float, cells.name)
    except ValueError:
        return cells.map(parse).astype(float)


def read_numbers(cells: pd.Series, where: object, beside: pd.DataFrame | None = None) -> pd.Series:
    """Read measurements, which may have thousands separators.

    Args:
        cells: A column of text.
        where: What messages call its table.
        beside: Other columns, which may show the decimal mark.

    Returns:
        Floats, with NaN for a cell that is no number.
    """
    text = "_".join(cells.tolist()) + "_"
    if not _ANY_SEPARATOR.search(text) and ("." not in text or _SHOWS_A_POINT.search(text)):
        return numbers(cells)
    distinct = cells.unique().tolist()
    marks = _decimal_marks(distinct)
    if not marks and beside is not None and any(map(_EITHER_WAY.fullmatch, distinct)):
        marks = set().union(*(_decimal_marks(column.unique()) for _, column in beside.items()))

    def without_separators(cell: str) -> str:
        if _EITHER_WAY.fullmatch(cell) and len(marks) != 1:
            if marks or "," in cell:
                raise InputError(
                    f"In {where}, column {cells.name} has {cell!r}, which may be a fraction or over a "
                    "thousand. Save the numbers with a decimal point, and without thousands separators."
                )
            return cell
        for mark in marks if _EITHER_WAY.fullmatch(cell) else ".,":
            if grouped := _GROUPED[mark].fullmatch(cell):
                return cell.replace(grouped[1], "")
        return cell

    return numbers(cells.map({cell: without_separators(cell) for cell in distinct}))


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks of the cells that can be read in one way only."""
    marks = set()
    for cell in cells:
        if not _EITHER_WAY.fullmatch(cell):
            fitting = [
                mark for mark in ".," if _PLAIN[mark].fullmatch(cell) or _GROUPED[mark].fullmatch(cell)
            ]
            if len(fitting) == 1:
                marks.add(fitting[0])
    return marks


def as_numbers(
    cells: pd.Series, where: str = "the table", beside: pd.DataFrame | None = None
) -> pd.Series | None:
    """A column of numbers as floats, with NaN for what is unknown, or None if it is one of words.

    A measurement with stray words or units, such as `<0.1`, is refused, since each value would become a
    class. The columns `beside` it may show the decimal mark.
    """
    values, strays = _numbers_and_strays(cells, where, beside)
    if strays.empty:
        return values if values.notna().any() else None
    almost = strays[strays.map(_ALMOST_A_NUMBER.fullmatch).notna()]
    mostly_numbers = values.count() + len(almost) >= len(strays) - len(almost)
    if mostly_numbers and values.nunique() + almost.nunique() > _MOST_NUMBERED_CLASSES:
        raise _stray_words(strays, where)
    return None


def measurements(kept: pd.DataFrame, with_roles: Collection[str]) -> pd.DataFrame:
    """The columns by which a table's copied rows are found.

    Args:
        kept: The text of its kept columns.
        with_roles: The headings of those that are also read as ids, labels, folds or a patient's details.

    Returns:
        The other columns that hold numbers, as floats, under their keys.
    """
    found = {}
    for name in kept.columns.difference(list(with_roles)):
        with suppress(InputError):  # `train` refuses such a column if it is an input.
            if (values := as_numbers(kept[name], beside=kept)) is not None:
                found[column_key(name)] = values.astype(np.float32)
    return pd.DataFrame(found, kept.index)


def require_numbers(cells: pd.Series, where: str, beside: pd.DataFrame | None = None) -> pd.Series:
    """As `as_numbers`, for a column that must be one of numbers."""
    values, strays = _numbers_and_strays(cells, where, beside)
    if len(strays):
        raise _stray_words(strays, where)
    return values


def _numbers_and_strays(
    cells: pd.Series, where: str, beside: pd.DataFrame | None
) -> tuple[pd.Series, pd.Series]:
    """Each cell as a float or NaN, and the cells that are neither a number nor a word for unknown."""
    values = read_numbers(cells, where, beside)
    if "_" in "".join(cells.tolist()):  # Python reads the code 1_2 as twelve.
        values = values.mask(cells.str.contains("_"))
    values = values.where(values.abs() <= np.finfo(np.float32).max)
    others = cells[values.isna()]
    return values, others[~others.str.strip().str.lower().isin(_NO_NUMBER)]


def _stray_words(strays: pd.Series, where: str) -> InputError:
    return InputError(
        f"In {where}, column {strays.name} needs numbers, but has {listing(map(repr, strays.unique()))} in "
        f"{counted(len(strays), 'row')}. Make each such cell a number, or blank."
    )


def as_words(cells: pd.Series) -> pd.Series:
    """Each cell's class, under its commonest spelling, or "" if it is unknown."""
    counts = cells.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    unknown = _NO_WORD - {"-"} if "+" in counts.index else _NO_WORD
    spelling = dict.fromkeys(unknown, "")
    classes = {cell: spelling.setdefault(word_key(cell), " ".join(cell.split())) for cell in counts.index}
    return cells.map(classes).astype(str)


def word_key(cell: str) -> str:
    """Equal for the spellings of one class. A spreadsheet or pandas may have written 2 as 2.0."""
    letters = unicodedata.normalize("NFC", "".join(cell.split()).lower())
    return re.sub(r"^(\d+)\.0$", r"\1", letters)

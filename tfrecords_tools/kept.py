"""A table's own columns, which `--keep` stores as text: finding them by name, and reading their cells."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from tfrecords_tools._support.errors import InputError, counted, listing
from tfrecords_tools.delimited import MISSING, column_key, heading
from tfrecords_tools.numerals import read_column

_NO_NUMBER = MISSING | {"unknown", "unk", "missing", "?", "."}
# Among words, `none` is an answer, as in "none, mild, severe". So is `-`, beside `+`.
_NO_WORD = _NO_NUMBER - {"none"}
_MOST_NUMBERED_CLASSES = 12  # Stages such as 1, 2, 3a and 3b are words. With more numbers, it is a measure.
_ALMOST_A_NUMBER = re.compile(r"\W{0,2}\d+([.,．]\d+)?\D{0,8}")  # such as <0.1, (2.5), 3.1- and 4 mm


def find_column(wanted: str, headings: Sequence[str], flag: str, where: str) -> str:
    """The heading that `wanted` means, whatever its letter case. `flag` and `where` are for the message."""
    if found := heading(headings, column_key(wanted)):
        return found
    raise InputError(f"{flag} {wanted}: there is no such column in {where}. {_nearest(wanted, headings)}")


def find_columns(wanted: Sequence[str], headings: Sequence[str], flag: str, where: str) -> list[str]:
    """The headings that some names or patterns mean, in the order of `headings`."""
    found: set[str] = set()
    for name in wanted:
        if "*" not in name and "?" not in name:
            found.add(find_column(name, headings, flag, where))
        elif fitting := matching(name, headings):
            found.update(fitting)
        else:
            raise InputError(f"{flag} {name}: no column in {where} fits. {_nearest(name, headings)}")
    return [name for name in headings if name in found]


def matching(wanted: str, headings: Sequence[str]) -> list[str]:
    """The heading of that very name, such as `Itchy?`, or else those that fit it as a pattern of * and ?."""
    if found := heading(headings, column_key(wanted)):
        return [found]
    pattern = re.escape(column_key(wanted)).replace(r"\*", ".*").replace(r"\?", ".")
    return [name for name in headings if re.fullmatch(pattern, column_key(name))]


def _nearest(wanted: str, headings: Sequence[str]) -> str:
    by_key = {column_key(name): name for name in headings}
    key = column_key(wanted).strip("*?_")
    close = difflib.get_close_matches(key, by_key, 3) + sorted(one for one in by_key if key and key in one)
    if close:
        return f"The nearest names are: {listing(by_key[one] for one in dict.fromkeys(close))}."
    return f"The columns are: {listing(headings, 30)}." if len(headings) else "There are none."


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
    values = read_column(cells, beside, where)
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

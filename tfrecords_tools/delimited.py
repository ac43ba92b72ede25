"""Delimited text as people save it: any common separator, title rows, blank rows, stray spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.messages import logger

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
# By default, pandas 2 drops a float's last digit. pandas 3.1 keeps it, and deprecates the option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}
MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"})


class NoHeaderError(InputError):
    """No line of a table has any of the columns that were looked for."""


class _Layout(NamedTuple):
    """How a file's rows are written."""

    start: int  # the number of lines above the first row
    separator: str
    header: list[str]  # as typed
    name_column: str


def column_key(name: str) -> str:
    """`Patient ID`, `patient-id` and `patient_id` are one column."""
    return re.sub(r"[\s_\-.]+", "_", name.strip().lower())


def headings(cells: Iterable[str], keys: Iterable[str]) -> list[str]:
    """A table's own spelling of each of these `column_key`s that it has, in their order."""
    by_key = {column_key(heading): heading for heading in cells}
    return [by_key[key] for key in keys if key in by_key]


def heading(cells: Iterable[str], *keys: str) -> str:
    """The first of `headings`, or nothing."""
    return next(iter(headings(cells, keys)), "")


def read_delimited(path: Path, name_columns: Collection[str]) -> pd.DataFrame:
    """Read every cell as stripped text, indexed by line number, under the headings as they were typed.

    The header is the first line that has one of `name_columns`, the keys of those that may name the image.
    """
    lines = _read_lines(path)
    layout = _find_header(lines, path, name_columns)
    counts = Counter(map(column_key, layout.header))
    repeated = dict.fromkeys(name for name in layout.header if name and counts[column_key(name)] > 1)
    if repeated:
        raise InputError(
            f"{path} has more than one column called {listing(repeated, 10, ' or ')}. Rename one."
        )
    return _parse(lines, layout, path)


def read_without_header(path: Path, header: Sequence[str]) -> pd.DataFrame | None:
    """Read a table as if `header` stood above it, or return None if its first row has another width."""
    lines = _read_lines(path)
    first = next(line for line in lines if line.strip()).rstrip(_SEPARATORS + " \n")
    fitting = [separator for separator in _SEPARATORS if len(_split(first, separator)) == len(header)]
    if not fitting:
        return None
    try:
        return _parse(lines, _Layout(0, fitting[0], list(header), header[0]), path)
    except InputError:
        return None


def _read_lines(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"The table {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > limits.TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.TABLE_BYTES >> 20} MiB for a table.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'.") from None
    if not text.strip():
        raise InputError(f"{path} is empty. A table needs a line of column names, and a line for each image.")
    return io.StringIO(text).readlines()


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])


def _find_header(lines: Sequence[str], path: Path, name_columns: Collection[str]) -> _Layout:
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], start=1):
        for separator in _SEPARATORS:
            header = [cell.strip() for cell in _split(line, separator)]
            if name := heading(header, *name_columns):
                return _Layout(number, separator, header, name)
    first = next(line.strip() for line in lines if line.strip())
    raise NoHeaderError(
        f"{path} has no column of image names: expected one of {listing(name_columns)}, and the file "
        f"starts with {first[:200]!r}. Name the column with --column image_name=NAME, or add a line of "
        "column names if there is none."
    )


def _parse(lines: Sequence[str], layout: _Layout, path: Path) -> pd.DataFrame:
    width = len(layout.header)
    named = [position for position, name in enumerate(layout.header) if name]
    rows = {}
    spans = {}
    for first, last, cells in _rows(lines, layout, path):
        if any(cells[width:]):
            if last > first:
                raise _stray_quote(path, first)
            raise InputError(f"{path}, line {first}: {len(cells)} cells under {width} column names.")
        if any(cells):
            cells += [""] * (width - len(cells))
            rows[first] = [cells[position] for position in named]
            if last > first:
                spans[first] = lines[first:last]
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    columns = [layout.header[position] for position in named]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=columns, dtype=str)
    if spans:
        _check_spans(spans, table[layout.name_column], layout, path)
    return table


def _rows(lines: Sequence[str], layout: _Layout, path: Path) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first and last line, counted from 1, and its cells. A quoted cell may cover many lines."""
    reader = csv.reader(lines[layout.start :], delimiter=layout.separator, skipinitialspace=True)
    first = layout.start + 1
    try:
        for cells in reader:
            last = layout.start + reader.line_num
            yield first, last, [cell.strip() for cell in cells]
            first = last + 1
    except csv.Error as error:
        if layout.start + reader.line_num > first:
            raise _stray_quote(path, first) from None
        raise InputError(f"{path}, line {first} cannot be read: {error}.") from None


def _check_spans(spans: Mapping[int, Sequence[str]], names: pd.Series, layout: _Layout, path: Path) -> None:
    """Tell a note of several lines from the rows that a stray quote has swallowed.

    `spans` has the further lines of each row that covers several. Such a line is a row of its own if it
    has the pattern of a name where the names are, or has a cell for each column and no prose in that place.
    Two lines with a cell for each column are rows, whatever they hold.
    """
    width = len(layout.header)
    place = layout.header.index(layout.name_column)
    name_patterns = set(map(_pattern, names))
    name_traits = {*map(_traits, names), _Traits(has_digit=True, has_space=False)}

    def is_row(cells: list[str]) -> bool:
        name = cells[place].strip() if place < len(cells) else ""
        if not name:
            return False
        # One word alone on a line may be prose, even if names are words too.
        if _pattern(name) in name_patterns and (len(cells) > 1 or _traits(name).has_digit):
            return True
        return len(cells) >= width and _traits(name) in name_traits

    for line, texts in spans.items():
        further = [text.replace('"', "").split(layout.separator) for text in texts]
        name_is_swallowed = "\n" in names[line] or not names[line]
        full_lines = sum(len(cells) == width for cells in further)
        if name_is_swallowed or full_lines > 1 or any(map(is_row, further)):
            raise _stray_quote(path, line)
    logger.info(f"In {path}, a quoted cell covers several lines from line {listing(spans)}.")


def _pattern(name: str) -> str:
    """Each run of letters becomes `a` and each run of digits `0`, so `ISIC_0015719` gives `a_0`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", name))


class _Traits(NamedTuple):
    has_digit: bool
    has_space: bool


def _traits(name: str) -> _Traits:
    return _Traits(has_digit="0" in _pattern(name), has_space=" " in name)


def _stray_quote(path: Path, line: int) -> InputError:
    return InputError(
        f'{path}, line {line}: a quote (") opens a cell that runs on over the rows below. Remove the quote, '
        "or close it on the same line."
    )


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


def spreadsheet_safe(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula, but not before a number."""
    return _substituted(cells, r"^(?![+-][\d.,]*\d(?:[eE][+-]?\d+)?$)('*[=+\-@])", r"'\1")


def spreadsheet_plain(cells: pd.Series) -> pd.Series:
    """Undo `spreadsheet_safe`."""
    return _substituted(cells, r"^'('*[=+\-@])", r"\1")


def _substituted(cells: pd.Series, pattern: str, replacement: str) -> pd.Series:
    """Most columns have no such cell, which one search of their whole text shows quickly."""
    if not re.search(r"(?m)^['=+\-@]", "\n".join(cells.dropna().tolist())):
        return cells
    return cells.str.replace(re.compile(pattern), replacement, regex=True)


def to_csv(frame: pd.DataFrame) -> str:
    """CSV text in which users' text stays text, and floats keep every digit."""
    texts = [name for name in frame if pd.api.types.infer_dtype(frame[name], skipna=True) == "string"]
    safe = frame.assign(**{name: spreadsheet_safe(frame[name]) for name in texts})
    return str(safe.to_csv(index=False, lineterminator="\n"))


def from_csv(path: Path | io.BytesIO, texts: Collection[str] = ("image_name", "patient_id")) -> pd.DataFrame:
    """Read back a file that `to_csv` wrote. `texts` are its text columns."""
    try:
        frame = pd.read_csv(
            path,
            dtype=dict.fromkeys(texts, str),
            keep_default_na=False,
            na_values={"age": [""]},
            **_EXACT_FLOATS,
        )
    except (pd.errors.EmptyDataError, pd.errors.ParserError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is empty or damaged ({str(error).strip()}). Copy or make it again."
        ) from None
    return frame.assign(**{name: spreadsheet_plain(frame[name]) for name in texts if name in frame})


def to_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)

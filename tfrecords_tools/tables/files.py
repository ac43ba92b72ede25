"""Reading a table into a frame of text cells, from delimited text, a workbook, Parquet or a frame."""

import csv
import gzip
import hashlib
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from tfrecords_tools import limits
from tfrecords_tools._support.arguments import is_path
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, file_sha256
from tfrecords_tools._support.messages import logger
from tfrecords_tools.tables import frames
from tfrecords_tools.tables.columns import column_key, heading

Tables: TypeAlias = PathLike | pd.DataFrame | pd.Series | Sequence[Any]
Scores: TypeAlias = Tables | np.ndarray | Mapping[Any, Any]

_WORKBOOKS = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_UNREAD_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".feather", ".pkl")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 50
_SPARE_COLUMNS = 16  # A row may end in this many more separators than the header does.


class NoHeaderError(InputError):
    """No row of a table has any of the headings that were looked for."""


@dataclass(frozen=True, eq=False)
class TableSource:
    """A file, or the data that was given in its place. Messages show its path, or else its name.

    Attributes:
        name: Its key in a dict, its file's stem, or the name of the argument.
        data: A path, a frame, a series or an array.
        has_key: Whether it was given in a dict.
    """

    name: str
    data: Any
    has_key: bool = False

    @property
    def path(self) -> Path | None:
        return Path(self.data) if is_path(self.data) else None

    @property
    def file_name(self) -> str:
        """This is what results store, since the names of folders may be private."""
        return self.path.name if self.path else self.name

    def sha256(self) -> str:
        if self.path:
            return file_sha256(self.path)
        return hashlib.sha256(pd.DataFrame(self.data).to_csv().encode()).hexdigest()

    def __str__(self) -> str:
        return str(self.path or self.name)


def as_sources(given: Any, argument: str) -> list[TableSource]:
    """List the tables that an argument holds.

    Args:
        given: Nothing, one table, or a list or dict of them. A list or dict of numbers is one model's scores.
        argument: The argument's name, for messages.

    Returns:
        A source for each table.
    """
    given = list(given) if isinstance(given, Iterator) else given
    if given is None or (isinstance(given, list | tuple | Mapping) and not given):
        return []
    if isinstance(given, Mapping):
        if all(map(_is_number, given.values())) and any(one is not None for one in given.values()):
            return [TableSource(argument, pd.Series(given).rename_axis("image_name"))]
        if empty := [repr(key) for key, one in given.items() if one is None]:
            raise InputError(f"`{argument}` has None for {listing(empty)}. Give scores, or remove that key.")
        if len(set(map(str, given))) < len(given):
            raise InputError(f"`{argument}` has keys that read alike: {listing(map(repr, given))}.")
        return [TableSource(str(key), one, has_key=True) for key, one in given.items()]
    is_list = isinstance(given, list | tuple) and not _is_number(given[0])
    if is_list or (isinstance(given, np.ndarray) and given.ndim == 1 and is_path(given[0])):
        return [_source(one, argument, f"{argument} {n}") for n, one in enumerate(given, 1)]
    return [_source(given, argument, argument)]


def _source(given: Any, argument: str, name: str) -> TableSource:
    if isinstance(given, TableSource):
        return given
    if isinstance(given, str) and not given:
        raise InputError(f"`{argument}` is empty. Give it a path.")
    if isinstance(given, Mapping):
        given = pd.Series(given).rename_axis("image_name")
    return TableSource(Path(given).stem if is_path(given) else name, given)


def _is_number(value: object) -> bool:
    return value is None or (np.isscalar(value) and not is_path(value))


def read_cells(
    source: TableSource, keys: Collection[str], limit: int = limits.TABLE_BYTES, keep_numbers: bool = False
) -> pd.DataFrame:
    """Read a table. Its header is the first row that has one of some headings.

    Args:
        source: The table.
        keys: The `column_key`s of those headings.
        limit: The most bytes that a file may have, or unpack to.
        keep_numbers: Whether the numeric columns of a frame or a Parquet file stay numbers.

    Returns:
        The cells as stripped text, under the headings as they were typed and indexed by row number. Blank
        rows and columns with no heading are left out.
    """
    suffix = _checked_suffix(source, limit)
    with _naming_damage(source):
        if source.path is None or suffix in _PARQUET:
            frame = source.data if source.path is None else _read_parquet(source.path, limit)
            cells = frames.as_cells(frame, source.name, keep_numbers)
            if not heading(cells, *keys):
                raise _no_header(source, keys, listing(cells, 30))
        elif suffix in _WORKBOOKS:
            cells = _under_header(_sheet_with_header(source, keys, limit))
        else:
            cells = _under_header(_text_from_header(source, keys, limit))
    counts = Counter(map(column_key, cells))
    if repeated := dict.fromkeys(name for name in cells if counts[column_key(name)] > 1):
        raise InputError(
            f"{source} has more than one column called {listing(repeated, 10, ' or ')}. Rename one."
        )
    cells = _without_blank_rows(cells)
    if cells.empty:
        raise InputError(f"{source} has a header and no rows.")
    return cells


def read_without_header(source: TableSource) -> pd.DataFrame:
    """Read a table in which `read_cells` found no header.

    Args:
        source: The table.

    Returns:
        Its cells under `column_1`, `column_2` and so on. There are none unless it is delimited text or a
        workbook with one sheet.
    """
    if source.path is None or (suffix := source.path.suffix.lower()) in _PARQUET:
        return pd.DataFrame()
    if suffix in _WORKBOOKS:
        sheets = list(_read_sheets(source.path, limits.TABLE_BYTES).values())
        rows = sheets[0] if len(sheets) == 1 else pd.DataFrame()
    else:
        text = _read_text(source.path, limits.TABLE_BYTES)
        first = text.lstrip(_SEPARATORS + " \n").partition("\n")[0]
        # The comma comes late, since it may be a decimal mark.
        separator = next((one for one in ";\t|, " if one in first), ",")
        try:
            rows = _parse(text, separator, first.count(separator) + 1, 1)
        except pd.errors.ParserError:
            return pd.DataFrame()
    rows = _without_blank_rows(rows.loc[:, (rows != "").any()])
    return rows.rename(columns=lambda number: f"column_{number + 1}")


def _checked_suffix(source: TableSource, limit: int) -> str:
    if (path := source.path) is None:
        return ""
    if not path.is_file():
        raise InputError(f"The table {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if (suffix := path.suffix.lower()) in _UNREAD_FORMATS:
        raise InputError(f"{path}: {suffix} files are not read. Save it as CSV, .xlsx or Parquet.")
    _check_size(path, path.stat().st_size, limit)
    return suffix


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} holds more than the limit of {limit >> 20} MiB for such a file.")


@contextmanager
def _naming_damage(source: TableSource) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:  # Decoders raise all kinds.
        raise InputError(f"{source} is damaged, or is not what its name says: {error}") from None


def _header_row(rows: Iterable[Sequence[str]], keys: Collection[str]) -> int | None:
    return next((number for number, row in enumerate(rows) if heading(row, *keys)), None)


def _no_header(source: TableSource, keys: Collection[str], found: str) -> NoHeaderError:
    return NoHeaderError(
        f"{source} has no column of image names: expected one of {listing(keys)}, and found {found}. Name "
        "the column with --column image_name=NAME, or add a row of column names if there is none."
    )


def _under_header(rows: pd.DataFrame) -> pd.DataFrame:
    header = rows.iloc[0]
    return rows.iloc[1:, np.flatnonzero(header != "")].set_axis(header[header != ""].tolist(), axis=1)


def _without_blank_rows(cells: pd.DataFrame) -> pd.DataFrame:
    return cells[((cells != "") & cells.notna()).any(axis=1)]


# Parquet and workbooks


def _read_parquet(path: Path, limit: int) -> pd.DataFrame:
    from pyarrow import parquet

    unpacked = 0
    with parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(4096):
            _check_size(path, unpacked := unpacked + batch.nbytes, limit)
    return pd.read_parquet(path, dtype_backend="numpy_nullable")  # Whole numbers stay whole beside blanks.


def _read_sheets(path: Path, limit: int) -> dict[str, pd.DataFrame]:
    """pandas would read an error such as #REF!, and all but the first of some merged cells, as blanks."""
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(one.file_size for one in archive.infolist()), min(limit, limits.WORKBOOK_BYTES))
    with warnings.catch_warnings(action="ignore"):  # They are about styles and menus that it does not read.
        workbook = load_workbook(path, data_only=True)
    sheets = {}
    for sheet in (one for one in workbook.worksheets if one.sheet_state == "visible"):
        if sheet.max_row * sheet.max_column > limits.SHEET_CELLS:
            raise InputError(
                f"Sheet {sheet.title} of {path} covers {sheet.dimensions}, which is over the limit of "
                f"{limits.SHEET_CELLS:,} cells. Save it as CSV."
            )
        rows = pd.DataFrame(sheet.values, dtype=object)
        for merged in sheet.merged_cells.ranges:
            top, left = merged.min_row - 1, merged.min_col - 1
            rows.iloc[top : merged.max_row, left] = rows.iloc[top, left]
        if len(rows):
            sheets[sheet.title] = rows.apply(frames.as_text).set_axis(rows.index + 1)
    return sheets


def _sheet_with_header(source: TableSource, keys: Collection[str], limit: int) -> pd.DataFrame:
    sheets = _read_sheets(Path(source.data), limit)
    tops = {name: rows.head(_HEADER_WITHIN_ROWS).to_numpy().tolist() for name, rows in sheets.items()}
    starts = {name: row for name, top in tops.items() if (row := _header_row(top, keys)) is not None}
    if not starts:
        first_rows: dict[str, list[str]] = {name: next(filter(any, top), []) for name, top in tops.items()}
        found = (f"{listing(filter(None, row), 30)} in sheet {name}" for name, row in first_rows.items())
        raise _no_header(source, keys, listing(found, 5, "; ") or "no cells")
    if len(starts) > 1:
        raise InputError(
            f"{source} has several sheets that could be meant: {listing(starts, 30)}. Save the right one as "
            "a file of its own."
        )
    [(name, start)] = starts.items()
    if len(sheets) > 1:
        logger.info(f"Of the sheets of {source}, only {name} is read.")
    return sheets[name].iloc[start:]


# Delimited text


def _read_text(path: Path, limit: int) -> str:
    from bs4 import UnicodeDammit

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(limit + 1)
    _check_size(path, len(data), limit)
    # It follows a byte order mark, which UTF-16 has, and otherwise takes the first encoding that fits.
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup if data else ""
    if not text or text.isspace():
        raise InputError(f"{path} is empty. A table needs a row of column names, and a row for each image.")
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as 'CSV UTF-8'.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # With another separator than its own, a long line is one cell, and too long a one.
        return []


def _parse(text: str, separator: str, width: int, first_row: int) -> pd.DataFrame:
    rows = pd.read_csv(
        io.BytesIO(text.encode()),
        sep=separator,
        names=range(width + _SPARE_COLUMNS),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    return rows.apply(frames.as_text).set_axis(range(first_row, first_row + len(rows)))


def _text_from_header(source: TableSource, keys: Collection[str], limit: int) -> pd.DataFrame:
    lines = _read_text(Path(source.data), limit).split("\n", _HEADER_WITHIN_ROWS)
    top, headers = lines[:_HEADER_WITHIN_ROWS], []
    for separator in _SEPARATORS:
        split = [_split(line, separator) for line in top]
        if (start := _header_row(split, keys)) is not None:
            headers.append((start, separator, len(split[start])))
    if not headers:
        raise _no_header(source, keys, repr(next(filter(str.strip, top), "")[:200]))
    start, separator, width = min(headers, key=lambda found: found[0])
    text = "\n".join(lines[start:])
    try:
        rows = _parse(text, separator, width, start + 1)
    except pd.errors.ParserError as error:
        # pandas counts the row of a quote that is never closed from 0, and that of too many cells from 1.
        row = start + int(re.findall(r"(?:row|line) (\d+)", str(error))[0])
        raise (_stray_quote(source, row + 1) if "EOF" in str(error) else _too_long(source, [row])) from None
    if '"' in text:
        _refuse_swallowed_rows(rows, separator, keys, source)
    if len(long := rows.index[(rows.iloc[:, width:] != "").any(axis=1)]):
        raise _too_long(source, long)
    return rows


def _too_long(source: TableSource, rows: Iterable[int]) -> InputError:
    return InputError(f"{source} has more cells than column names in row {listing(rows)}.")


def _stray_quote(source: TableSource, row: int) -> InputError:
    return InputError(
        f'{source}, row {row}: a quote (") opens a cell that runs on over the rows below. Remove the quote, '
        "or close it on the same line."
    )


def _refuse_swallowed_rows(
    rows: pd.DataFrame, separator: str, keys: Collection[str], source: TableSource
) -> None:
    """Two stray quotes make one cell of all the rows between them, which looks like a note of several lines.

    Such a cell gives itself away by an image's name within it, or by a row's separators for each line.
    """
    notes = pd.concat([column[column.str.contains("\n", regex=False)] for _, column in rows[1:].items()])
    if notes.empty:
        return
    header = rows.iloc[0].tolist()
    names = rows[header.index(heading(header, *keys))][1:]
    patterns, per_row = set(map(_pattern, names)), sum(map(bool, header)) - 1
    for row, note in notes.sort_index().items():
        further_lines = sum(map(bool, note.split("\n"))) - 1
        pieces = map(_pattern, note.replace('"', "").replace("\n", separator).split(separator))
        has_a_name = any("0" in piece and piece in patterns for piece in pieces)
        if has_a_name or "\n" in names[row] or note.count(separator) >= per_row * further_lines:
            raise _stray_quote(source, row)
    logger.info(f"In {source}, a quoted cell covers several lines in row {listing(notes.index.unique())}.")


def _pattern(name: str) -> str:
    """Each run of letters becomes `a` and each run of digits `0`, so `ISIC_0015719` gives `a_0`."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", name.strip()))

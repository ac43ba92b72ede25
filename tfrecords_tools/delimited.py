"""Delimited text as people save it: any common separator, title rows, blank rows, stray spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from ciffnet_support.errors import InputError, listing
from ciffnet_support.terminal import note
from tfrecords_tools import limits

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
# By default, pandas 2 drops a float's last digit. pandas 3.1 keeps it, and deprecates the option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}
MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"})


class NoHeaderError(InputError):
    """No line of a table has any of the columns that were looked for."""


def column_key(name: str) -> str:
    """`Patient ID`, `patient-id` and `patient_id` are one column."""
    return re.sub(r"[\s_\-.]+", "_", name.strip().lower())


def read_delimited(path: Path, name_columns: Collection[str]) -> pd.DataFrame:
    """Read every cell as stripped text, indexed by line number.

    The header is the first line that has one of `name_columns`, the columns that may name the image.
    """
    lines = _read_lines(path)
    start, separator, header = _find_header(lines, path, name_columns)
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if repeated:
        raise InputError(f"{path} has more than one column called {listing(repeated)}.")
    name_column = next(name for name in name_columns if name in header)
    return _parse(lines, start, separator, header, name_column, path)


def read_without_header(path: Path, header: Sequence[str]) -> pd.DataFrame | None:
    """Read a table as if `header` stood above it, or return None if its first row has another width."""
    lines = _read_lines(path)
    first = next(line for line in lines if line.strip()).rstrip(_SEPARATORS + " \n")
    fitting = [separator for separator in _SEPARATORS if len(_split(first, separator)) == len(header)]
    try:
        return _parse(lines, 0, fitting[0], list(header), header[0], path) if fitting else None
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


def _find_header(
    lines: Sequence[str], path: Path, name_columns: Collection[str]
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES], start=1):
        for separator in _SEPARATORS:
            header = [column_key(cell) for cell in _split(line, separator)]
            if any(name in name_columns for name in header):
                return number, separator, header
    first = next(line.strip() for line in lines if line.strip())
    raise NoHeaderError(
        f"{path} has no column of image names: expected one of {listing(name_columns)}, and the file "
        f"starts with {first[:200]!r}. Name the column with --column image_name=NAME, or add a line of "
        "column names if there is none."
    )


def _parse(
    lines: Sequence[str], start: int, separator: str, header: list[str], name_column: str, path: Path
) -> pd.DataFrame:
    named = [position for position, name in enumerate(header) if name]
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    rows, spans, end = {}, {}, start
    try:
        for raw in reader:
            line, end = end + 1, start + reader.line_num
            cells = [cell.strip() for cell in raw]
            if any(cells[len(header) :]):
                if end > line:
                    raise _stray_quote(path, line)
                raise InputError(f"{path}, line {line}: {len(cells)} cells under {len(header)} column names.")
            if any(cells):
                cells += [""] * (len(header) - len(cells))
                rows[line] = [cells[position] for position in named]
                if end > line:
                    spans[line] = lines[line:end]
    except csv.Error as error:
        if start + reader.line_num > end + 1:
            raise _stray_quote(path, end + 1) from None
        raise InputError(f"{path}, line {end + 1} cannot be read: {error}.") from None
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=[header[p] for p in named], dtype=str)
    if spans:
        _check_spans(spans, table[name_column], separator, header, path)
    return table


def _check_spans(
    spans: Mapping[int, Sequence[str]], names: pd.Series, separator: str, header: list[str], path: Path
) -> None:
    """Tell a note of several lines from the rows that a stray quote has swallowed.

    `spans` has the further lines of each row that covers several. Such a line is a row of its own if it
    has the pattern of a name where the names are, or has a cell for each column and no prose in that place.
    Two lines with a cell for each column are rows, whatever they hold.
    """

    def pattern(name: str) -> str:
        return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", name))

    def traits(name: str) -> tuple[bool, bool]:
        return "0" in pattern(name), " " in name

    patterns, kinds, place = (
        set(map(pattern, names)),
        {*map(traits, names), (True, False)},
        header.index(names.name),
    )
    for line, further in spans.items():
        split = [text.replace('"', "").split(separator) for text in further]
        if "\n" in names[line] or not names[line] or sum(len(cells) == len(header) for cells in split) > 1:
            raise _stray_quote(path, line)
        for cells in split:
            name = cells[place].strip() if place < len(cells) else ""
            alike = pattern(name) in patterns and (len(cells) > 1 or traits(name)[0])
            if name and (alike or (len(cells) >= len(header) and traits(name) in kinds)):
                raise _stray_quote(path, line)
    note(f"In {path}, a quoted cell covers several lines from line {listing(spans)}.")


def _stray_quote(path: Path, line: int) -> InputError:
    return InputError(
        f'{path}, line {line}: a quote (") opens a cell that runs on over the rows below. Remove the quote, '
        "or close it on the same line."
    )


def numbers(cells: pd.Series) -> pd.Series:
    """Cells as floats, with a decimal point or comma. Anything else becomes NaN."""

    def parse(cell: str) -> float:
        try:
            return float(cell.replace(",", "."))
        except ValueError:
            return float("nan")

    return cells.map(parse).astype(float)


def spreadsheet_safe(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return cells.str.replace(r"^('*[=+\-@])", r"'\1", regex=True)


def spreadsheet_plain(cells: pd.Series) -> pd.Series:
    """Undo `spreadsheet_safe`."""
    return cells.str.replace(r"^'('*[=+\-@])", r"\1", regex=True)


def to_csv(frame: pd.DataFrame) -> str:
    """CSV text in which users' text stays text, and floats keep every digit."""
    texts = [name for name in frame if pd.api.types.infer_dtype(frame[name], skipna=True) == "string"]
    safe = frame.assign(**{name: spreadsheet_safe(frame[name]) for name in texts})
    return str(safe.to_csv(index=False, lineterminator="\n"))


def from_csv(path: Path, texts: Collection[str] = ("image_name", "patient_id")) -> pd.DataFrame:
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

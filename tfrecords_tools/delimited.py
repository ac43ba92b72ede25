"""Delimited text as people save it: any common separator, title rows, blank rows, stray spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from ciffnet_support.errors import InputError, listing
from tfrecords_tools import limits

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"})


def column_key(name: str) -> str:
    """`Patient ID`, `patient-id` and `patient_id` are one column."""
    return re.sub(r"[\s_\-.]+", "_", name.strip().lower())


def read_delimited(path: Path, name_columns: Collection[str]) -> pd.DataFrame:
    """Read every cell as stripped text, indexed by line number.

    The header is the first line that has one of `name_columns`, the columns that may name the image.
    """
    if not path.is_file():
        raise InputError(f"The table {path} does not exist.")
    if path.stat().st_size > limits.TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.TABLE_BYTES >> 20} MiB for a table.")
    try:
        text = io.StringIO(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as 'CSV UTF-8'.") from None
    try:
        return _parse(text, path, name_columns)
    except csv.Error as error:
        raise InputError(f"{path} is not a readable table: {error}.") from None


def _parse(text: io.StringIO, path: Path, name_columns: Collection[str]) -> pd.DataFrame:
    start, separator, header = _find_header(text, path, name_columns)
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if repeated:
        raise InputError(f"{path} has more than one column called {listing(repeated)}.")
    named = [position for position, name in enumerate(header) if name]
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    rows = {}
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if not any(cells):
            continue
        line = start + reader.line_num
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(cells)} cells under {len(header)} column names.")
        cells += [""] * (len(header) - len(cells))
        rows[line] = [cells[position] for position in named]
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=[header[p] for p in named], dtype=str)


def _find_header(text: io.StringIO, path: Path, name_columns: Collection[str]) -> tuple[int, str, list[str]]:
    first = ""
    for number, line in enumerate(islice(text, _HEADER_WITHIN_LINES), start=1):
        first = first or line.strip()
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = [column_key(cell) for cell in cells]
            if any(name in name_columns for name in header):
                return number, separator, header
    raise InputError(
        f"{path} has no column of image names: expected one of {listing(name_columns)}, and the file "
        f"starts with {first[:200]!r}. Name the column with --column image_name=NAME."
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
    frame = pd.read_csv(
        path,
        dtype=dict.fromkeys(texts, str),
        keep_default_na=False,
        na_values={"age": [""]},
        float_precision="round_trip",  # By default, pandas 2 drops the last digit.
    )
    return frame.assign(**{name: spreadsheet_plain(frame[name]) for name in texts if name in frame})


def to_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)

"""The tables that ciffnet writes, in which users' text stays text, and reading them back."""

import io
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import pandas as pd

from tfrecords_tools._support.errors import InputError

# By default, pandas 2 drops a float's last digit. pandas 3.1 keeps it, and deprecates the option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}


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

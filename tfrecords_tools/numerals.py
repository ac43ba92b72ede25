"""Measurements as people write them, with either decimal mark and with thousands separators.

`1,234` and `1.234` can each be read in two ways. The other cells of the column tell which, or else the
file's other columns. If nothing does, a point is a decimal point, and a comma is refused.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from tfrecords_tools._support.errors import InputError
from tfrecords_tools.delimited import numbers

_EITHER_WAY = re.compile(r"[+−-]?[1-9]\d{0,2}[.,]\d{3}")
_ANY_SEPARATOR = re.compile(r"[,'’\s]|\.\d{3}\.")
_SHOWS_A_POINT = re.compile(r"\.(\d{1,2}|\d{4,})_")  # in cells that are joined by `_`
_PLAIN = {mark: re.compile(rf"[+−-]?\d*[{mark}]\d+([eE][+-]?\d+)?") for mark in ".,"}
# For each decimal mark, a number whose thousands are set apart by something else.
_GROUPED = {
    mark: re.compile(rf"[+−-]?[1-9]\d{{0,2}}([{other}'’\s])\d{{3}}(\1\d{{3}})*([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


def read_numbers(cells: pd.DataFrame, path: Path | str) -> dict[str, pd.Series]:
    """Each column as floats. A cell that is no number becomes NaN."""
    if not any(_ANY_SEPARATOR.search("_".join(column.tolist())) for _, column in cells.items()):
        return {name: numbers(column) for name, column in cells.items()}
    shown = {name: _marks_shown(column.unique()) for name, column in cells.items()}
    in_file = set().union(*shown.values())
    return {name: _read(column, shown[name] or in_file, path) for name, column in cells.items()}


def read_column(cells: pd.Series, beside: pd.DataFrame | None, path: Path | str) -> pd.Series:
    """One column of `read_numbers`, which looks at those `beside` it only if its own cells leave a doubt."""
    text = "_".join(cells.tolist()) + "_"
    if not _ANY_SEPARATOR.search(text) and ("." not in text or _SHOWS_A_POINT.search(text)):
        return numbers(cells)
    distinct = pd.Series(cells.unique(), name=cells.name)
    marks = _marks_shown(distinct)
    if not marks and beside is not None and any(map(_EITHER_WAY.fullmatch, distinct)):
        marks = set().union(*(_marks_shown(column.unique()) for _, column in beside.items()))
    return cells.map(_read(distinct, marks, path).set_axis(distinct)).astype(float)


def _marks_shown(cells: Iterable[str]) -> set[str]:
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


def _read(cells: pd.Series, marks: set[str], path: Path | str) -> pd.Series:
    def without_separators(cell: str) -> str:
        if _EITHER_WAY.fullmatch(cell) and len(marks) != 1:
            if marks or "," in cell:
                raise InputError(
                    f"In {path}, column {cells.name} has {cell!r}, which may be a fraction or over a "
                    "thousand. Save the numbers with a decimal point, and without thousands separators."
                )
            return cell
        for mark in marks if _EITHER_WAY.fullmatch(cell) else ".,":
            if grouped := _GROUPED[mark].fullmatch(cell):
                return cell.replace(grouped[1], "")
        return cell

    return numbers(cells.map(without_separators))

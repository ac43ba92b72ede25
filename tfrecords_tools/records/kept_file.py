"""The file of kept columns. It lies beside the index, so that their names never collide with its own."""

import csv
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import pandas as pd

from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import atomic_write, file_sha256
from tfrecords_tools.tables.output import spreadsheet_plain, spreadsheet_safe

NAME = "kept.csv"


def write(folder: Path, names: pd.Series, cells: pd.DataFrame) -> str:
    """Store `cells`, whose rows are those of the images `names`, and return the file's SHA-256."""
    headings = spreadsheet_safe(pd.Series(["image_name", *cells])).tolist()
    columns = [spreadsheet_safe(column).tolist() for column in (names, *(cells[name] for name in cells))]
    with atomic_write(folder / NAME) as draft, draft.open("w", encoding="utf-8", newline="") as handle:
        csv.writer(handle, lineterminator="\n").writerows(chain([headings], zip(*columns, strict=True)))
    return file_sha256(folder / NAME)


def read(
    folder: Path, headings: Sequence[str], sha256: str, names: pd.Series, wanted: Sequence[str]
) -> pd.DataFrame:
    """The `wanted` ones of the stored `headings`, row for row with the images `names`."""
    if not wanted:
        return pd.DataFrame(index=names.index)
    path = verify(folder, sha256)
    places = {heading: place for place, heading in enumerate(headings, start=1)}
    stored = pd.read_csv(
        path,
        header=0,
        names=range(len(headings) + 1),
        usecols=[0, *(places[heading] for heading in wanted)],
        dtype=str,
        na_filter=False,
    )
    cells = pd.DataFrame({heading: spreadsheet_plain(stored[places[heading]]) for heading in wanted})
    return cells.set_axis(spreadsheet_plain(stored[0])).loc[names].set_axis(names.index)


def verify(folder: Path, sha256: str) -> Path:
    path = folder / NAME
    if not path.is_file() or file_sha256(path) != sha256:
        raise InputError(f"{path} is missing or fails its checksum. Copy or make {folder} again.")
    return path

"""Scores joined to their labels, from a run or from anyone's prediction file.

The frame has `image_name`, `target` (the score), `label`, `patient_id`, `count` (the patient's images),
`sex`, `age`, `site` and, where it is known, `fold`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ciffnet.runs.folder import Run
from ciffnet_support.errors import InputError, listing
from tfrecords_tools.delimited import numbers
from tfrecords_tools.labels import Positive
from tfrecords_tools.table import ALIASES, image_key, read_named, read_table

_SCORES = ("prediction", "probability", "score", "pred", "target")


def from_run(run: Run, phase: int) -> pd.DataFrame:
    metadata = run.images[["image_name", "sex", "age", "site"]]
    return _counted(run.predictions(phase).merge(metadata, on="image_name", validate="1:1"))


def from_file(
    path: Path, tables: Sequence[Path], positive: Positive, columns: Mapping[str, str] | None
) -> pd.DataFrame:
    table = read_table(tables, positive, columns)
    if not table.label_source:
        raise InputError(f"{tables[0]} has no labels. Name their column with --column target=NAME.")
    rows = table.rows.rename(columns={"target": "label"})
    cells, keys = read_named(path, (columns or {}).get("image_name")), rows["image_name"].map(image_key)
    faults = {
        "has no row for": rows["image_name"][~keys.isin(cells.index)],
        "has extra rows, which the table lacks, for": cells["image_name"][~cells.index.isin(keys)],
    }
    found = [
        f"{fault} {len(names)} images: {listing(names)}" for fault, names in faults.items() if len(names)
    ]
    if found:
        raise InputError(f"{path} {'; and '.join(found)}.")
    cells = cells.loc[keys]
    rows["target"] = _finite(cells, _score_column(cells, path), path)
    if "fold" in cells and "fold" not in rows:
        rows["fold"] = _finite(cells, "fold", path).astype(int)
    return _counted(rows.sort_values(["patient_id", "image_name"], ignore_index=True))


def _score_column(cells: pd.DataFrame, path: Path) -> str:
    others = [name for name in cells if name not in ALIASES["image_name"]]
    named = [name for name in _SCORES if name in cells] or others
    # Out-of-fold files often keep the label as `target`, beside the score.
    if len(named) == 2 and named[1] == "target" and numbers(cells["target"]).isin([0, 1]).all():
        named.pop()
    if len(named) != 1:
        raise InputError(
            f"{path} needs one column of scores, called target. It has {listing(cells.columns)}."
        )
    return named[0]


def _finite(cells: pd.DataFrame, column: str, path: Path) -> np.ndarray:
    values = numbers(cells[column])
    bad = cells[~np.isfinite(values)]
    if len(bad):
        found = listing(
            f"{name} has {cell!r}" for name, cell in zip(bad["image_name"], bad[column], strict=True)
        )
        raise InputError(f"Column {column} of {path} needs finite numbers, not blanks or NaN, but {found}.")
    return values.to_numpy()


def _counted(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(count=rows.groupby("patient_id")["label"].transform("size"))

"""Users' tables, of any ISIC layout, as one frame with our column names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet_support.errors import InputError, listing
from tfrecords_tools import labels, limits
from tfrecords_tools.delimited import MISSING, column_key, numbers, read_delimited, spreadsheet_plain

ALIASES = {
    "image_name": ("image_name", "image", "image_id", "isic_id"),
    "patient_id": ("patient_id", "patient", "patientid"),
    "lesion_id": ("lesion_id",),
    "sex": ("sex",),
    "age": ("age_approx", "age"),
    "site": ("anatom_site_general_challenge", "anatom_site_general", "localization", "site"),
    "fold": ("fold",),
}
_DECORATION = re.compile(r"(_downsampled)?(\.(jpe?g|png|bmp|dcm|dicom))?$", re.IGNORECASE)


class Table(NamedTuple):
    """`rows` has the columns of ALIASES (`fold` only if given) and `target`, in the input's order."""

    rows: pd.DataFrame
    label_source: str


def image_key(name: str) -> str:
    """What identifies an image: its name without letter case, extension or `_downsampled`."""
    return _DECORATION.sub("", name.replace("\\", "/").removeprefix("./"), count=1).lower()


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    """Read `--column ROLE=NAME` flags."""
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--column needs ROLE=NAME, such as patient_id=subject, not {bad[0]!r}.")
    return dict(pair.split("=", 1) for pair in pairs)


def read_table(
    paths: Sequence[Path],
    positive: labels.Positive | None = "melanoma",
    columns: Mapping[str, str] | None = None,
) -> Table:
    """Read and join tables. The first gives the rows, and the others add columns.

    With `positive=None`, labels and folds are not read.
    """
    roles = {alias: role for role, aliases in ALIASES.items() for alias in aliases} | {"target": "target"}
    chosen = {}
    for role, name in (columns or {}).items():
        if column_key(role) not in roles:
            raise InputError(f"--column: {role!r} is not one of {listing([*ALIASES, 'target'])}.")
        chosen[roles[column_key(role)]] = column_key(name)
    cells = read_named(paths[0], chosen.get("image_name"))
    for path in paths[1:]:
        cells = _join(cells, read_named(path, chosen.get("image_name")), path)
    for role, name in chosen.items():
        if name not in cells and role != "image_name":
            raise InputError(f"--column {role}={name}: no such column among {listing(cells.columns, 30)}.")
    cells.index = cells["image_name"].to_numpy()

    def column(role: str) -> pd.Series:
        name = chosen.get(role) or next((alias for alias in ALIASES[role] if alias in cells), None)
        if name is None:
            return pd.Series("", index=cells.index, name=role)
        return cells[name].mask(cells[name].str.lower().isin(MISSING | {"-1", "-1.0", "unknown"}), "")

    rows = pd.DataFrame(
        {
            "image_name": cells["image_name"],
            "patient_id": column("patient_id"),
            "lesion_id": column("lesion_id"),
            "sex": column("sex").str.lower().replace({"m": "male", "f": "female"}),
            "age": _numeric(column("age")),
            "site": column("site").str.lower(),
            "target": labels.UNLABELLED,
        }
    )
    source = ""
    if positive:
        rows["target"], source = labels.read_labels(cells, positive, chosen.get("target"))
        if (column("fold") != "").any():
            rows["fold"] = _folds(column("fold"))
    return Table(with_patients(rows.reset_index(drop=True)), source)


def one_patient(names: Sequence[str]) -> Table:
    """The table of a folder that holds one patient's images."""
    blank = {"lesion_id": "", "sex": "", "age": np.nan, "site": "", "target": labels.UNLABELLED}
    return Table(with_patients(pd.DataFrame({"image_name": names, "patient_id": "patient", **blank})), "")


def with_patients(rows: pd.DataFrame) -> pd.DataFrame:
    """Make each image without a patient a patient of its own, and check patients' sizes."""
    patients = rows["patient_id"].mask(rows["patient_id"] == "", "image:" + rows["image_name"])
    sizes = patients.value_counts()
    if sizes.iloc[0] > limits.LESIONS_PER_PATIENT:
        raise InputError(
            f"Patient {sizes.index[0]!r} has {sizes.iloc[0]} images, over the limit of "
            f"{limits.LESIONS_PER_PATIENT}. If that id stands for 'unknown', leave it blank."
        )
    return rows.assign(patient_id=patients)


def read_named(path: Path, name_column: str | None = None) -> pd.DataFrame:
    """One table's cells, indexed by `image_key`, with its column of names called `image_name`."""
    candidates = ((name_column,) if name_column else ()) + ALIASES["image_name"]
    cells = read_delimited(path, candidates)
    names = spreadsheet_plain(cells[next(name for name in candidates if name in cells)])
    if (names == "").any():
        raise InputError(f"{path} has no image name on line {listing(names.index[names == ''])}.")
    keys = names.map(image_key)
    if keys.duplicated().any():
        raise InputError(f"{path} has repeated images: {listing(names[keys.duplicated()].unique())}.")
    return cells.assign(image_name=names).set_axis(keys.to_numpy())


def _join(first: pd.DataFrame, other: pd.DataFrame, path: Path) -> pd.DataFrame:
    absent = ~first.index.isin(other.index)
    if absent.any():
        raise InputError(
            f"{path} has no row for {listing(first['image_name'][absent])}. Repeated tables are joined "
            "side by side, and the first gives the rows."
        )
    other = other.loc[first.index]
    meaningful = {*labels.COLUMNS, *(alias for role in list(ALIASES)[1:] for alias in ALIASES[role])}
    first = first.copy()
    for name in meaningful.intersection(first.columns, other.columns):
        ours, theirs = first[name].str.lower(), other[name].str.lower()
        clash = (ours != theirs) & (numbers(ours) != numbers(theirs))
        clash &= ~ours.isin(MISSING) & ~theirs.isin(MISSING)
        if clash.any():
            raise InputError(
                f"{path} disagrees with an earlier table on {name} for {listing(first['image_name'][clash])}."
            )
        first[name] = first[name].mask(ours.isin(MISSING), other[name])
    return first.join(other.drop(columns=first.columns, errors="ignore"))


def _numeric(cells: pd.Series) -> pd.Series:
    values = numbers(cells)
    bad = ~np.isfinite(values) & (cells != "")
    if bad.any():
        found = listing(f"{name} has {cell!r}" for name, cell in cells[bad].items())
        raise InputError(f"Column {cells.name} needs numbers, but {found}.")
    return values


def _folds(cells: pd.Series) -> pd.Series:
    folds = _numeric(cells)
    bad = folds.isna() | (folds % 1 != 0) | (folds < 0) | (folds > len(folds))
    if bad.any():
        raise InputError(f"Column {cells.name} needs a fold number for {listing(cells.index[bad])}.")
    return folds.astype(int)

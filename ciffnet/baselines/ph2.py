"""Reading the PH2 database (Mendonça et al., 2013) as it is distributed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrecords_tools import pixels, sources
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.delimited import column_key, numbers, read_delimited

COMMON, DYSPLASTIC, MELANOMA = 0, 1, 2
_TABLE = "ph2_dataset.txt"


class PH2(NamedTuple):
    names: list[str]
    diagnosis: np.ndarray
    files: list[bytes]

    def image(self, row: int, size: int) -> np.ndarray:
        """The whole frame, from 0 to 1."""
        try:
            return np.asarray(pixels.square(self.files[row], size, "squash"), np.float32) / 255
        except (OSError, ValueError) as error:
            raise InputError(f"The image {self.names[row]} cannot be read: {error}") from None


def read_ph2(folder: Path) -> PH2:
    table = _find_table(folder)
    cells = read_delimited(table, ["name"]).rename(columns=column_key)
    if "clinical_diagnosis" not in cells:
        raise InputError(f"{table} has no column Clinical Diagnosis.")
    cells = cells[cells["name"].str.fullmatch(r"(?i)IMD\d+")]  # A legend follows the rows.
    cells = cells.sort_values("name", key=lambda names: names.str.upper())
    diagnosis = numbers(cells["clinical_diagnosis"])
    bad = cells["name"][~diagnosis.isin([COMMON, DYSPLASTIC, MELANOMA]) | cells["name"].duplicated()]
    if len(bad):
        raise InputError(f"{table} needs one diagnosis of 0, 1 or 2 for {listing(bad)}.")
    names = cells["name"].tolist()
    with sources.open_source(folder) as files:
        found = sources.match(names, files)
        if missing := [name for name, file in zip(names, found, strict=True) if not file]:
            raise InputError(f"{folder} lacks the images {listing(missing)}.")
        return PH2(names, diagnosis.to_numpy(int), [file.read() for file in found if file])


def _find_table(folder: Path) -> Path:
    """It may be one folder further down, as it is where the archive was unpacked."""
    for path in [*sorted(folder.glob("*")), *sorted(folder.glob("*/*"))]:
        if path.name.lower() == _TABLE:
            return path
    raise InputError(f"--ph2: found no PH2_dataset.txt in {folder}. Give the unpacked PH2Dataset folder.")

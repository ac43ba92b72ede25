"""Users' own feature vectors, from an `.npz` or a table, matched to the rows of a table of labels."""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from ciffnet_support.atomic import atomic_write
from ciffnet_support.errors import InputError, listing
from ciffnet_support.terminal import note
from tfrecords_tools import limits
from tfrecords_tools.delimited import numbers
from tfrecords_tools.diagnoses import Vocabulary
from tfrecords_tools.label_columns import as_binary, is_label_column
from tfrecords_tools.names import image_key
from tfrecords_tools.schema import FEATURE_TYPE
from tfrecords_tools.sources import ImageFile
from tfrecords_tools.staging import Converted
from tfrecords_tools.table import ALIASES, read_named

_NOT_FEATURES = {
    *(alias for role, aliases in ALIASES.items() if role != "age" for alias in aliases),
    *("tfrecord", "index", "unnamed:_0", "label", "kfold"),
}
_ENOUGH_TO_TELL = 30  # With fewer rows, a feature could equal the labels by chance.
# The arrays of an `.npz`, each with the advice to give if it has the wrong type.
_ARRAY_CURES = {
    "image_name": "Save them as text, with np.array(names, dtype=str).",
    "features": "Are the rows ragged? Save one array of numbers, with np.stack(rows).",
}


class Features(NamedTuple):
    path: Path
    names: list[str]
    vectors: np.ndarray  # a row for each name
    columns: Sequence[str]  # what messages call each dimension

    def files(self) -> list[ImageFile]:
        """Each vector as a file, so that it is matched and stored as an image is."""
        return [
            ImageFile(PurePosixPath(name.replace("\\", "/")), row.nbytes, zlib.crc32(row.data), row.tobytes)
            for name, row in zip(self.names, self.vectors, strict=True)
        ]

    def refuse_labels(self, rows: pd.DataFrame) -> None:
        """A feature that repeats the labels would give a perfect AUC that means nothing."""
        places = pd.Index(map(image_key, self.names)).get_indexer(rows["image_name"].map(image_key))
        has_vector = places >= 0
        labels = rows["target"].to_numpy()[has_vector]
        places = places[has_vector]
        if len(labels) < _ENOUGH_TO_TELL or set(labels) != {0, 1}:
            return
        # A copy has one value in all negative rows, and another in all positive rows.
        negative = self.vectors[places[labels == 0][0]]
        positive = self.vectors[places[labels == 1][0]]
        same = negative != positive
        for place, label in zip(places, labels, strict=True):
            same &= self.vectors[place] == (positive if label else negative)
        if same.any():
            copies = listing(self.columns[n] for n in np.flatnonzero(same).tolist())
            raise InputError(f"In {self.path}, {copies} is a copy of the labels. Remove it.")


def read_features(path: Path, name_column: str | None = None) -> Features:
    if not path.is_file():
        raise InputError(f"--features {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} has no image names. Save np.savez(FILE, image_name=..., features=...).")
    is_archive = path.suffix.lower() == ".npz"
    names, values, columns = _from_archive(path) if is_archive else _from_table(path, name_column)
    if not 1 <= values.shape[1] <= limits.FEATURE_DIMENSIONS:
        raise InputError(
            f"{path} has {values.shape[1]} features per image, and needs 1 to {limits.FEATURE_DIMENSIONS}."
        )
    keys = pd.Index(map(image_key, names))
    if keys.has_duplicates:
        raise InputError(f"{path} has repeated images: {listing(np.array(names)[keys.duplicated()])}.")
    with np.errstate(over="ignore"):  # What does not fit becomes infinite, and is then refused by name.
        return Features(path, names, np.ascontiguousarray(values, FEATURE_TYPE), columns)


def write_features(path: Path, names: Sequence[str], vectors: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, image_name=np.array(list(names), str), features=vectors.astype(FEATURE_TYPE))
    with atomic_write(path) as draft:
        draft.write_bytes(buffer.getbuffer())


def checked(file: ImageFile) -> Converted:
    """A vector as it is stored. It has no `source_hash`, since equal vectors need not be duplicates."""
    data = file.read()
    if not np.isfinite(np.frombuffer(data, FEATURE_TYPE)).all():
        return Converted(fault="a feature is blank, NaN, infinite or beyond float32")
    return Converted(data)


def _load_archive(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > limits.FEATURE_BYTES:
                raise InputError(f"{path} holds more than the limit of {limits.FEATURE_BYTES >> 30} GiB.")
        with np.load(path, allow_pickle=False) as stored:
            if not _ARRAY_CURES.keys() <= set(stored):
                raise InputError(f"{path} needs arrays image_name and features, and has {listing(stored)}.")
            return _load_array(stored, "image_name", path), _load_array(stored, "features", path)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is not a whole .npz file: {error}.") from None


def _load_array(stored: Mapping[str, np.ndarray], key: str, path: Path) -> np.ndarray:
    try:
        return stored[key]
    except ValueError as error:
        if "pickle" in str(error):
            raise InputError(f"In {path}, {key} holds Python objects. {_ARRAY_CURES[key]}") from None
        raise InputError(f"In {path}, {key} is damaged: {error}") from None


def _from_archive(path: Path) -> tuple[list[str], np.ndarray, list[str]]:
    names, values = _load_archive(path)
    if names.ndim != 1 or names.dtype.kind not in "USiu":
        raise InputError(f"In {path}, image_name needs one text for each image. {_ARRAY_CURES['image_name']}")
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiub" or not len(values) == len(names) > 0:
        raise InputError(
            f"In {path}, features needs a row of numbers for each of the {len(names):,} names, and is "
            f"{values.dtype} of shape {values.shape}."
        )
    values = values.reshape(len(names), -1)
    texts = np.char.decode(names, errors="replace") if names.dtype.kind == "S" else names.astype(str)
    return np.char.strip(texts).tolist(), values, [f"features[:, {n}]" for n in range(values.shape[1])]


def _from_table(path: Path, name_column: str | None) -> tuple[list[str], np.ndarray, list[str]]:
    if path.stat().st_size > limits.FEATURE_TABLE_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.FEATURE_TABLE_BYTES >> 20} MiB for a table of features. "
            "Save np.savez(FILE, image_name=..., features=...)."
        )
    cells = read_named(path, name_column)
    vocabulary = Vocabulary()
    columns = {}
    for name, column in cells.items():
        if name in _NOT_FEATURES or column.equals(cells["image_name"]):
            continue
        values = numbers(column)
        if is_label_column(name, vocabulary) and (values.isna().all() or as_binary(column).notna().all()):
            continue
        if values.isna().all():
            raise InputError(f"Column {name} of {path} has no numbers. Remove it.")
        columns[name] = values.to_numpy()
    unused = [name for name in cells if name not in columns and name not in ALIASES["image_name"]]
    if unused:
        note(f"In {path}, these columns are not taken for features: {listing(unused)}.")
    vectors = np.column_stack(list(columns.values())) if columns else np.empty((len(cells), 0))
    return cells["image_name"].tolist(), vectors, [f"column {name}" for name in columns]

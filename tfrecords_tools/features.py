"""Users' own feature vectors, from an `.npz` or a table, matched to the rows of a table of labels."""

import io
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfrecords_tools import label_guard, limits
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import atomic_write
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.delimited import NoHeaderError, column_key
from tfrecords_tools.diagnoses import Vocabulary
from tfrecords_tools.label_columns import as_binary, is_label_column
from tfrecords_tools.names import pair_names, require_distinct
from tfrecords_tools.numerals import read_numbers
from tfrecords_tools.roles import ALIASES, OTHER_NAME_COLUMNS
from tfrecords_tools.schema import FEATURE_TYPE
from tfrecords_tools.sources import ImageFile
from tfrecords_tools.staging import Converted
from tfrecords_tools.table import read_named

_NOT_FEATURES = {
    *(alias for role, aliases in ALIASES.items() if role != "age" for alias in aliases),
    *("tfrecord", "index", "unnamed:_0", "label", "kfold"),
    *OTHER_NAME_COLUMNS,
}
_MARK = b"Written by ciffnet"  # An `.npz` is a zip file, and this goes into its comment.
# The arrays of an `.npz`, each with the advice to give if it has the wrong type.
_ARRAY_CURES = {
    "image_name": "Save them as text, with np.array(names, dtype=str).",
    "features": "Are the rows ragged? Save one array of numbers, with np.stack(rows).",
    "feature_names": "Save one text for each feature, with np.array(names, dtype=str).",
}


class Features(NamedTuple):
    path: Path
    names: list[str]
    vectors: np.ndarray  # a row for each name
    columns: list[str]  # each feature's name, or none if the file has no names

    def files(self) -> list[ImageFile]:
        """Each vector as a file, so that it is matched and stored as an image is."""
        return [
            ImageFile(PurePosixPath(name.replace("\\", "/")), row.nbytes, zlib.crc32(row.data), row.tobytes)
            for name, row in zip(self.names, self.vectors, strict=True)
        ]

    def without_labels(self, rows: pd.DataFrame) -> "Features":
        """Less the columns that hold the labels of these rows, whatever they are called."""
        matched = _places(rows["image_name"].tolist(), self.files(), warn=False)  # `match` warns later.
        places = np.array([-1 if place is None else place for place in matched])
        labels = rows["target"].to_numpy()
        usable = (places >= 0) & (labels >= 0) & np.isfinite(self.vectors).all(axis=1)[places]
        found = label_guard.examine(self.vectors[places[usable]], labels[usable])
        called = self.columns or [f"features[:, {n}]" for n in range(self.vectors.shape[1])]
        if found.suspects:
            aucs = listing(f"{called[n]} (AUC {auc:.3f})" for n, auc in found.suspects.items())
            warn(
                f"in {self.path}, a single feature separates the classes almost perfectly: {aucs}. "
                "If it was made with knowledge of the labels, remove it."
            )
        if not found.labels:
            return self
        leaks = listing(called[n] for n in found.labels)
        kept = np.setdiff1d(np.arange(len(called)), found.labels)
        if not (self.columns and len(kept)):  # Without names, the test set's columns could not be matched.
            raise InputError(f"In {self.path}, {leaks} is a copy of the labels, or recodes them. Remove it.")
        warn(f"in {self.path}, these columns hold the labels, and are left out: {leaks}.")
        vectors = np.ascontiguousarray(self.vectors[:, kept])
        return self._replace(vectors=vectors, columns=[called[n] for n in kept])


def match(names: Sequence[str], files: Sequence[ImageFile]) -> list[ImageFile | None]:
    """The vector of each name among `Features.files`, or None."""
    return [None if place is None else files[place] for place in _places(names, files, warn=True)]


def _places(names: Sequence[str], files: Sequence[ImageFile], warn: bool) -> list[int | None]:
    return pair_names(
        names,
        [str(file.path) for file in files],
        "--features",
        same_content=lambda one, other: files[one].read() == files[other].read(),
        warn=warn,
    )


def read_features(path: Path, name_column: str | None = None, not_features: Collection[str] = ()) -> Features:
    """`not_features` are the keys of further columns that describe the images, such as their patients."""
    if not path.is_file():
        raise InputError(f"--features {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() == ".npy":
        raise InputError(f"{path} has no image names. Save np.savez(FILE, image_name=..., features=...).")
    is_archive = path.suffix.lower() == ".npz"
    names, values, columns = (
        _from_archive(path) if is_archive else _from_table(path, name_column, not_features)
    )
    if not 1 <= values.shape[1] <= limits.FEATURE_DIMENSIONS:
        raise InputError(
            f"{path} has {values.shape[1]} features per image, and needs 1 to {limits.FEATURE_DIMENSIONS}."
        )
    if (repeated := pd.Index(map(column_key, columns)).duplicated()).any():
        raise InputError(f"{path} has more than one feature called {listing(np.array(columns)[repeated])}.")
    require_distinct(names, path)
    with np.errstate(over="ignore"):  # What does not fit becomes infinite, and is then refused by name.
        return Features(path, names, np.ascontiguousarray(values, FEATURE_TYPE), columns)


def write_features(path: Path, names: Sequence[str], vectors: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, image_name=np.array(list(names), str), features=vectors.astype(FEATURE_TYPE))
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = _MARK
    with atomic_write(path) as draft:
        draft.write_bytes(buffer.getbuffer())


def is_written_features(path: Path) -> bool:
    """Tell the files of `write_features` from a user's own vectors, which have the same arrays.

    Args:
        path: A file that exists.

    Returns:
        Whether it is one of the former.
    """
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _MARK


def checked(file: ImageFile, names: Sequence[str] = ()) -> Converted:
    """A vector as it is stored. It has no `source_hash`, since equal vectors need not be duplicates."""
    data = file.read()
    bad = np.flatnonzero(~np.isfinite(np.frombuffer(data, FEATURE_TYPE)))
    if len(bad):
        which = listing((names[n] if names else f"features[:, {n}]" for n in bad.tolist()), 3)
        return Converted(fault=f"a feature is blank, NaN, text, infinite or beyond float32 ({which})")
    return Converted(data)


def _load_archive(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > limits.FEATURE_BYTES:
                raise InputError(f"{path} holds more than the limit of {limits.FEATURE_BYTES >> 30} GiB.")
        with np.load(path, allow_pickle=False) as stored:
            if not {"image_name", "features"} <= set(stored):
                raise InputError(f"{path} needs arrays image_name and features, and has {listing(stored)}.")
            return {key: _load_array(stored, key, path) for key in _ARRAY_CURES if key in stored}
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
    arrays = _load_archive(path)
    names, values = arrays["image_name"], arrays["features"]
    if names.ndim != 1 or names.dtype.kind not in "USiu":
        raise InputError(f"In {path}, image_name needs one text for each image. {_ARRAY_CURES['image_name']}")
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiub" or not len(values) == len(names) > 0:
        raise InputError(
            f"In {path}, features needs a row of numbers for each of the {len(names):,} names, and is "
            f"{values.dtype} of shape {values.shape}."
        )
    values = values.reshape(len(names), -1)
    if "feature_names" not in arrays:
        return _as_texts(names), values, []
    if arrays["feature_names"].shape != values.shape[1:]:
        raise InputError(
            f"In {path}, feature_names does not fit the {values.shape[1]:,} features. "
            f"{_ARRAY_CURES['feature_names']}"
        )
    return _as_texts(names), values, _as_texts(arrays["feature_names"])


def _as_texts(array: np.ndarray) -> list[str]:
    texts = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array.astype(str)
    return list(np.char.strip(texts).tolist())


def _read_cells(path: Path, name_column: str | None) -> pd.DataFrame:
    """`--column image_name` is for the table of labels too, so this file may call that column otherwise."""
    try:
        return read_named(path, name_column)
    except NoHeaderError:
        raise InputError(f"{path} has no column of image names. Call that column image_name.") from None


def _from_table(
    path: Path, name_column: str | None, not_features: Collection[str]
) -> tuple[list[str], np.ndarray, list[str]]:
    if path.stat().st_size > limits.FEATURE_TABLE_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.FEATURE_TABLE_BYTES >> 20} MiB for a table of features. "
            "Save np.savez(FILE, image_name=..., features=...)."
        )
    cells = _read_cells(path, name_column)
    vocabulary = Vocabulary()
    columns = {}
    describing = _NOT_FEATURES.union(not_features)
    possible = [name for name in cells if column_key(name) not in describing]
    for name, values in read_numbers(cells[possible], path).items():
        column = cells[name]
        if column.equals(cells["image_name"]):
            continue
        if is_label_column(name, vocabulary) and (values.isna().all() or as_binary(column).notna().all()):
            continue
        if values.notna().any() and label_guard.is_named_as_a_label(name, values.to_numpy()):
            continue
        if values.isna().all():
            raise InputError(f"Column {name} of {path} has no plain numbers. Convert or remove it.")
        columns[name] = values.to_numpy()
    unused = [name for name in cells if name not in columns and not cells[name].equals(cells["image_name"])]
    if unused:
        logger.info(f"In {path}, these columns are not taken for features: {listing(unused)}.")
    vectors = np.column_stack(list(columns.values())) if columns else np.empty((len(cells), 0))
    return cells["image_name"].tolist(), vectors, list(columns)

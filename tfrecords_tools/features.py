"""Users' own feature vectors, from an `.npz`, a table or arrays, matched to the rows of a table of labels."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike, atomic_write
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.images.sources import ImageFile
from tfrecords_tools.images.staging import Converted
from tfrecords_tools.labels import leaks
from tfrecords_tools.labels.columns import as_binary, is_label_column
from tfrecords_tools.labels.diagnoses import Vocabulary
from tfrecords_tools.names import pair_names, require_distinct
from tfrecords_tools.records.schema import FEATURE_TYPE
from tfrecords_tools.tables.cells import read_numbers
from tfrecords_tools.tables.columns import ALIASES, OTHER_NAME_COLUMNS, column_key
from tfrecords_tools.tables.files import NoHeaderError, TableSource
from tfrecords_tools.tables.frames import RowNames, as_text, has_names
from tfrecords_tools.tables.joining import read_named

Vectors: TypeAlias = PathLike | pd.DataFrame | np.ndarray | Collection[Any]

_NOT_FEATURES = {
    *(alias for role, aliases in ALIASES.items() if role != "age" for alias in aliases),
    *("tfrecord", "index", "unnamed:_0", "label", "kfold"),
    *OTHER_NAME_COLUMNS,
}
_NO_TABLE = RowNames()
_MARK = b"Written by ciffnet"  # An `.npz` is a zip file, and this goes into its comment.
# The arrays of an `.npz`, each with the advice to give if it has the wrong type.
_ARRAY_HINTS = {
    "image_name": "Save them as text, with np.array(names, dtype=str).",
    "features": "Are the rows ragged? Save one array of numbers, with np.stack(rows).",
    "feature_names": "Save one text for each feature, with np.array(names, dtype=str).",
}


class Features(NamedTuple):
    source: TableSource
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
        found = leaks.examine(self.vectors[places[usable]], labels[usable])
        called = self.columns or [f"features[:, {n}]" for n in range(self.vectors.shape[1])]
        if found.suspects:
            aucs = listing(f"{called[n]} (AUC {auc:.3f})" for n, auc in found.suspects.items())
            warn(
                f"in {self.source}, a single feature separates the classes almost perfectly: {aucs}. "
                "If it was made with knowledge of the labels, remove it."
            )
        if not found.labels:
            return self
        leaking = listing(called[n] for n in found.labels)
        kept = np.setdiff1d(np.arange(len(called)), found.labels)
        if not (self.columns and len(kept)):  # Without names, the test set's columns could not be matched.
            raise InputError(
                f"In {self.source}, {leaking} is a copy of the labels, or recodes them. Remove it."
            )
        warn(f"in {self.source}, these columns hold the labels, and are left out: {leaking}.")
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


def read_features(
    given: Vectors,
    row_names: RowNames = _NO_TABLE,
    name_column: str | None = None,
    not_features: Collection[str] = (),
) -> Features:
    """Read feature vectors.

    Args:
        given: A file or a frame; or an array, list, series or dict of vectors.
        row_names: Gives names to the vectors that have none.
        name_column: What the table of labels calls the images' names.
        not_features: The keys of further columns that describe the images, such as their patients.

    Returns:
        The vectors, with their images' names.
    """
    source = TableSource("features", given)
    if (path := source.path) and not path.is_file():
        raise InputError(f"--features {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path and path.suffix.lower() == ".npy":
        raise InputError(f"{path} has no image names. Save np.savez(FILE, image_name=..., features=...).")
    if path and path.suffix.lower() == ".npz":
        names, values, columns = _from_arrays(_load_archive(path), source)
    elif path or isinstance(given, pd.DataFrame):
        names, values, columns = _from_table(source, name_column, not_features)
    else:
        names, values, columns = _from_arrays(_as_arrays(given, row_names), source)
    if not 1 <= values.shape[1] <= limits.FEATURE_DIMENSIONS:
        raise InputError(
            f"{source} has {values.shape[1]} features per image, and needs 1 to {limits.FEATURE_DIMENSIONS}."
        )
    if (repeated := pd.Index(map(column_key, columns)).duplicated()).any():
        raise InputError(f"{source} has more than one feature called {listing(np.array(columns)[repeated])}.")
    require_distinct(names, source)
    with np.errstate(over="ignore"):  # What does not fit becomes infinite, and is then refused by name.
        return Features(source, names, np.ascontiguousarray(values, FEATURE_TYPE), columns)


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
            return {key: _load_array(stored, key, path) for key in _ARRAY_HINTS if key in stored}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is not a whole .npz file: {error}.") from None


def _load_array(stored: Mapping[str, np.ndarray], key: str, path: Path) -> np.ndarray:
    try:
        return stored[key]
    except ValueError as error:
        if "pickle" in str(error):
            raise InputError(f"In {path}, {key} holds Python objects. {_ARRAY_HINTS[key]}") from None
        raise InputError(f"In {path}, {key} is damaged: {error}") from None


def _as_arrays(given: Any, row_names: RowNames) -> dict[str, np.ndarray]:
    """Vectors that are in memory, as the arrays of an `.npz`."""
    given = list(given) if isinstance(given, Iterator) else given
    if isinstance(given, Mapping) and given.keys() & {"image_name", "features"}:
        arrays = dict(given)
        _require_one_order(given.get("image_name"), given.get("features"))
    elif isinstance(given, Mapping):
        arrays = {"image_name": list(given), "features": list(given.values())}
    elif isinstance(given, pd.Series):
        arrays = {"image_name": row_names.of_index("features", given.index), "features": given.tolist()}
    elif hasattr(given, "__len__") and getattr(given, "ndim", None) != 0:
        arrays = {"image_name": row_names.by_position("features", len(given)), "features": given}
    else:
        raise InputError(f"`features` needs a file, or a row for each image, not a {type(given).__name__}.")
    rows = arrays.get("features")
    if isinstance(rows, Sequence) and rows and all(isinstance(row, Mapping | pd.Series) for row in rows):
        rows = pd.DataFrame([dict(row) for row in rows])
    if isinstance(rows, pd.DataFrame) and not isinstance(rows.columns, pd.RangeIndex):
        arrays |= {"features": rows.to_numpy(), "feature_names": list(rows.columns)}
    try:
        return {key: np.asarray(one, None if key == "features" else str) for key, one in arrays.items()}
    except ValueError:
        raise InputError("`features` is ragged: its rows need one length.") from None


def _require_one_order(names: Any, rows: Any) -> None:
    """The arrays of an `.npz` are paired by position, so pandas' own labels must not say otherwise."""
    if not isinstance(rows, pd.DataFrame | pd.Series) or names is None:
        return
    same_index = isinstance(names, pd.Series) and names.index.equals(rows.index)
    same_names = list(map(str, names)) == list(map(str, rows.index))
    indexes = [one.index for one in (names, rows) if isinstance(one, pd.DataFrame | pd.Series)]
    untouched = all(not has_names(index) and index.is_monotonic_increasing for index in indexes)
    if not (same_index or same_names or untouched):
        raise InputError(
            "In `features`, image_name and the rows are not in one order. Give one data frame, with "
            "image_name as a column."
        )


def _from_arrays(
    arrays: Mapping[str, np.ndarray], source: TableSource
) -> tuple[list[str], np.ndarray, list[str]]:
    if not {"image_name", "features"} <= set(arrays):
        raise InputError(f"{source} needs the arrays image_name and features.")
    names, values = arrays["image_name"], arrays["features"]
    if names.ndim != 1 or names.dtype.kind not in "USiu":
        raise InputError(
            f"In {source}, image_name needs one text for each image. {_ARRAY_HINTS['image_name']}"
        )
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiub" or not len(values) == len(names) > 0:
        raise InputError(
            f"In {source}, features needs a row of numbers for each of the {len(names):,} names, and is "
            f"{values.dtype} of shape {values.shape}."
        )
    values = values.reshape(len(names), -1)
    if "feature_names" not in arrays:
        return _as_texts(names), values, []
    if arrays["feature_names"].shape != values.shape[1:]:
        raise InputError(
            f"In {source}, feature_names does not fit the {values.shape[1]:,} features. "
            f"{_ARRAY_HINTS['feature_names']}"
        )
    return _as_texts(names), values, _as_texts(arrays["feature_names"])


def _as_texts(array: np.ndarray) -> list[str]:
    texts = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array.astype(str)
    return list(np.char.strip(texts).tolist())


def _from_table(
    source: TableSource, name_column: str | None, not_features: Collection[str]
) -> tuple[list[str], np.ndarray, list[str]]:
    try:
        cells = read_named(source, name_column, limits.FEATURE_TABLE_BYTES, keep_numbers=True)
    except NoHeaderError:  # `--column image_name` would be for the table of labels too.
        raise InputError(f"{source} has no column of image names. Call that column image_name.") from None
    vocabulary, describing, columns = Vocabulary(), _NOT_FEATURES.union(not_features), {}
    others = [name for name in cells if not cells[name].equals(cells["image_name"])]
    possible = cells[[name for name in others if column_key(name) not in describing]]
    texts = possible.select_dtypes(exclude="number")
    for name, column in possible.items():
        values = read_numbers(column, source, texts) if name in texts else column.astype(float)
        if is_label_column(name, vocabulary) and (values.isna().all() or _is_yes_or_no(column)):
            continue
        if values.notna().any() and leaks.is_named_as_a_label(name, values.to_numpy()):
            continue
        if values.isna().all():
            raise InputError(f"Column {name} of {source} has no plain numbers. Convert or remove it.")
        columns[name] = values.to_numpy()
    if unused := [name for name in others if name not in columns]:
        logger.info(f"In {source}, these columns are not taken for features: {listing(unused)}.")
    vectors = np.column_stack(list(columns.values())) if columns else np.empty((len(cells), 0))
    return cells["image_name"].tolist(), vectors, list(columns)


def _is_yes_or_no(column: pd.Series) -> bool:
    text = as_text(column)
    return bool(as_binary(text[text != ""]).notna().all())

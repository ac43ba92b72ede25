"""Frames, arrays and pictures in the place of files. They are written out, so that one reader checks both."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from ciffnet_support.errors import InputError
from tfrecords_tools.table import ALIASES, read_table

Result = TypeVar("Result")
Names = Callable[[str, int], list[str]]  # From an argument's name and its array's length, the images' names.


def takes_data(function: Callable[..., Result]) -> Callable[..., Result]:
    """Let a command's function take data wherever it takes a file. docs/reference.md lists the forms."""

    @wraps(function)
    def with_files(*args: Any, **kwargs: Any) -> Result:
        bound = inspect.signature(function).bind(*args, **kwargs)
        given = bound.arguments
        in_memory = [name for name in _WRITERS if name in given and not _is_files(given[name])]
        if not in_memory:
            return function(*args, **kwargs)
        names = partial(_row_names, given)
        with TemporaryDirectory() as scratch:
            try:
                for name in in_memory:
                    given[name] = _WRITERS[name](given[name], Path(scratch, name), names)
                return function(*bound.args, **bound.kwargs)
            except InputError as error:
                # Without its folder, a temporary file has the name of the user's argument.
                raise InputError(str(error).replace(scratch + os.sep, "")) from None

    return with_files


def _row_names(given: Mapping[str, Any], argument: str, count: int) -> list[str]:
    """The images that an array's rows stand for: those of the table among `given`, in its order."""
    table = given.get("test_table" if argument == "submission" else "table")
    if not table and argument in ("images", "features"):
        digits = len(str(count - 1))
        return [str(number).zfill(digits) for number in range(count)]
    if not table:
        raise InputError(f"An array as `{argument}` needs a table, whose rows it follows.")
    columns = given.get("columns") or {}
    name_column = {role: name for role, name in columns.items() if role in ALIASES["image_name"]}
    found = list(read_table(table, None, name_column).rows["image_name"])
    if len(found) != count:
        raise InputError(f"`{argument}` has {count:,} rows, and the table {len(found):,}.")
    return found


def _is_files(value: Any) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return all(one is None or isinstance(one, str | os.PathLike) for one in paths)


def _write_table(value: Any, place: Path, names: Names, argument: str = "") -> Any:
    """Messages name the table as `argument`, which by default is the name of `place`."""
    if _is_files(value):
        return value
    argument = argument or place.name
    if not isinstance(value, pd.DataFrame | pd.Series):
        scores = np.asarray(value)
        if scores.ndim != 1 or argument not in ("predictions", "submission"):
            raise InputError(f"`{argument}` needs a file or a data frame, or for scores one row.")
        value = pd.Series(scores, names(argument, len(scores)))
    frame = value.to_frame("score") if isinstance(value, pd.Series) else value
    path = place.with_name(f"{place.name}.csv")
    _with_index_as_column(frame).to_csv(path, index=False)
    return path


def _with_index_as_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Keep an index that says something: one with a name, or one of text, which is taken for image names."""
    name = frame.index.name
    if name in frame:
        return frame
    if name:
        return frame.reset_index(names=name)
    if pd.api.types.is_numeric_dtype(frame.index):
        return frame
    return frame.reset_index(names="index" if "image_name" in frame else "image_name")


def _write_tables(value: Any, place: Path, names: Names) -> Any:
    """Write one table, a list of them, or a dict of them whose keys name the models."""
    if isinstance(value, list | tuple) and not isinstance(value[0], Real):
        value = {f"{place.name} {n}": one for n, one in enumerate(value, 1)}
    if not isinstance(value, Mapping):
        return _write_table(value, place, names)
    place.mkdir()
    return [_write_table(one, place / _file_name(key), names, place.name) for key, one in value.items()]


def _file_name(name: object) -> str:
    return str(name).replace("/", "_").replace("\\", "_")


def _write_features(value: Any, place: Path, names: Names) -> Any:
    if isinstance(value, pd.DataFrame):
        return _write_table(value, place, names)
    if not isinstance(value, Mapping):
        value = {"image_name": names("features", len(value)), "features": value}
    try:
        arrays: dict[str, Any] = {
            key: np.asarray(one, str if key == "image_name" else None) for key, one in value.items()
        }
    except ValueError:
        raise InputError("`features` is ragged: its rows need one length.") from None
    path = place.with_suffix(".npz")
    np.savez(path, **arrays)
    return path


def _write_images(value: Any, place: Path, names: Names) -> Path:
    if isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim == 3):
        value = [value]
    if not isinstance(value, Mapping):
        value = dict(zip(names("images", len(value)), value, strict=True))
    place.mkdir()
    for name, given in value.items():
        picture = _as_picture(given, name)
        path = place / f"{name}.png"
        if not path.resolve().is_relative_to(place.resolve()):
            raise InputError(f"{name!r} cannot name an image.")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.convert("RGB").save(path, compress_level=1, exif=picture.getexif())
    return place


def _as_picture(given: Any, name: object) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    array = np.asarray(given)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] != 3:
        raise InputError(
            f"The image {name} must be a PIL image, or uint8 of shape (height, width, 3). It is "
            f"{array.dtype} of shape {array.shape}."
        )
    return Image.fromarray(array)


# Tables come first, since arrays take their names from them.
_WRITERS: dict[str, Callable[[Any, Path, Names], Any]] = {
    "table": _write_tables,
    "test_table": _write_table,
    "predictions": _write_tables,
    "submission": _write_tables,
    "features": _write_features,
    "images": _write_images,
}

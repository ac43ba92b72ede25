"""Frames, arrays and pictures in the place of files. They are written out, so that one reader checks both."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import wraps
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
Names = Callable[[str, int], list[str]]


def takes_data(function: Callable[..., Result]) -> Callable[..., Result]:
    """Let a command's function take data wherever it takes a file. docs/reference.md lists the forms."""

    @wraps(function)
    def spooling(*args: Any, **kwargs: Any) -> Result:
        bound = inspect.signature(function).bind(*args, **kwargs)
        given = bound.arguments
        in_memory = [name for name in _WRITERS if name in given and not _is_files(given[name])]
        if not in_memory:
            return function(*args, **kwargs)

        def names(argument: str, count: int) -> list[str]:
            """An array's rows are those of the table, in its order."""
            table = given.get("test_table" if argument == "submission" else "table")
            if not table and argument in ("images", "features"):
                return [str(n).zfill(len(str(count - 1))) for n in range(count)]
            if not table:
                raise InputError(f"An array as `{argument}` needs a table, whose rows it follows.")
            columns = {k: v for k, v in (given.get("columns") or {}).items() if k in ALIASES["image_name"]}
            found = read_table(table, None, columns).rows["image_name"].tolist()
            if len(found) != count:
                raise InputError(f"`{argument}` has {count:,} rows, and the table {len(found):,}.")
            return list(found)

        with TemporaryDirectory() as scratch:
            try:
                for name in in_memory:
                    given[name] = _WRITERS[name](given[name], Path(scratch, name), names)
                return function(*bound.args, **bound.kwargs)
            except InputError as error:
                raise InputError(str(error).replace(scratch + os.sep, "")) from None

    return spooling


def _is_files(value: Any) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return all(one is None or isinstance(one, str | os.PathLike) for one in paths)


def _write_table(value: Any, place: Path, names: Names, argument: str = "") -> Any:
    if _is_files(value):
        return value
    if not isinstance(value, pd.DataFrame | pd.Series):
        value = np.asarray(value)
        if value.ndim != 1 or (argument or place.name) not in ("predictions", "submission"):
            raise InputError(
                f"`{argument or place.name}` needs a file or a data frame, or for scores one row."
            )
        value = pd.Series(value, names(argument or place.name, len(value)))
    frame = value.to_frame("score") if isinstance(value, pd.Series) else value
    if frame.index.name not in frame and (frame.index.name or not pd.api.types.is_numeric_dtype(frame.index)):
        frame = frame.reset_index(
            names=frame.index.name or ("image_name" if "image_name" not in frame else "index")
        )
    frame.to_csv(path := place.with_name(f"{place.name}.csv"), index=False)
    return path


def _write_tables(value: Any, place: Path, names: Names) -> Any:
    """One, a list, or a dict whose keys name the models."""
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
    np.savez(path := place.with_suffix(".npz"), **arrays)
    return path


def _write_images(value: Any, place: Path, names: Names) -> Path:
    if isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim == 3):
        value = [value]
    if not isinstance(value, Mapping):
        value = dict(zip(names("images", len(value)), value, strict=True))
    place.mkdir()
    for name, picture in value.items():
        if not isinstance(picture, Image.Image):
            array = np.asarray(picture)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[-1] != 3:
                raise InputError(
                    f"The image {name} must be a PIL image, or uint8 of shape (height, width, 3). It is "
                    f"{array.dtype} of shape {array.shape}."
                )
            picture = Image.fromarray(array)
        path = place / f"{name}.png"
        if not path.resolve().is_relative_to(place.resolve()):
            raise InputError(f"{name!r} cannot name an image.")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.convert("RGB").save(path, compress_level=1, exif=picture.getexif())
    return place


# Tables come first, since arrays take their names from them.
_WRITERS: dict[str, Callable[[Any, Path, Names], Any]] = {
    "table": _write_tables,
    "test_table": _write_table,
    "predictions": _write_tables,
    "submission": _write_tables,
    "features": _write_features,
    "images": _write_images,
}

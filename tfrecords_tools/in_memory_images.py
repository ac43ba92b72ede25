"""Writing pictures that are in memory, or lists of image files, as a folder of images."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from tfrecords_tools import pixels
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools.in_memory_names import RowNames, has_names, is_path
from tfrecords_tools.names import FORMATS, image_key
from tfrecords_tools.table import one_patient


def write_images(value: Any, place: Path, names: RowNames) -> Path:
    place.mkdir()
    if files := listed_files(value):
        # Each keeps its folders, so that a table's names find it just as they would where it lies.
        for file in files:
            _link(file, place / _visible(file))
        return place
    pairs = _named(value, names)
    _refuse_repeats([name for name, _ in pairs])
    for name, given in pairs:
        relative = PurePosixPath(name.replace("\\", "/"))
        if not relative.name or relative.is_absolute() or any(part[0] == "." for part in relative.parts):
            raise InputError(f"{name!r} cannot name an image. Give one that starts with a letter or a digit.")
        if is_path(given):
            _link(Path(given), place / f"{relative}{Path(given).suffix}")
        else:
            path = place / f"{relative}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            _as_picture(given, name).save(path, compress_level=1)
    return place


def listed_files(value: Any) -> list[Path]:
    """The files of a plain list of paths, which are matched to a table by name. Other values have none."""
    is_named = isinstance(value, Mapping) or (isinstance(value, pd.Series) and has_names(value.index))
    if is_named or isinstance(value, str | pd.DataFrame) or not isinstance(value, Collection):
        return []
    if getattr(value, "ndim", 1) != 1 or not any(map(is_path, value)):
        return []
    if not all(map(is_path, value)):
        raise InputError("`images` mixes paths with other things. Give one kind, or a dict by name.")
    if not all(map(os.fspath, value)):
        raise InputError("`images` has an empty path. Remove it.")
    files = pd.Index([Path(os.path.abspath(path)) for path in value])  # noqa: PTH100 (links keep their names)
    if files.has_duplicates:
        raise InputError(f"`images` repeats {listing(files[files.duplicated()])}. Give each once.")
    return list(files)


def table_of(files: list[Path]) -> pd.DataFrame:
    """The files as one patient's, in their order: named by their stems, or by paths where stems are alike."""
    paths = [_visible(file) for file in files]
    alike = pd.Index([image_key(path.stem) for path in paths]).duplicated(keep=False)
    names = [path.as_posix() if twin else path.stem for path, twin in zip(paths, alike, strict=True)]
    return one_patient(names).rows[["image_name", "patient_id"]]


def _visible(file: Path) -> Path:
    """The path without its root, and without the dots that would hide it from a search for images."""
    return Path(*(part.lstrip(".") for part in file.parts[1:]))


def _link(file: Path, link: Path) -> None:
    if not file.is_file() or file.suffix.lower() not in FORMATS:
        fault = "is not an image file" if file.exists() else "does not exist"
        raise InputError(f"`images` lists {file}, which {fault}. Give image files, or one folder's path.")
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        link.symlink_to(file.resolve())
    except FileExistsError:
        raise InputError(
            f"`images` has two files that would both be called {link.name}. Rename one."
        ) from None
    except OSError:  # Windows allows links only to some users.
        shutil.copyfile(file, link)


def _named(value: Any, names: RowNames) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(name), one) for name, one in value.items()]
    if isinstance(value, pd.Series):
        return list(zip(names.of_index("images", value.index), value, strict=True))
    if isinstance(value, pd.DataFrame):
        raise InputError("`images` cannot be a data frame. Give its column of paths or pictures.")
    if not hasattr(value, "__len__") or len(getattr(value, "shape", (0,))) in (0, 2, 3):
        value = [value]
    return list(zip(names.by_position("images", len(value)), value, strict=True))


def _refuse_repeats(names: list[str]) -> None:
    repeated = pd.Index(map(image_key, names)).duplicated(keep=False)
    if repeated.any():
        raise InputError(
            f"`images` has repeated names: {listing(pd.Index(names)[repeated])}. Give each once."
        )


def _as_picture(given: Any, name: str) -> Image.Image:
    try:
        if isinstance(given, Image.Image):
            return pixels.eight_bit_rgb(given)
        return pixels.from_array(np.asarray(given))
    except (ValueError, OSError) as error:
        raise InputError(f"The image {name} of `images` cannot be used: {error}.") from None

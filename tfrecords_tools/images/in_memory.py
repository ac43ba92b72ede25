"""Images that are given in Python: PIL images, arrays, or lists of paths."""

import io
import os
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from tfrecords_tools._support.arguments import is_path
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import PathLike
from tfrecords_tools.images import pixels
from tfrecords_tools.images.sources import ImageFile, loose_file
from tfrecords_tools.names import FORMATS, image_key
from tfrecords_tools.tables.frames import RowNames, has_names

Images = PathLike | np.ndarray | Image.Image | Collection[Any]


def as_files(images: Any, row_names: RowNames) -> list[ImageFile]:
    """List images as `open_source` lists a folder's.

    Args:
        images: One image, or an array, list, series or dict of images or of their paths.
        row_names: Gives names to the images that have none.

    Returns:
        A file for each, in their order.
    """
    images = list(images) if isinstance(images, Iterator) else images
    if isinstance(images, pd.DataFrame):
        raise InputError("`images` cannot be a data frame. Give its column of paths or images.")
    if isinstance(images, Mapping):
        names, images = list(map(str, images)), list(images.values())
    elif _is_list_of_paths(images):
        return _listed_files(images)
    elif isinstance(images, pd.Series):
        names = row_names.of_index("images", images.index)
    else:
        if not hasattr(images, "__len__") or len(getattr(images, "shape", (0,))) in (0, 2, 3):
            images = [images]
        names = row_names.by_position("images", len(images))
    if (repeated := pd.Index(map(image_key, names)).duplicated(keep=False)).any():
        raise InputError(
            f"`images` has repeated names: {listing(pd.Index(names)[repeated])}. Give each once."
        )
    return [_named_file(name.replace("\\", "/"), one) for name, one in zip(names, images, strict=True)]


def _is_list_of_paths(images: Any) -> bool:
    if isinstance(images, pd.Series) and has_names(images.index):
        return False
    return isinstance(images, Collection) and getattr(images, "ndim", 1) == 1 and any(map(is_path, images))


def _listed_files(paths: Collection[Any]) -> list[ImageFile]:
    """Each keeps its folders, so that a table's names find it just as they would where it lies."""
    if not all(map(is_path, paths)):
        raise InputError("`images` mixes paths with other things. Give one kind, or a dict by name.")
    if not all(map(os.fspath, paths)):
        raise InputError("`images` has an empty path. Remove it.")
    files = pd.Index([Path(os.path.abspath(path)) for path in paths])  # noqa: PTH100 (links keep their names)
    if files.has_duplicates:
        raise InputError(f"`images` repeats {listing(files[files.duplicated()])}. Give each once.")
    return [_on_disk(file) for file in files]


def _on_disk(file: Path) -> ImageFile:
    if not file.is_file() or file.suffix.lower() not in FORMATS:
        fault = "is not an image file" if file.exists() else "does not exist"
        raise InputError(f"`images` lists {file}, which {fault}. Give image files, or one folder's path.")
    return loose_file(file, Path(file.anchor))


def _named_file(name: str, given: Any) -> ImageFile:
    if not PurePosixPath(name).name:
        raise InputError(f"{name!r} cannot name an image. Give one that has a letter or a digit.")
    if is_path(given):
        return _on_disk(Path(given))._replace(path=PurePosixPath(name + Path(given).suffix))

    def as_rgb() -> Image.Image:
        if isinstance(given, Image.Image):
            return pixels.eight_bit_rgb(given)
        return pixels.from_array(np.asarray(given))

    def as_png() -> bytes:
        buffer = io.BytesIO()
        as_rgb().save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()

    try:
        samples = as_rgb().tobytes()
    except (ValueError, OSError) as error:
        raise InputError(f"The image {name} of `images` cannot be used: {error}.") from None
    return ImageFile(PurePosixPath(f"{name}.png"), len(samples), zlib.crc32(samples), as_png)

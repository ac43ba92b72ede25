"""Where images come from: nested folders, a zip file, or Kaggle's TFRecords.

Names from a table are only ever looked up among the files found here, so none can reach elsewhere.
"""

import os
import threading
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ciffnet_support.errors import InputError, listing
from ciffnet_support.quiet_tensorflow import start_tensorflow
from tfrecords_tools.example import RECORD_HEAD, RECORD_TAIL
from tfrecords_tools.table import image_key

# Where one image is there in several formats, as in Kaggle's download, the earlier format wins.
_FORMATS = (".jpg", ".jpeg", ".png", ".bmp", ".dcm", ".dicom")
_TFRECORDS = (".tfrec", ".tfrecord", ".tfrecords")


class ImageFile(NamedTuple):
    path: PurePosixPath  # within the source
    size: int
    stamp: int  # changes when the file does
    read: Callable[[], bytes]


@contextmanager
def open_source(source: Path) -> Iterator[list[ImageFile]]:
    """List the images in a folder, zip file or TFRecord file, ignoring hidden files and other litter."""
    if not source.exists():
        raise InputError(f"--images: {source} does not exist.")
    if source.is_dir():
        files = sorted(_walk(source))
        images = [_loose(file, source) for file in files if file.suffix.lower() in _FORMATS]
        shards = [file for file in files if file.suffix.lower() in _TFRECORDS]
        yield images or [image for shard in shards for image in _kaggle_records(shard)]
    elif source.suffix.lower() in _TFRECORDS:
        yield list(_kaggle_records(source))
    elif zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            turn = threading.Lock()

            def read(member: zipfile.ZipInfo) -> bytes:
                # In some Pythons, such as 3.12.3, threads move each other's place in it (cpython#127847).
                with turn:
                    return archive.read(member)

            members = [(PurePosixPath(member.filename), member) for member in archive.infolist()]
            yield [
                ImageFile(path, member.file_size, member.CRC, partial(read, member))
                for path, member in members
                if path.suffix.lower() in _FORMATS and not any(map(_is_litter, path.parts))
            ]
    else:
        raise InputError(f"--images: {source} is not a folder, a complete zip file or a TFRecord file.")


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(root: Path) -> Iterator[Path]:
    seen = {root.resolve()}
    for folder, children, files in os.walk(root, followlinks=True):
        fresh = {Path(folder, child).resolve(): child for child in children if not _is_litter(child)}
        children[:] = [child for target, child in fresh.items() if target not in seen]
        seen.update(fresh)
        yield from (file for name in files if not _is_litter(name) and (file := Path(folder, name)).is_file())


def _loose(file: Path, root: Path) -> ImageFile:
    status = file.stat()
    path = PurePosixPath(file.relative_to(root).as_posix())
    return ImageFile(path, status.st_size, status.st_mtime_ns, file.read_bytes)


def read_span(file: Path, offset: int, length: int) -> bytes:
    with file.open("rb") as handle:
        handle.seek(offset)
        return handle.read(length)


def _kaggle_records(shard: Path) -> Iterator[ImageFile]:
    """Note where each image lies in the shard, so that no more than one is in memory."""
    start_tensorflow()
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    position, stamp = 0, shard.stat().st_mtime_ns
    try:
        for payload in tf.data.TFRecordDataset(str(shard)).as_numpy_iterator():
            features = tf.train.Example.FromString(payload).features.feature
            images, names = features["image"].bytes_list.value, features["image_name"].bytes_list.value
            if not images or len(images) != len(names):
                raise InputError(f"{shard} needs the features `image` and `image_name` in each record.")
            for image, name in zip(images, names, strict=True):
                read = partial(read_span, shard, position + RECORD_HEAD + payload.find(image), len(image))
                stem = name.decode().removesuffix(".jpg")
                yield ImageFile(PurePosixPath(shard.name, f"{stem}.jpg"), len(image), stamp, read)
            position += RECORD_HEAD + len(payload) + RECORD_TAIL
    except (tf.errors.DataLossError, DecodeError):
        raise InputError(f"{shard} is damaged after byte {position}, or is not a TFRecord file.") from None


def match(names: Sequence[str], files: Sequence[ImageFile]) -> list[ImageFile | None]:
    """Find the file of each name, or None. A name may carry folders, to tell namesakes apart."""
    outside = [
        name
        for name in names
        if ".." in name.replace("\\", "/").split("/") or name[0] in "/\\" or name[1:3] in (":\\", ":/")
    ]
    if outside:
        raise InputError(f"Image names may not point outside --images: {listing(outside)}.")
    by_stem = defaultdict(list)
    for file in files:
        by_stem[image_key(file.path.name)].append(file)
    found: list[ImageFile | None] = []
    for name in names:
        key = image_key(name)
        fits = [
            file
            for file in by_stem.get(key.rpartition("/")[2], [])
            if f"/{image_key(str(file.path))}".endswith(f"/{key}")
        ]
        fits.sort(key=partial(_preference, name))
        if len(fits) > 1 and _preference(name, fits[0]) == _preference(name, fits[1]):
            raise InputError(
                f"The image {name} could be {fits[0].path} or {fits[1].path}. Point --images at one "
                "folder, or put the folder in the table's names."
            )
        found.append(fits[0] if fits else None)
    return found


def _preference(name: str, file: ImageFile) -> tuple[bool, int]:
    spelled = PurePosixPath(name.replace("\\", "/")).name
    return spelled not in (file.path.name, file.path.stem), _FORMATS.index(file.path.suffix.lower())

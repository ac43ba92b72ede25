"""Finding a user's images in a collection: nested folders, a zip file, or Kaggle's TFRecords or HDF5 files.

Names from a table are only ever looked up among the files found here, so none can reach elsewhere.
"""

import os
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tfrecords_tools import limits
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import read_span
from tfrecords_tools.names import FORMATS, READ_FORMATS, endings, image_key, pair_names
from tfrecords_tools.records.example import RECORD_HEAD, RECORD_TAIL, DamagedRecord, bytes_features, payloads

_TFRECORDS = (".tfrec", ".tfrecord", ".tfrecords")
_HDF5 = (".hdf5", ".h5")
_ENCODED = {(0, "S"), (0, "V"), (0, "O"), (1, "u")}  # the ranks and kinds of HDF5 datasets that hold bytes


class ImageFile(NamedTuple):
    path: PurePosixPath  # within the collection
    size: int
    stamp: int  # changes when the file does
    read: Callable[[], bytes]


@contextmanager
def open_source(collection: Path, flag: str = "--images") -> Iterator[list[ImageFile]]:
    """List the images in a folder, or a zip, TFRecord or HDF5 file, without hidden files and litter."""
    if not collection.exists():
        raise InputError(f"{flag}: {collection} does not exist.")
    if collection.is_dir():
        opening = _files(sorted(_walk(collection)), collection)
    elif collection.suffix.lower() in _TFRECORDS + _HDF5:
        opening = _files([collection], collection)
    elif zipfile.is_zipfile(collection):
        opening = _zip(collection)
    else:
        raise InputError(f"{flag}: {collection} is not a folder, or a complete zip, TFRecord or HDF5 file.")
    with opening as images:
        yield images


@contextmanager
def _files(files: Sequence[Path], root: Path) -> Iterator[list[ImageFile]]:
    """The images among `files`. If none is in a format that we read, look in TFRecords, or else in HDF5."""
    images = [loose_file(file, root) for file in files if file.suffix.lower() in FORMATS]
    shards = [file for file in files if file.suffix.lower() in _TFRECORDS]
    stores = [file for file in files if file.suffix.lower() in _HDF5]
    if any(image.path.suffix.lower() in READ_FORMATS for image in images):
        yield images
    elif shards:
        for shard in shards:
            images += _kaggle_records(shard)
        yield images
    else:
        with ExitStack() as opened:
            for store in stores:
                images += opened.enter_context(_hdf5(store))
            yield images


@contextmanager
def _zip(file: Path) -> Iterator[list[ImageFile]]:
    with zipfile.ZipFile(file) as archive:
        turn = threading.Lock()

        def read(member: zipfile.ZipInfo) -> bytes:
            # In some Pythons, such as 3.12.3, threads move each other's place in the file (cpython#127847).
            with turn:
                return archive.read(member)

        images = []
        for member in archive.infolist():
            path = PurePosixPath(member.filename)
            if path.suffix.lower() in FORMATS and not any(map(_is_litter, path.parts)):
                images.append(ImageFile(path, member.file_size, member.CRC, partial(read, member)))
        yield images


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(root: Path) -> Iterator[Path]:
    """The files under `root`. Links are followed, but no folder is entered twice."""
    seen = {root.resolve()}
    for folder, children, files in os.walk(root, followlinks=True):
        fresh = {Path(folder, child).resolve(): child for child in children if not _is_litter(child)}
        children[:] = [child for real, child in fresh.items() if real not in seen]
        seen.update(fresh)
        for name in files:
            file = Path(folder, name)
            if not _is_litter(name) and file.is_file():
                yield file


def loose_file(file: Path, root: Path) -> ImageFile:
    status = file.stat()
    path = PurePosixPath(os.fsencode(file.relative_to(root).as_posix()).decode(errors="replace"))
    return ImageFile(path, status.st_size, status.st_mtime_ns, file.read_bytes)


def encoding_hint(files: Sequence[ImageFile]) -> str:
    """A sentence that names the files whose names could not be decoded, or nothing if there are none."""
    paths = [file.path for file in files if "\N{REPLACEMENT CHARACTER}" in str(file.path)]
    return f"Rename these files, whose names are not UTF-8: {listing(paths)}. " if paths else ""


def _kaggle_records(shard: Path) -> Iterator[ImageFile]:
    """Note where each image lies in the shard, so that no more than one is in memory."""
    position = 0
    stamp = shard.stat().st_mtime_ns
    try:
        for payload in payloads(shard):
            features = bytes_features(payload)
            images, names = features.get(b"image", []), features.get(b"image_name", [])
            if not images or len(images) != len(names):
                raise InputError(f"{shard} needs the features `image` and `image_name` in each record.")
            for image, name in zip(images, names, strict=True):
                read = partial(read_span, shard, position + RECORD_HEAD + payload.index(image), len(image))
                stem = name.decode(errors="replace").removesuffix(".jpg")
                yield ImageFile(PurePosixPath(shard.name, f"{stem}.jpg"), len(image), stamp, read)
            position += RECORD_HEAD + len(payload) + RECORD_TAIL
    except DamagedRecord:
        raise InputError(f"{shard} is damaged after byte {position}, or is not a TFRecord file.") from None


@contextmanager
def _hdf5(store: Path) -> Iterator[list[ImageFile]]:
    """Open a file like ISIC 2024's, in which a dataset named after each image holds its file's bytes."""
    import h5py  # type: ignore[import-untyped]

    images = []
    stamp = store.stat().st_mtime_ns

    def read(name: str) -> bytes:
        dataset = opened[name]
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"its bytes lie outside {store.name}")
        return bytes(dataset[()])

    def add(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and (item.ndim, item.dtype.kind) in _ENCODED:
            path = PurePosixPath(store.name, name if name.lower().endswith(FORMATS) else f"{name}.jpg")
            images.append(ImageFile(path, item.nbytes, stamp, partial(read, name)))

    with ExitStack() as held:
        try:
            opened = held.enter_context(h5py.File(store, "r", locking=False))
            opened.visititems(add)  # This follows no links to other files.
        except (OSError, RuntimeError, KeyError) as error:
            raise InputError(f"{store} is damaged, or is not an HDF5 file: {error}") from None
        if not images:
            raise InputError(f"{store} needs a dataset for each image, which holds the bytes of its file.")
        yield images


def match(
    names: Sequence[str],
    files: Sequence[ImageFile],
    flag: str = "--images",
    called: Sequence[str] | None = None,
) -> list[ImageFile | None]:
    """Find the file of each name, or None. `called` has the files' names, if those are not their paths."""
    paths = [str(file.path) for file in files]
    places = pair_names(
        names,
        called or paths,
        flag,
        cure=f"Give {flag} only one of them, or put the folder in the table's names.",
        same_content=lambda one, other: identical(files[one], files[other]),
        are_files=True,
        shown=paths,
    )
    return [None if place is None else files[place] for place in places]


def outside_hint(missing: Sequence[str]) -> str:
    """A sentence for names that look like paths to other places, or nothing if none does."""
    if not any(map(_points_outside, missing)):
        return ""
    return "Names may not point outside --images: they are only looked up among its files. "


def _points_outside(name: str) -> bool:
    path = name.replace("\\", "/")
    has_drive = path[1:3] == ":/"
    return path[0] == "/" or has_drive or ".." in path.split("/")


def unnamed(names: Sequence[str], files: Sequence[ImageFile]) -> list[ImageFile]:
    """The files that no name fits, whichever of the two has more folders."""
    keys = set(map(image_key, names))
    shortened = {ending for key in keys for ending in endings(key)}
    file_keys = (image_key(str(file.path)) for file in files)
    return [
        file
        for file, key in zip(files, file_keys, strict=True)
        if key not in shortened and keys.isdisjoint(endings(key))
    ]


def identical(one: ImageFile, other: ImageFile) -> bool:
    try:
        return one.size == other.size <= limits.IMAGE_BYTES and one.read() == other.read()
    except Exception as error:  # Archives raise all kinds.
        raise InputError(f"{one.path} or {other.path} cannot be read: {error}") from None

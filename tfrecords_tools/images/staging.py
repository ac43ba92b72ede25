"""Converting files on all cores, into a work folder that outlives an interruption.

The converted files are stored in pieces. A piece is one file with the bytes of a few hundred, and is named
by a digest of those files and the settings. A JSON file beside it, written last, says where each lies.
A piece of images also has a file of their signatures.
"""

import json
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import cpu_count
from PIL import Image
from threadpoolctl import threadpool_limits

from tfrecords_tools import limits
from tfrecords_tools._support.errors import counted
from tfrecords_tools._support.files import atomic_write, write_json
from tfrecords_tools._support.messages import logger
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.images import pixels
from tfrecords_tools.images.sources import ImageFile
from tfrecords_tools.links import signatures
from tfrecords_tools.names import UNREAD_FORMATS
from tfrecords_tools.records.schema import FORMAT_VERSION, content_hash

IMAGES_PER_PIECE = 256
# These keep memory from growing with the number of cores.
_MOST_THREADS = 32
_MOST_SPARE_BLOCKS = 16  # Each of Pillow's blocks is up to 16 MiB.


class Budget:
    """A number of bytes that threads reserve in turn. A request for more than all of them runs alone."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._turn = threading.Lock()  # Small requests cannot overtake a large one that is waiting.
        self._released = threading.Condition()

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        """Wait until `amount` is free, and hold it. A thread must not reserve twice from one budget."""
        amount = min(amount, self._total)
        with self._turn, self._released:
            self._released.wait_for(lambda: self._free >= amount)
            self._free -= amount
        try:
            yield
        finally:
            with self._released:
                self._free += amount
                self._released.notify()


_FILES = Budget(256 << 20)
_DECODING = Budget(1536 << 20)


class Converted(NamedTuple):
    """The bytes to store for a file, or the `fault` that stopped its conversion."""

    data: bytes = b""
    source_hash: str = ""  # of the user's file, where equal files mean that images are duplicates
    fault: str = ""
    original_side: int = 0  # an image's shorter side before resizing
    thumbnail: np.ndarray | None = None  # from which its signature is made


class Staged(NamedTuple):
    """Where a converted file lies in the work folder."""

    piece: str
    offset: int
    length: int
    source_hash: str
    stored_hash: str
    fault: str
    original_side: int = 0


def describe(files: Sequence[ImageFile | None]) -> list[tuple[str, int, int] | None]:
    """What changes when any of these files does."""
    return [(str(file.path), file.size, file.stamp) if file else None for file in files]


def stage(files: Sequence[ImageFile], size: int, geometry: pixels.Geometry, folder: Path) -> list[Staged]:
    """Resize every file, reusing the pieces in `folder` that hold the same files and settings."""
    resize = partial(_convert, size=size, geometry=geometry)
    return stage_with(resize, (size, geometry), files, folder, "Resizing")


def stage_with(
    convert: Callable[[ImageFile], Converted],
    settings: tuple[object, ...],
    files: Sequence[ImageFile],
    folder: Path,
    title: str,
) -> list[Staged]:
    """Convert every file. `settings` are all else that the result depends on, and `title` names the work."""
    staged: list[Staged] = []
    reused = 0
    with (
        _threads() as pool,
        threadpool_limits(1, "blas"),
        progress(title, len(files)) as advance,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit applies.
        for start in range(0, len(files), IMAGES_PER_PIECE):
            part = files[start : start + IMAGES_PER_PIECE]
            piece = folder / content_hash(repr((FORMAT_VERSION, describe(part), *settings)).encode())
            entries = _finished_entries(piece)
            if entries is None:
                entries = _write_piece(piece, pool.map(convert, part), advance)
            else:
                reused += len(part)
                advance(len(part))
            staged += entries
    if reused:
        logger.info(f"Reused {counted(reused, 'image')} that an earlier attempt had finished.")
    return staged


@contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """Threads use all cores here, since Pillow and hashlib release the GIL."""
    pool = ThreadPoolExecutor(min(cpu_count(), _MOST_THREADS))
    blocks_before = Image.core.get_blocks_max()
    # With spare blocks, Pillow reuses one image's memory for the next.
    Image.core.set_blocks_max(min(4 * cpu_count(), _MOST_SPARE_BLOCKS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        Image.core.set_blocks_max(blocks_before)


def _finished_entries(piece: Path) -> list[Staged] | None:
    """The entries of a piece that an earlier attempt wrote. One with a fault is tried again."""
    listed = piece.with_suffix(".json")
    if not listed.exists():
        return None
    entries = [Staged(*entry) for entry in json.loads(listed.read_bytes())]
    return None if any(entry.fault for entry in entries) else entries


def _write_piece(piece: Path, files: Iterable[Converted], advance: Callable[[int], None]) -> list[Staged]:
    entries, thumbnails = [], []
    with atomic_write(piece) as draft, draft.open("wb") as handle:
        for data, source_hash, fault, original_side, thumbnail in files:
            place = piece.name, handle.tell(), len(data)
            entries.append(Staged(*place, source_hash, content_hash(data), fault, original_side))
            if thumbnail is not None:
                thumbnails.append(thumbnail)
            handle.write(data)
            advance(1)
    if thumbnails:
        with atomic_write(piece.with_suffix(".npy")) as draft:
            np.save(draft, signatures.describe(np.array(thumbnails)))
    write_json(piece.with_suffix(".json"), entries)
    return entries


def signatures_of(pieces: Iterable[str], folder: Path) -> np.ndarray:
    """Read back the signatures of staged images.

    Args:
        pieces: The piece of each image that had no fault, in the order in which they were staged.
        folder: The work folder.

    Returns:
        One signature for each of those images.
    """
    return np.concatenate([np.load(folder / f"{piece}.npy") for piece in dict.fromkeys(pieces)])


@contextmanager
def decoding() -> Iterator[pixels.Reserve]:
    """Memory that a decoder reserves is held until the block ends."""
    with ExitStack() as held:
        yield lambda amount: held.enter_context(_DECODING.reserve(amount))


def _convert(file: ImageFile, size: int, geometry: pixels.Geometry) -> Converted:
    if file.path.suffix.lower() in UNREAD_FORMATS:
        return Converted(fault=f"{file.path.suffix} files are not read; convert it to JPEG or PNG")
    try:
        check_file_size(file)
        with _FILES.reserve(file.size), decoding() as reserve:
            data = file.read()
            square = pixels.square(data, size, geometry, reserve)
            detailed = square if size >= signatures.SIDE else pixels.square(data, signatures.SIDE, geometry)
            side, thumbnail = pixels.shorter_side(data), signatures.thumbnail(detailed)
            return Converted(pixels.encode(square), content_hash(data), "", side, thumbnail)
    except Exception as error:  # Decoders raise all kinds, and each is reported under its file's name.
        return Converted(fault=str(error) or type(error).__name__)


def check_file_size(file: ImageFile) -> None:
    if file.size > limits.IMAGE_BYTES:
        raise ValueError(f"over the limit of {limits.IMAGE_BYTES >> 20} MiB for a file")

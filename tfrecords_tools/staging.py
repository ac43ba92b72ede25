"""Converting files on all cores, into a work folder that outlives an interruption.

The converted files are stored in pieces. A piece is one file with the bytes of a few hundred, and is named
by a digest of those files and the settings. A JSON file beside it, written last, says where each lies.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from joblib import cpu_count
from PIL import Image

from ciffnet_support.atomic import atomic_write, write_json
from ciffnet_support.errors import counted
from ciffnet_support.terminal import note, progress
from tfrecords_tools import limits, pixels
from tfrecords_tools.budget import Budget
from tfrecords_tools.names import UNREAD_FORMATS
from tfrecords_tools.schema import content_hash
from tfrecords_tools.sources import ImageFile

IMAGES_PER_PIECE = 256
# These keep memory from growing with the number of cores.
_MOST_THREADS = 32
_MOST_SPARE_BLOCKS = 16  # Each of Pillow's blocks is up to 16 MiB.
_FILES = Budget(256 << 20)
_DECODING = Budget(1536 << 20)


class Converted(NamedTuple):
    """The bytes to store for a file, or the `fault` that stopped its conversion."""

    data: bytes = b""
    source_hash: str = ""  # of the user's file, where equal files mean that images are duplicates
    fault: str = ""
    original_side: int = 0  # a picture's shorter side before resizing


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
    with _threads() as pool, progress(title, len(files)) as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our own limit applies.
        for start in range(0, len(files), IMAGES_PER_PIECE):
            part = files[start : start + IMAGES_PER_PIECE]
            piece = folder / content_hash(repr((describe(part), *settings)).encode())
            entries = _finished_entries(piece)
            if entries is None:
                entries = _write_piece(piece, pool.map(convert, part), advance)
            else:
                reused += len(part)
                advance(len(part))
            staged += entries
    if reused:
        note(f"Reused {counted(reused, 'image')} that an earlier attempt had finished.")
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
    entries = []
    with atomic_write(piece) as draft, draft.open("wb") as handle:
        for data, source_hash, fault, original_side in files:
            place = piece.name, handle.tell(), len(data)
            entries.append(Staged(*place, source_hash, content_hash(data), fault, original_side))
            handle.write(data)
            advance(1)
    write_json(piece.with_suffix(".json"), entries)
    return entries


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
            jpeg = pixels.encode(pixels.square(data, size, geometry, reserve))
            return Converted(jpeg, content_hash(data), original_side=pixels.shorter_side(data))
    except Exception as error:  # Decoders raise all kinds, and each is reported under its file's name.
        return Converted(fault=str(error) or type(error).__name__)


def check_file_size(file: ImageFile) -> None:
    if file.size > limits.IMAGE_BYTES:
        raise ValueError(f"over the limit of {limits.IMAGE_BYTES >> 20} MiB for a file")

"""Converting files on all cores, into work shards that outlive an interruption."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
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


class Staged(NamedTuple):
    """One resized image in a work shard, or the `fault` that stopped it."""

    piece: str
    offset: int
    length: int
    source_hash: str
    jpeg_hash: str
    fault: str


def describe(files: Sequence[ImageFile | None]) -> list[tuple[str, int, int] | None]:
    """What changes when any of these files does."""
    return [file and (str(file.path), file.size, file.stamp) for file in files]


def stage(files: Sequence[ImageFile], size: int, geometry: pixels.Geometry, folder: Path) -> list[Staged]:
    """Resize every file, reusing the work shards in `folder` that hold the same files and settings."""
    resize = partial(_convert, size=size, geometry=geometry)
    return stage_with(resize, (size, geometry), files, folder, "Resizing")


def stage_with(
    convert: Callable[[ImageFile], tuple[bytes, str, str]],
    settings: tuple[object, ...],
    files: Sequence[ImageFile],
    folder: Path,
    label: str,
) -> list[Staged]:
    """`convert` gives the bytes to store, the hash of their source, and any fault."""
    staged: list[Staged] = []
    kept = 0
    # Threads are enough: Pillow and hashlib release the GIL.
    pool = ThreadPoolExecutor(min(cpu_count(), _MOST_THREADS))
    blocks = Image.core.get_blocks_max()
    Image.core.set_blocks_max(min(4 * cpu_count(), _MOST_SPARE_BLOCKS))  # Pillow then reuses images' memory
    try:
        with progress(label, len(files)) as advance, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit applies
            for start in range(0, len(files), IMAGES_PER_PIECE):
                part = files[start : start + IMAGES_PER_PIECE]
                piece = content_hash(repr((describe(part), *settings)).encode())
                contents = folder / f"{piece}.json"
                if contents.exists():
                    entries = [Staged(*entry) for entry in json.loads(contents.read_bytes())]
                    if not any(entry.fault for entry in entries):
                        staged += entries
                        kept += len(part)
                        advance(len(part))
                        continue
                entries = []
                with atomic_write(folder / piece) as draft, draft.open("wb") as handle:
                    for jpeg, source, fault in pool.map(convert, part):
                        entries.append(
                            Staged(piece, handle.tell(), len(jpeg), source, content_hash(jpeg), fault)
                        )
                        handle.write(jpeg)
                        advance(1)
                write_json(contents, entries)
                staged += entries
    finally:
        pool.shutdown(cancel_futures=True)
        Image.core.set_blocks_max(blocks)
    if kept:
        note(f"Reused {counted(kept, 'image')} that an earlier attempt had finished.")
    return staged


@contextmanager
def decoding() -> Iterator[pixels.Reserve]:
    """Memory that a decoder reserves is held until the block ends."""
    with ExitStack() as held:
        yield lambda amount: held.enter_context(_DECODING.reserve(amount))


def _convert(file: ImageFile, size: int, geometry: pixels.Geometry) -> tuple[bytes, str, str]:
    if file.path.suffix.lower() in UNREAD_FORMATS:
        return b"", "", f"{file.path.suffix} files are not read; convert it to JPEG or PNG"
    if file.size > limits.IMAGE_BYTES:
        return b"", "", f"over the limit of {limits.IMAGE_BYTES >> 20} MiB for a file"
    try:
        with _FILES.reserve(file.size), decoding() as reserve:
            data = file.read()
            return pixels.encode(pixels.square(data, size, geometry, reserve)), content_hash(data), ""
    except Exception as error:  # decoders raise all kinds; each is reported under its file's name
        return b"", "", str(error) or type(error).__name__

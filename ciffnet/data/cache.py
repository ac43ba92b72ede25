"""Augmented views of each image, encoded once by whatever is frozen and kept on disk."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from ciffnet.config import AUGMENTATIONS, Config
from ciffnet.data.augmentation import PLAIN
from ciffnet.data.sampling import random_views
from ciffnet.data.siblings import BLACK
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.files import atomic_write, remove_drafts
from tfrecords_tools._support.messages import logger
from tfrecords_tools.records.schema import content_hash

_VERSION = 2
_BLACK_IN_NAMES = -1  # how this version numbers the black image in a cache's name
_SETTINGS = {"size", "views", "precision", *AUGMENTATIONS}
Stream = Callable[[np.ndarray, np.ndarray, str], Iterator[np.ndarray]]


def view_count(config: Config) -> int:
    """Without augmentation all views are the same, so one is kept."""
    return config.views if config.augments else 1


def cached_form(shape: tuple[int, ...], config: Config) -> tuple[tuple[int, ...], type]:
    """Return the shape and type of a frozen backbone's cached output. A map to be averaged keeps its mean."""
    if not config.only_averages:
        return shape, np.float16
    if config.depths:  # The backbone has pooled its maps already.
        return shape, np.float32
    return (1, 1, shape[-1]), np.float16


def free_bytes(place: Path) -> int:
    return shutil.disk_usage(next(one for one in (place, *place.absolute().parents) if one.exists())).free


@dataclass
class FeatureCache:
    """A folder of caches. All workers encode, only the `chief` writes, and `exchange` waits for all."""

    folder: Path
    config: Config
    chief: bool
    exchange: Callable[..., np.ndarray]

    def views(
        self,
        identity: object,
        rows: np.ndarray,
        stream: Stream,
        shape: tuple[int, ...],
        dtype: type,
        label: str,
    ) -> np.ndarray:
        """Return an array of shape (views, rows, *shape), of which view 0 is the plain image.

        `identity` must change whenever the images or the encoder's weights do. It goes into the file's name
        with everything else that shapes the content, so a stale cache is never found.
        """
        key = repr((_VERSION, identity, shape, sorted(self.config.model_dump(include=_SETTINGS).items())))
        numbered = np.where(rows == BLACK, _BLACK_IN_NAMES, rows)
        path = self.folder / f"{content_hash(key.encode() + numbered.tobytes())}.npy"
        count = view_count(self.config)
        with FileLock(path.with_suffix(".lock")) if self.chief else nullcontext():
            chief_has_it = self.exchange(_is_whole(path))[0]
            if not chief_has_it:
                self._require_space(count * len(rows) * math.prod(shape) * np.dtype(dtype).itemsize, label)
                chunks = stream(np.tile(rows, count), _cached_views(count, len(rows)).ravel(), label)
                if self.chief:
                    _write(path, chunks, (count, len(rows), *shape), dtype, label)
                for _ in chunks:  # The other workers must encode their shares too.
                    pass
                self.exchange()
        return np.load(path, mmap_mode="r", allow_pickle=False)

    def _require_space(self, needed: int, label: str) -> None:
        if needed > (free := free_bytes(self.folder)):
            raise InputError(
                f"{label} needs {needed / 1e9:.1f} GB in {self.folder}, where {free / 1e9:.1f} GB are free. "
                "Use another disk with --set cache_dir=FOLDER, or start a new --run with fewer `views`, a "
                "smaller --size, or mksa=false, which keeps only the mean of a frozen backbone's map."
            )
        logger.info(f"{label}: {needed / 1e6:,.0f} MB in {self.folder}.")


def _cached_views(count: int, rows: int) -> np.ndarray:
    """Return the `count` views that a cache keeps of each row: the plain one, and then random ones.

    A cache answers a request for any view with its own number `view % count`. One cache may be made from
    another, as phase 2's vectors are from a frozen backbone's maps. So the nth random view is moved to leave
    the remainder n, and the second cache then gets each of the first one's views once.
    """
    views = random_views(np.random.default_rng(0), count * rows).reshape(count, rows)
    views += count - views % count + np.arange(count)[:, None]
    views[0] = PLAIN
    return views


def _is_whole(path: Path) -> bool:
    """A cache that was cut short, as by a copy that stopped, counts as absent and is built again."""
    try:
        np.load(path, mmap_mode="r", allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):
        return False
    return True


def _write(path: Path, chunks: Iterator[np.ndarray], shape: tuple[int, ...], dtype: type, label: str) -> None:
    remove_drafts(path.parent, path.name)
    with atomic_write(path) as draft, draft.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            if not (np.abs(chunk) <= np.finfo(dtype).max).all():
                raise RunError(f"{label}: the extractor gave values that are NaN or too large.")
            file.write(chunk.astype(dtype).tobytes())

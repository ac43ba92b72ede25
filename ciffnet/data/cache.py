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
from ciffnet.data.batches import random_views
from ciffnet_support.atomic import atomic_write, remove_drafts
from ciffnet_support.errors import InputError, RunError
from ciffnet_support.terminal import note
from tfrecords_tools.schema import content_hash

_VERSION = 2
_SETTINGS = {"size", "views", "precision", *AUGMENTATIONS}
Stream = Callable[[np.ndarray, np.ndarray, str], Iterator[np.ndarray]]


def view_count(config: Config) -> int:
    """Without augmentation all views are the same, so one is kept."""
    return config.views if config.augments else 1


def cached_form(shape: tuple[int, ...], config: Config) -> tuple[tuple[int, ...], type]:
    """The shape and type of what is kept of a frozen backbone's output: no map, if it would be averaged."""
    if config.only_averages:
        return (shape, np.float32) if config.depths else ((1, 1, shape[-1]), np.float16)
    return shape, np.float16


def free_bytes(place: Path) -> int:
    return shutil.disk_usage(next(one for one in (place, *place.absolute().parents) if one.exists())).free


@dataclass
class FeatureCache:
    """All workers encode their shares, and the `chief` writes. `exchange` waits for all of them."""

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
        """An array of shape (views, rows, *shape), of which view 0 is the plain image.

        `identity` must change whenever the images or the encoder's weights do. It goes into the file's name
        with everything else that shapes the content, so a stale cache is never found.
        """
        key = repr((_VERSION, identity, shape, sorted(self.config.model_dump(include=_SETTINGS).items())))
        path = self.folder / f"{content_hash(key.encode() + rows.tobytes())}.npy"
        count = view_count(self.config)
        with FileLock(path.with_suffix(".lock")) if self.chief else nullcontext():
            if not self.exchange(_is_whole(path))[0]:
                self._require_space(count * len(rows) * math.prod(shape) * np.dtype(dtype).itemsize, label)
                views = random_views(np.random.default_rng(0), count * len(rows)).reshape(count, -1)
                # Row v is congruent to v, so that it picks row v of a cache from which this one is made.
                views += count - views % count + np.arange(count)[:, None]
                views[0] = 0
                chunks = stream(np.tile(rows, count), views.ravel(), label)
                if self.chief:
                    _write(path, chunks, (count, len(rows), *shape), dtype, label)
                for _ in chunks:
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
        note(f"{label}: {needed / 1e6:,.0f} MB in {self.folder}.")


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

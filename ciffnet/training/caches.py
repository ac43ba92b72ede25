"""Augmented views of each image, encoded once by whatever is frozen and kept on disk."""

import math
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from filelock import FileLock

from ciffnet.config import Config
from ciffnet.data.batches import draws
from ciffnet.inference.scoring import Encoder
from ciffnet.models.backbones import BackboneSpec
from ciffnet.runtime.cluster import Cluster
from tfrecords_tools.atomic import sweep, whole
from tfrecords_tools.errors import InputError, RunError
from tfrecords_tools.schema import content_hash
from tfrecords_tools.terminal import note

_VERSION = 1
_SETTINGS = {"size", "views", "flip", "rotation", "shift", "zoom", "precision"}


def view_count(config: Config) -> int:
    """Without augmentation all views are the same, so one is kept."""
    return config.views if config.flip or config.rotation or config.shift or config.zoom else 1


def cached_shape(spec: BackboneSpec, config: Config) -> tuple[int, ...]:
    """Of what is kept of a frozen backbone's map: its mean, if that is all that the network reads."""
    return (1, 1, spec.map_shape[-1]) if config.only_averages else spec.map_shape


def free_bytes(place: Path) -> int:
    return shutil.disk_usage(next(one for one in (place, *place.absolute().parents) if one.exists())).free


def _require_space(folder: Path, needed: int, label: str) -> None:
    if needed > (free := free_bytes(folder)):
        raise InputError(
            f"{label} needs {needed / 1e9:.1f} GB in {folder}, where {free / 1e9:.1f} GB are free. Use "
            "another disk with --set cache_dir=FOLDER, or start a new --run with fewer `views`, a smaller "
            "--size, or mksa=false, which keeps only the mean of a frozen backbone's map."
        )
    note(f"{label}: {needed / 1e9:.2f} GB in {folder}.")


def cached_views(
    folder: Path,
    identity: object,
    rows: np.ndarray,
    encoder: Callable[[], Encoder],
    shape: tuple[int, ...],
    dtype: type[np.floating],
    cluster: Cluster,
    config: Config,
    label: str,
) -> np.ndarray:
    """An array of shape (views, rows, *shape), of which view 0 is the plain image.

    `identity` must change whenever the images or the encoder's weights do. It goes into the file's name
    with everything else that shapes the content, so a stale cache is never found.
    """
    key = repr((_VERSION, identity, shape, sorted(config.model_dump(include=_SETTINGS).items())))
    path = folder / f"{content_hash(key.encode() + rows.tobytes())}.npy"
    with FileLock(path.with_suffix(".lock")) if cluster.chief else nullcontext():
        if not cluster.exchange(path.exists())[0]:
            count = view_count(config)
            shape = (count, len(rows), *shape)
            _require_space(folder, math.prod(shape) * np.dtype(dtype).itemsize, label)
            views = draws(np.random.default_rng(0), count * len(rows))
            views = (views - views % count + count).reshape(count, -1)
            views = views + np.arange(count)[:, None]  # view v of cached maps gives view v of vectors
            views[0] = 0
            chunks = encoder().stream(np.tile(rows, count), views.ravel(), label)
            if cluster.chief:
                sweep(folder, path.name)
                with whole(path) as draft, draft.open("wb") as file:
                    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(file, header)
                    for chunk in chunks:
                        if not (np.abs(chunk) <= np.finfo(dtype).max).all():
                            raise RunError(f"{label}: the extractor gave values that are NaN or too large.")
                        file.write(chunk.astype(dtype).tobytes())
            for _ in chunks:  # the other workers encode their shares, and write nothing
                pass
            cluster.exchange()
    return np.load(path, mmap_mode="r", allow_pickle=False)

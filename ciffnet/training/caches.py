"""Augmented views of each image, encoded once by whatever is frozen and kept on disk."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from filelock import FileLock

from ciffnet.cluster import Cluster
from ciffnet.config import Config
from ciffnet.data.batches import draws
from ciffnet.inference.scoring import Encoder
from tfrecords_tools.atomic import sweep, whole
from tfrecords_tools.errors import RunError
from tfrecords_tools.schema import content_hash

_VERSION = 1
_SETTINGS = {"size", "views", "flip", "rotation", "shift", "zoom", "precision"}


def cached_views(
    folder: Path,
    identity: object,
    rows: np.ndarray,
    encoder: Callable[[], Encoder],
    dtype: type[np.floating],
    cluster: Cluster,
    config: Config,
    label: str,
) -> np.ndarray:
    """An array of shape (views, rows, ...), of which view 0 is the plain image.

    `identity` must change whenever the images or the encoder's weights do. It goes into the file's name
    with everything else that shapes the content, so a stale cache is never found.
    """
    key = repr((_VERSION, identity, sorted(config.model_dump(include=_SETTINGS).items())))
    path = folder / f"{content_hash(key.encode() + rows.tobytes())}.npy"
    with FileLock(path.with_suffix(".lock")) if cluster.chief else nullcontext():
        if not cluster.exchange(path.exists())[0]:
            views = draws(np.random.default_rng(0), config.views * len(rows))
            views = (views - views % config.views + config.views).reshape(config.views, -1)
            views = views + np.arange(config.views)[:, None]  # view v of cached maps gives view v of vectors
            views[0] = 0
            chunks = encoder().stream(np.tile(rows, config.views), views.ravel(), label)
            if cluster.chief:
                sweep(folder, path.name)
                with whole(path) as draft, draft.open("wb") as file:
                    for chunk in chunks:
                        if not file.tell():
                            shape = (config.views, len(rows), *chunk.shape[1:])
                            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                            np.lib.format.write_array_header_1_0(file, header)
                        if not (np.abs(chunk) <= np.finfo(dtype).max).all():
                            raise RunError(f"{label}: the extractor gave values that are NaN or too large.")
                        file.write(chunk.astype(dtype).tobytes())
            for _ in chunks:  # the other workers encode their shares, and write nothing
                pass
            cluster.exchange()
    return np.load(path, mmap_mode="r", allow_pickle=False)

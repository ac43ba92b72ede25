"""A frozen backbone's maps, averaged over the cells of a grid."""

from collections.abc import Mapping
from math import ceil

import keras
import numpy as np
from keras import ops

from ciffnet.backend.engine import Engine
from ciffnet.config import Config
from ciffnet.inference.predictor import Predictor
from ciffnet.layers.base import Tensor
from ciffnet.models.backbones import fetch_backbone
from ciffnet.models.backbones.depths import summaries


class BackboneCells:
    """Images from 0 to 1, to bags of shape (images, cells, features), with the features of every depth."""

    def __init__(self, engine: Engine, config: Config, grid: int) -> None:
        self.engine = engine
        self.grid = grid
        self._batch_size = 0
        with engine.building(seed=config.seed):
            backbone, _ = fetch_backbone(config.updated({"pooling": ["mean"]}))
        self._pools = summaries(backbone)
        self._maps = keras.Model(backbone.input, [pool.input for pool in self._pools])
        predictor = Predictor(engine, config.updated({"precision": "float32"}))
        self._pass = predictor.compiled("cells", {"backbone": backbone}, self._cells)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        # A last, smaller batch is padded to the size of the others, so that nothing is compiled again.
        replicas = self.engine.replicas
        self._batch_size = max(self._batch_size, ceil(len(images) / replicas) * replicas)
        padded = np.resize(images.astype(np.float32), (self._batch_size, *images.shape[1:]))
        bags = self.engine.fetch(self._pass(self.engine.put({"images": padded}, {})))
        return np.asarray(bags[: len(images)])

    def _cells(self, batch: Mapping[str, Tensor]) -> Tensor:
        outputs = keras.tree.flatten(self._maps(255 * batch["images"], training=False))
        cells = []
        for pool, output in zip(self._pools, outputs, strict=True):
            maps = pool.as_map(output)
            weights = overlaps(maps.shape[1], self.grid)
            strips = ops.einsum("yh,bhwc->bywc", weights, maps)
            cells.append(ops.einsum("xw,bywc->byxc", weights, strips))
        joined = ops.concatenate(cells, axis=-1)
        return ops.reshape(joined, (-1, self.grid**2, joined.shape[-1]))


def overlaps(side: int, grid: int) -> np.ndarray:
    """Along one axis, the fraction of each cell that each of a map's `side` positions covers."""
    edges = np.linspace(0, side, grid + 1)[:, None]
    positions = np.arange(side)
    covered = np.minimum(edges[1:], positions + 1) - np.maximum(edges[:-1], positions)
    return np.asarray(np.maximum(covered, 0) * grid / side, np.float32)

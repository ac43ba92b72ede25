"""What a run encodes once and keeps on disk: a frozen backbone's maps, and the vectors of a cached stage."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import keras
import numpy as np

from ciffnet.data.cache import FeatureCache, cached_form
from ciffnet.data.siblings import BLACK
from ciffnet.data.sources import Arrays, Images, Source
from ciffnet.inference.encoding import Encoder, Reader
from ciffnet.inference.passes import Passes
from ciffnet.runs import networks
from ciffnet.runs.folder import Run
from tfrecords_tools._support.files import file_sha256
from tfrecords_tools.records import Records


class Caches:
    def __init__(self, run: Run, sets: Sequence[Records], passes: Passes) -> None:
        self.run, self.sets, self.passes = run, sets, passes
        self.spec, self.config, engine = networks.read_spec(run), passes.config, passes.engine
        self._cache = FeatureCache(run.cache, self.config, engine.chief, engine.exchange)
        frozen_weights = run.backbone_weights.exists() and self.config.freeze_backbone
        weights_hash = frozen_weights and file_sha256(run.backbone_weights)
        self._backbone_identity = self.spec.scaling, self.spec.depths, self.spec.pooling, weights_hash

    @cached_property
    def frozen_backbone(self) -> keras.Model:
        with self.passes.engine.building(self.config.precision):
            return networks.starting_backbone(self.run)

    def maps(self) -> Source:
        """The frozen backbone's maps of all the record sets, which all folds share."""
        shape, dtype = cached_form(self.spec.output_shape, self.config)
        parts, start = [], 0
        for records in self.sets:
            rows = np.append(np.arange(len(records)), BLACK)
            identity = "maps", records.fingerprint, self._backbone_identity
            label = f"Caching the frozen backbone's maps of {records.path.name}"
            own_stream = partial(self._encode_maps, Images([records], self.config))
            maps = self._cache.views(identity, rows, own_stream, shape, dtype, label)
            parts.append((np.where(rows == BLACK, BLACK, rows + start), maps))
            start += len(records)
        return Arrays(parts)

    def maps_in_memory(self, images: Source, rows: np.ndarray) -> Source:
        """As `maps`, but of a few rows' plain views, and with nothing written."""
        _, dtype = cached_form(self.spec.output_shape, self.config)
        batches = self._encode_maps(images, rows, 0 * rows, "Encoding a sample of the pictures")
        return Arrays([(rows, np.concatenate([batch.astype(dtype) for batch in batches])[None])])

    def _encode_maps(
        self, images: Source, rows: np.ndarray, views: np.ndarray, label: str
    ) -> Iterator[np.ndarray]:
        """The backbone is built only here, for maps that no cache has yet."""
        shape, _ = cached_form(self.spec.output_shape, self.config)
        encode = self.passes.maps(self.frozen_backbone, averaged=shape != self.spec.output_shape)
        return Reader(self.passes.engine, images, self.config.batch_size).stream(encode, rows, views, label)

    def vectors(self, fold: int, rows: np.ndarray, encoder: Encoder) -> np.ndarray:
        """Of shape (views, rows, features), from the extractor as this fold's earlier phases left it."""
        network = encoder.network
        earlier = [(self.run.summary(fold, n) or {})["weights_digest"] for n in range(1, network.phase)]
        identity = "vectors", self.sets[0].fingerprint, fold, earlier, self._backbone_identity
        shape, label = (len(network.extractors), network.features), f"Fold {fold}: caching features"
        return self._cache.views(identity, rows, encoder.stream, shape, np.float32, label)[:, :, 0]

"""The data that all folds and phases train on, with its caches of feature maps and vectors."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import keras
import numpy as np

from ciffnet.backend.engine import Engine
from ciffnet.data.cache import FeatureCache, cached_form
from ciffnet.data.loading import Arrays, Images, Source, source_of
from ciffnet.data.metadata import Metadata
from ciffnet.data.siblings import BLACK
from ciffnet.data.splits import all_rows
from ciffnet.inference.predictor import Predictor
from ciffnet.models.backbones.spec import BackboneSpec
from ciffnet.models.network import Network
from ciffnet.runs import networks
from ciffnet.runs.folder import Run
from tfrecords_tools._support.files import file_sha256
from tfrecords_tools.records import Records


class TrainingData:
    """A run's record sets, of which the first is its own and the others are those of `--extra`.

    Attributes:
        config: The run's settings, resolved for the engine's devices.
        table: The rows of all sets.
        metadata: Their metadata as the network takes it, which may have no columns.
        stored: The source of what the records hold.
        caches_maps: Whether a frozen backbone's maps are cached, and take the images' place.
    """

    def __init__(self, run: Run, sets: Sequence[Records], engine: Engine, spec: BackboneSpec) -> None:
        self.run, self.sets, self.engine, self.spec = run, sets, engine, spec
        self.predictor = Predictor(engine, run.config)
        self.config = self.predictor.config
        self.table = all_rows(sets[0], sets[1:])
        self.metadata = Metadata(self.config, run.description.inputs).of(*sets)
        self.stored = source_of(sets, self.config)
        self.caches_maps = self.config.freeze_backbone and not spec.takes_features
        self._cache = FeatureCache(run.cache, self.config, engine.chief, engine.exchange)

    @cached_property
    def source(self) -> Source:
        """The extractors' inputs: what the records hold, or a frozen backbone's maps for all folds."""
        if not self.caches_maps:
            return self.stored
        shape, dtype = cached_form(self.spec.output_shape, self.config)
        parts, start = [], 0
        for records in self.sets:
            rows = np.append(np.arange(len(records)), BLACK)
            identity = "maps", records.fingerprint, self._backbone_identity
            label = f"Caching the backbone's features of '{records.path.name}'"
            encode = partial(self.encode_maps, Images([records], self.config))
            maps = self._cache.views(identity, rows, encode, shape, dtype, label)
            parts.append((np.where(rows == BLACK, BLACK, rows + start), maps))
            start += len(records)
        return Arrays(parts)

    def cached_features(self, network: Network, fold: int, rows: np.ndarray) -> Source:
        """Return a source of these rows' vectors, from the extractor as earlier phases left it."""
        rows = np.append(rows, BLACK)
        earlier = [(self.run.summary(fold, n) or {})["weights_digest"] for n in range(1, network.phase)]
        identity = "vectors", self.sets[0].fingerprint, fold, earlier, self._backbone_identity
        encode = partial(self.predictor.feature_batches, network, self.source)
        shape, label = (1, network.feature_size), f"Fold {fold}: caching features"
        return Arrays([(rows, self._cache.views(identity, rows, encode, shape, np.float32, label)[:, :, 0])])

    @cached_property
    def frozen_backbone(self) -> keras.Model:
        """The frozen backbone, which is built only if a cache must be filled or a callback needs it."""
        with self.engine.building(self.config.precision):
            return networks.starting_backbone(self.run)

    def encode_maps(
        self, images: Source, rows: np.ndarray, views: np.ndarray, label: str
    ) -> Iterator[np.ndarray]:
        shape, _ = cached_form(self.spec.output_shape, self.config)
        forward = self.predictor.maps(self.frozen_backbone, averaged=shape != self.spec.output_shape)
        return self.predictor.stream(forward, images, rows, views, label)

    @cached_property
    def _backbone_identity(self) -> tuple[object, ...]:
        path, spec = self.run.backbone_weights, self.spec
        weights_hash = path.exists() and self.config.freeze_backbone and file_sha256(path)
        # Two of a user's backbones may have the same weights, or none, and yet differ.
        return spec.scaling, spec.depths, spec.pooling, weights_hash, *([spec.custom] if spec.custom else [])

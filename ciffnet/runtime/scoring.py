"""Images to feature vectors on all replicas, and vectors to scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data.context import BLACK, EMPTY
from ciffnet.data.feed import Shard, feed
from ciffnet.data.sources import Source
from ciffnet.models.network import Network
from ciffnet.runtime.backbones import BackboneCalls
from ciffnet.runtime.cluster import Cluster
from ciffnet_support.terminal import progress
from tfrecords_tools import metadata

_PAIRS_AT_ONCE = 4096


def encode_all(networks: Sequence[Network], inputs: tf.Tensor, calls: BackboneCalls) -> list[tf.Tensor]:
    """Each network's primary and context vectors, as (n, roles, features). A shared backbone runs once."""
    maps: dict[int, tf.Tensor] = {}

    def once(backbone: keras.Model, images: tf.Tensor) -> tf.Tensor:
        if id(backbone) not in maps:
            maps[id(backbone)] = calls.predict(backbone, images)
        return maps[id(backbone)]

    return [
        tf.stack([network.encode(inputs, role, False, once) for role in network.extractors], axis=1)
        for network in networks
    ]


class Encoder:
    """Applies a function to rows of a source on all replicas, each row once, in batches of one shape."""

    def __init__(
        self, cluster: Cluster, function: Callable[[tf.Tensor], tf.Tensor], source: Source, batch_size: int
    ) -> None:
        self.cluster, self.source, self.batch_size = cluster, source, batch_size

        def step(shards: list[Shard]) -> tf.Tensor:
            return cluster.strategy.gather(cluster.run(lambda shard: function(shard["primary"]), shards), 0)

        self.step = tf.function(step, autograph=False)

    def stream(self, rows: np.ndarray, views: np.ndarray, label: str) -> Iterator[np.ndarray]:
        size = self.batch_size
        starts = range(0, len(rows), size)
        batches = (
            {
                "primary": np.resize(rows[s : s + size], size),
                "primary_view": np.resize(views[s : s + size], size),
            }
            for s in starts
        )
        loaded = feed(batches, self.source, ["primary"], self.cluster.local, self.cluster.replicas)
        with progress(label, len(rows)) as advance:
            for start, shards in zip(starts, loaded, strict=True):
                real = min(size, len(rows) - start)
                yield self.step(shards).numpy()[:real]
                advance(real)

    def __call__(self, rows: np.ndarray, label: str = "Scoring", view: int = 0) -> np.ndarray:
        return np.concatenate(list(self.stream(rows, np.full(len(rows), view), label)))


class Scores(NamedTuple):
    logit: np.ndarray
    attention: np.ndarray  # of the same shape as the index


def with_black(rows: np.ndarray, network: Network) -> np.ndarray:
    """The rows to encode before scoring `rows`: black comes last, if the model fills gaps with it."""
    return np.append(rows, BLACK) if fills_with_black(network) else rows


def metadata_of(table: pd.DataFrame, config: Config) -> np.ndarray:
    """What follows each row's features, which may be nothing. The last row is BLACK's."""
    if not config.metadata:
        return np.empty((len(table) + 1, 0), np.float32)
    return np.pad(metadata.encode(table), [(0, 1), (0, 0)])


def with_metadata(vectors: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Put each row's metadata after its vector of each role."""
    if not known.size:
        return vectors
    return np.concatenate([vectors, np.repeat(known[:, None], vectors.shape[1], axis=1)], axis=-1)


def fills_with_black(network: Network) -> bool:
    return network.uses_context and network.config.missing_context == "black"


def black_in_gaps(index: np.ndarray, network: Network) -> np.ndarray:
    """The index with the black image, which follows the scored rows, wherever the model expects it."""
    if not fills_with_black(network):
        return index
    context = network.config.context
    index = np.pad(index, [(0, 0), (0, max(context - index.shape[1], 0))], constant_values=EMPTY)
    return np.where((index == EMPTY) & (np.arange(index.shape[1]) < context), len(index), index)


class Scorer:
    """Vectors, as `encode_all` and `with_metadata` give them, to logits."""

    def __init__(self, network: Network) -> None:
        self.network = network
        vectors = tf.TensorSpec([None, network.vector_size])
        self.step = tf.function(
            lambda primary, pool, index: network.classify(primary, pool, index, training=False),
            input_signature=[vectors, vectors, tf.TensorSpec([None, None], tf.int32)],
            autograph=False,
        )

    def __call__(self, vectors: np.ndarray, index: np.ndarray) -> Scores:
        slots = index.shape[1]
        index = black_in_gaps(index, self.network)
        logits, attention = [], []
        step = max(_PAIRS_AT_ONCE // index.shape[1], 1)
        for start in range(0, len(index), step):
            part = index[start : start + step]
            needed, place = np.unique(np.maximum(part, 0), return_inverse=True)
            local = np.where(part == EMPTY, EMPTY, place.reshape(part.shape)).astype(np.int32)
            outputs = self.step(vectors[start : start + len(part), 0], vectors[needed, -1], local)
            logits.append(outputs["logit"].numpy())
            attention.append(np.asarray(outputs.get("attention", 0 * part), np.float32)[:, :slots])
        return Scores(np.concatenate(logits).astype(np.float64), np.concatenate(attention))

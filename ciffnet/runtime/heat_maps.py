"""Where in an image a network finds what raises its score. docs/using-a-run.md has the method."""

from collections.abc import Callable, Sequence
from functools import cache

import keras
import numpy as np
import tensorflow as tf

from ciffnet.data.context import EMPTY
from ciffnet.data.sources import stored_inputs
from ciffnet.models.depths import summaries
from ciffnet.models.network import Network
from ciffnet.runtime.scoring import metadata_of
from tfrecords_tools.records import Records

SIDE = 64
_AT_ONCE = 16
Cut = tuple[keras.Model, Callable[..., tf.Tensor], Callable[[tf.Tensor], tf.Tensor]]


def heat_maps(networks: Sequence[Network], records: Records, rows: np.ndarray) -> np.ndarray:
    """Of shape (rows, SIDE, SIDE), from 0 to each image's peak at 1, for lesions judged without context."""
    config, cut, found = networks[0].config, cache(_cut), []
    source, metadata = stored_inputs([records], config), metadata_of(records.rows, config)
    for part in np.array_split(rows, -(-len(rows) // _AT_ONCE)):
        found.append(_evidence(networks, cut, source.take(part, 0 * part), metadata[part]))
    heat = np.maximum(np.concatenate(found), 0)
    return np.asarray(heat / np.maximum(heat.max(axis=(1, 2), keepdims=True), 1e-30))


def _cut(backbone: keras.Model) -> Cut:
    """A model to the maps that are pooled, the way from those to the output, and each one as a grid."""
    if not (pools := summaries(backbone)):
        return backbone, lambda maps: maps[0], tf.identity
    pooled = [pool.input for pool in pools]
    return keras.Model(backbone.input, pooled), keras.Model(pooled, backbone.output), pools[0].as_map


def _evidence(
    networks: Sequence[Network], cut: Callable[[keras.Model], Cut], images: tf.Tensor, metadata: np.ndarray
) -> np.ndarray:
    """Each place's share of the logit, to first order, beyond that of the image's average place.

    Features count from those of a blank image. Else padding and position embeddings draw the same pattern
    on every lesion.
    """
    tapped: dict[keras.Model, list[tf.Tensor]] = {}
    blank: dict[keras.Model, list[tf.Tensor]] = {}
    with tf.GradientTape() as tape:

        def through(backbone: keras.Model, x: tf.Tensor) -> tf.Tensor:
            before, after, _ = cut(backbone)
            if backbone not in tapped:
                with tape.stop_recording():
                    tapped[backbone] = keras.tree.flatten(before(x, training=False))
                    colour = tf.reduce_mean(tf.cast(x, tf.float32), (1, 2), True)
                    blank[backbone] = keras.tree.flatten(
                        before(tf.broadcast_to(colour, x.shape), training=False)
                    )
                tape.watch(tapped[backbone])
            return after(tapped[backbone])

        logits, alone = [], tf.fill((len(metadata), 1), EMPTY)
        for network in networks:
            vectors = tf.concat([network.encode(images, "primary", False, through), metadata], axis=-1)
            logits.append(network.classify(vectors, vectors, alone, training=False)["logit"])
    total = np.zeros((len(metadata), SIDE, SIDE))
    for (backbone, own), gradients in zip(
        tapped.items(), tape.gradient(logits, list(tapped.values()), None, "zero"), strict=True
    ):
        as_map = cut(backbone)[2]
        for found, empty, gradient in zip(own, blank[backbone], gradients, strict=True):
            maps, gradient = as_map(found - empty), as_map(gradient)
            share = tf.reduce_sum(gradient * (maps - tf.reduce_mean(maps, (1, 2), True)), -1, True)
            total += tf.image.resize(share, (SIDE, SIDE)).numpy()[..., 0] * maps.shape[1] * maps.shape[2]
    return total

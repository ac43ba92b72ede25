"""Model inputs by row number: images or vectors from records, or arrays from a cache."""

import io
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf
from PIL import Image

from ciffnet.config import Config
from ciffnet.data import augment
from ciffnet.data.context import BLACK
from tfrecords_tools import pixels
from tfrecords_tools.records import Records


class Source(Protocol):
    def take(self, rows: np.ndarray, views: np.ndarray) -> tf.Tensor:
        """One input for each row, in the view of that number. View 0 is the plain image."""


def _located(sets: Sequence[Records], rows: np.ndarray) -> list[tuple[Records, int]]:
    """Each row's record set and its place there. BLACK stays as it is."""
    starts = np.cumsum([0, *map(len, sets)])
    owners = np.maximum(np.searchsorted(starts, rows, side="right") - 1, 0)
    return [(sets[owner], row - starts[owner]) for row, owner in zip(rows, owners, strict=True)]


class Images:
    """The images of several record sets, numbered in a row. Only the batch in hand is in memory."""

    def __init__(self, sets: Sequence[Records], size: int, config: Config) -> None:
        self.sets, self.size, self.config = sets, size, config
        sizes = {records.manifest.size for records in sets}
        self._stored = sizes.pop() if len(sizes) == 1 else None
        self._black = pixels.encode(Image.new("RGB", (self._stored or size,) * 2))
        jpegs, matrices = tf.TensorSpec([None], tf.string), tf.TensorSpec([None, 6])
        self._plain = tf.function(self._decode, input_signature=[jpegs], autograph=False)
        self._warped = tf.function(
            lambda x, m: augment.warp(self._decode(x), m), input_signature=[jpegs, matrices], autograph=False
        )
        self._checksum = tf.function(self._fingerprint, input_signature=[jpegs], autograph=False)
        self.known_checksums: dict[int, int] = {}

    def take(self, rows: np.ndarray, views: np.ndarray) -> tf.Tensor:
        with tf.device("CPU:0"):
            if not views.any():
                return self._plain(self._jpegs(rows))
            images = self._warped(self._jpegs(rows), augment.transforms(views, self.size, self.config))
            if self.config.colour_jitter or self.config.coarse_dropout:
                images = augment.distort(images, *augment.distortions(views, self.config))
            return images

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        """The checksum of each image's stored pixels."""
        new = np.array([row for row in rows.tolist() if row not in self.known_checksums])
        for start in range(0, len(new), 64):
            part = new[start : start + 64]
            self.known_checksums.update(
                zip(part.tolist(), self._checksum(self._jpegs(part)).numpy(), strict=True)
            )
        return np.array([self.known_checksums[row] for row in rows.tolist()], np.int64)

    def _jpegs(self, rows: np.ndarray) -> tf.Tensor:
        located = _located(self.sets, rows)
        return tf.constant([self._black if row == BLACK else records.jpeg(row) for records, row in located])

    def _decode(self, jpegs: tf.Tensor) -> tf.Tensor:
        def one(jpeg: tf.Tensor) -> tf.Tensor:
            image = tf.ensure_shape(augment.decode(jpeg), [self._stored, self._stored, 3])
            return image if self._stored else augment.to_size(image, self.size)

        dtype = tf.uint8 if self._stored else tf.float32
        return augment.to_size(tf.map_fn(one, jpegs, fn_output_signature=dtype), self.size)

    def _fingerprint(self, jpegs: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(
            lambda jpeg: augment.pixel_checksum(augment.decode(jpeg)[None])[0],
            jpegs,
            fn_output_signature=tf.int64,
        )


class WithMasks:
    """A source's images with their masks, from 0 to 1, as a fourth channel. Both get the same warp."""

    def __init__(self, source: Source, sets: Sequence[Records], config: Config) -> None:
        self.source, self.sets, self.config, self.size = source, sets, config, config.size or 0
        self._warp = tf.function(augment.warp, autograph=False, reduce_retracing=True)

    def take(self, rows: np.ndarray, views: np.ndarray) -> tf.Tensor:
        stored = (Image.open(io.BytesIO(records.mask(row))) for records, row in _located(self.sets, rows))
        masks = np.array([one.resize((self.size,) * 2, Image.Resampling.BILINEAR) for one in stored])
        with tf.device("CPU:0"):
            matrices = augment.transforms(views, self.size, self.config)
            warped = self._warp(masks[..., None] / np.float32(255), matrices)
            return tf.concat([self.source.take(rows, views), warped], axis=-1)


class Arrays:
    """Cached feature maps or vectors. Each part is `(rows, array)`, the array of shape (views, rows, ...)."""

    def __init__(self, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self._arrays = [np.asarray(array) for _, array in parts]  # Indexing a memmap object is slower.
        # Each row's part and its place there. The last entry is that of BLACK.
        self._places = np.full((2, max(rows.max() for rows, _ in parts) + 2), np.iinfo(np.int32).max)
        for number, (rows, _) in enumerate(parts):
            self._places[:, rows] = np.full(len(rows), number), np.arange(len(rows))

    def take(self, rows: np.ndarray, views: np.ndarray) -> tf.Tensor:
        part, place = self._places[:, rows]
        picked = np.empty((len(rows), *self._arrays[0].shape[2:]), self._arrays[0].dtype)
        for number in np.unique(part):
            array, own = self._arrays[number], part == number
            picked[own] = array[views[own] % len(array), place[own]]
        return tf.cast(tf.constant(picked), tf.float32)


class Vectors(Arrays):
    """The users' own features in several record sets, numbered in a row. Zeros stand for the black image."""

    def __init__(self, sets: Sequence[Records]) -> None:
        starts = np.cumsum([0, *map(len, sets)])
        parts = [
            (start + np.arange(len(one)), one.vectors[None]) for start, one in zip(starts, sets, strict=False)
        ]
        super().__init__(
            [*parts, (np.array([BLACK]), np.zeros((1, 1, sets[0].manifest.features), np.float32))]
        )

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(vector_order(self.take(rows, np.zeros_like(rows))))


def vector_order(vectors: tf.Tensor) -> tf.Tensor:
    """Serves as the checksums of images do, but keeps equal vectors apart, since they need not be copies."""
    return tf.argsort(tf.argsort(augment.pixel_checksum(vectors), stable=True))


def stored_inputs(sets: Sequence[Records], config: Config) -> Images | Vectors:
    return Vectors(sets) if sets[0].manifest.features else Images(sets, config.size or 0, config)

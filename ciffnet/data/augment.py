"""Decoding, the paper's four augmentations as one warp, and colour. It all happens outside the model."""

import numpy as np
import tensorflow as tf

from ciffnet.config import Config

PLAIN = 0  # the view that leaves an image as it is
DIHEDRAL = 8  # views below this are the flips and quarter turns; any other seeds a random warp
_CELLS = 8  # along each side, for coarse dropout
_LUMA = np.array([0.299, 0.587, 0.114])


def decode(jpeg: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_jpeg(jpeg, channels=3)


def pixel_checksum(images: tf.Tensor) -> tf.Tensor:
    """An int64 for each uint8 image. TensorFlow promises that this fingerprint never changes."""
    return tf.bitcast(tf.fingerprint(images), tf.int64)


def to_size(images: tf.Tensor, size: int) -> tf.Tensor:
    """Stored pixels as a model's float input, resized if the model has another size than the records."""
    floats = tf.cast(images, tf.float32)
    return floats if images.shape[-2] == size else tf.image.resize(floats, (size, size), antialias=True)


def transforms(views: np.ndarray, size: int, config: Config) -> np.ndarray:
    """The affine transform of each view: flip, rotation, zoom and shift about the image's centre."""
    matrices = np.zeros((len(views), 6), np.float32)
    centre = np.full(2, (size - 1) / 2)
    for matrix, view in zip(matrices, views, strict=True):
        if view < DIHEDRAL:
            linear = np.linalg.matrix_power([[0, -1], [1, 0]], int(view) // 2) * [1 - 2 * (int(view) % 2), 1]
            shift = np.zeros(2)
        else:
            random = np.random.default_rng(int(view)).uniform(-1, 1, 6)
            angle = np.radians(config.rotation) * random[0]
            linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
            linear *= (1 + config.zoom * random[1]) * (np.sign(random[2:4]) if config.flip else 1)
            shift = config.shift * size * random[4:]
        matrix[:] = np.column_stack([linear, centre + shift - linear @ centre]).ravel()
    return matrices


def distortions(views: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Each view's colour transform, as a 3×3 matrix above a row of offsets, and the cells that it keeps."""
    colours = np.tile(np.eye(4, 3, dtype=np.float32), (len(views), 1, 1))
    kept = np.ones((len(views), _CELLS, _CELLS, 1), np.float32)
    for n in np.flatnonzero(views >= DIHEDRAL):
        rng = np.random.default_rng([int(views[n]), 1])
        brightness, contrast, saturation = 1 + config.colour_jitter * rng.uniform(-1, 1, 3)
        gains = brightness * (1 + config.colour_jitter / 4 * rng.uniform(-1, 1, 3))  # the white balance
        colours[n, :3] = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA[:, None]) * gains
        colours[n, 3] = 128 * (1 - contrast) * gains
        kept[n] = rng.random(kept.shape[1:]) >= config.coarse_dropout
    return colours, kept


@tf.function(autograph=False, reduce_retracing=True)
def distort(images: tf.Tensor, colours: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    """Keras's layers for these draw from seeds of their own, and so could not repeat a view."""
    pixels = tf.reshape(images, (tf.shape(images)[0], -1, 3)) @ colours[:, :3] + colours[:, 3:]
    masks = tf.image.resize(kept, tf.shape(images)[1:3], "nearest")
    return tf.reshape(tf.clip_by_value(pixels, 0, 255), tf.shape(images)) * masks


def warp(images: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
    """Sample each square image bilinearly at its transform's points, mirrored at the edges."""
    return tf.map_fn(lambda pair: _warp_one(*pair), (images, matrices), fn_output_signature=tf.float32)


@tf.function(jit_compile=True, autograph=False)
def _warp_one(image: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own warp finds each point anew for each channel, and takes twice as long.

    It is compiled for one image, so that no batch size compiles it again.
    """
    size = image.shape[0]
    steps = tf.range(size, dtype=tf.float32)

    def axis(row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        point = row[0] * steps + row[1] * steps[:, None] + row[2] + 0.5
        point -= 2 * size * tf.floor(point / (2 * size))
        point = tf.clip_by_value(size - tf.abs(point - size) - 0.5, 0, size - 1)
        before = tf.minimum(tf.floor(point), size - 2)
        return tf.cast(before, tf.int32), (point - before)[..., None]

    (x, across), (y, down) = axis(matrix[:3]), axis(matrix[3:])
    pixels = tf.reshape(image, (size * size, -1))
    a, b, c, d = (tf.gather(pixels, y * size + x + step) for step in (0, 1, size, size + 1))
    top, bottom = a + (b - a) * across, c + (d - c) * across
    return top + (bottom - top) * down

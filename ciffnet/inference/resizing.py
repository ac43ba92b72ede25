"""What `prepare` does to a JPEG, as a TensorFlow graph that gives the very same pixels.

A patient's siblings are picked by their pixels' checksums, so one grey level off would pick others.
"""

from functools import partial

import tensorflow as tf

from ciffnet.inference.jpeg_header import in_srgb, read_header, upright
from tfrecords_tools.pixels import JPEG_QUALITY, Geometry

_REDUCTIONS = (1, 2, 4, 8)  # at which a JPEG can be decoded
_ONE = 2.0**22  # in Pillow's fixed-point weights


def as_stored(jpeg: tf.Tensor, size: int, geometry: Geometry) -> tf.Tensor:
    """Decode, turn, resize, convert and store an image.

    Args:
        jpeg: A file's bytes, as a scalar string.
        size: The side of the run's records.
        geometry: Their geometry.

    Returns:
        uint8 RGB, of shape (size, size, 3).
    """
    header = read_header(jpeg)
    sides = tf.cond(
        tf.io.is_jpeg(jpeg), lambda: tf.io.extract_jpeg_shape(jpeg)[:2], lambda: tf.zeros(2, tf.int32)
    )
    choice = tf.reduce_sum(tf.cast(tf.reduce_min(sides) // size >= _REDUCTIONS[1:], tf.int32))
    decode = partial(tf.io.decode_jpeg, jpeg, 3, dct_method="INTEGER_ACCURATE")
    image = tf.switch_case(choice, [partial(decode, ratio=ratio) for ratio in _REDUCTIONS])
    image = upright(image, header.orientation)
    # A reduced JPEG's last row and column may be partial, which `prepare` allows for unless it has turned it.
    is_partial = (choice > 0) & (header.orientation == 1)
    frame = tf.where(
        is_partial, sides / tf.gather(_REDUCTIONS, choice), tf.cast(tf.shape(image)[:2], tf.float64)
    )
    kept = tf.fill([2], tf.reduce_min(frame)) if geometry == "crop" else frame
    pixels = tf.cast(image, tf.float64)
    for axis, product in (1, "hwc,xw->hxc"), (0, "hwc,yh->ywc"):
        start = (frame[axis] - kept[axis]) / 2
        weights = _bicubic(tf.shape(image)[axis], start, kept[axis], size)
        pixels = tf.clip_by_value(tf.floor(tf.einsum(product, pixels, weights) / _ONE + 0.5), 0, 255)
    square = in_srgb(tf.cast(pixels, tf.uint8), header.profile)
    encoded = tf.io.encode_jpeg(square, quality=JPEG_QUALITY, chroma_downsampling=False)
    return tf.ensure_shape(tf.io.decode_jpeg(encoded, channels=3), [size, size, 3])


def _bicubic(length: tf.Tensor, start: tf.Tensor, span: tf.Tensor, size: int) -> tf.Tensor:
    """The weight of each of `length` pixels in each of `size` new ones: Keys's kernel with a = -0.5."""
    step = span / size
    centres = start + (tf.range(size, dtype=tf.float64)[:, None] + 0.5) * step
    x = tf.abs(tf.cast(tf.range(length), tf.float64) - centres + 0.5) / tf.maximum(step, 1)
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    weights = tf.where(x < 1, near, far * tf.cast(x < 2, tf.float64))
    weights /= tf.reduce_sum(weights, axis=1, keepdims=True)
    return tf.sign(weights) * tf.floor(tf.abs(weights) * _ONE + 0.5)

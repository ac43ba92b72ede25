"""What `prepare` does to a JPEG, as a TensorFlow graph that gives the very same pixels.

TensorFlow's decoder reads neither EXIF orientation nor ICC profiles, and a SavedModel must work with
TensorFlow alone. So the graph applies them itself, as Pillow does in `prepare`.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import ImageCms

from tfrecords_tools.images.colour import PROBE_COLOURS
from tfrecords_tools.images.pixels import JPEG_QUALITY, Geometry

_REDUCTIONS = (1, 2, 4, 8)  # at which a JPEG can be decoded
_WEIGHT_UNIT = 2.0**22  # in Pillow's fixed-point weights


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
        pixels = tf.clip_by_value(tf.floor(tf.einsum(product, pixels, weights) / _WEIGHT_UNIT + 0.5), 0, 255)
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
    return tf.sign(weights) * tf.floor(tf.abs(weights) * _WEIGHT_UNIT + 0.5)


_START_OF_SCAN, _PADDING = 0xDA, 0xFF  # markers of a JPEG's segments
_EXIF, _XMP, _ICC = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"  # how segments begin
_ORIENTATION_TAG = 0x0112
_ONE = 2**14  # Little CMS, which Pillow uses, converts 8-bit colours in fixed point with this unit.


class Header(NamedTuple):
    """A JPEG's EXIF orientation, from 1 to 8, and its ICC profile, which may be empty."""

    orientation: tf.Tensor
    profile: tf.Tensor


def read_header(jpeg: tf.Tensor) -> Header:
    """Go through the segments that come before the pixels.

    Args:
        jpeg: A file's bytes, as a scalar string. A file of another format has no such segments.

    Returns:
        What they say.
    """

    def goes_on(start: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return (_number(jpeg, start, 1) == 0xFF) & (_number(jpeg, start + 1, 1) != _START_OF_SCAN)

    def read_segment(start: tf.Tensor, *found: tf.Tensor) -> tuple[tf.Tensor, ...]:
        is_padding = _number(jpeg, start + 1, 1) == _PADDING
        length = tf.where(is_padding, 0, _number(jpeg, start + 2, 2))
        segment = _part(jpeg, start + 4, tf.maximum(length - 2, 0))
        more = [  # A long profile is cut into segments, each with two bytes that number it.
            tf.where(_part(segment, 0, len(name)) == name, _part(segment, len(name) + skipped, length), "")
            for name, skipped in ((_EXIF, 0), (_XMP, 0), (_ICC, 2))
        ]
        return start + tf.where(is_padding, 1, 2 + length), *map(tf.add, found, more)

    _, exif, xmp, profile = tf.while_loop(goes_on, read_segment, (tf.constant(2), *[tf.constant("")] * 3))
    return Header(_orientation(exif, xmp), profile)


def _part(data: tf.Tensor, start: tf.Tensor | int, length: tf.Tensor | int) -> tf.Tensor:
    """Bytes of a string, and fewer or none where it ends."""
    return tf.strings.substr(data, tf.clip_by_value(start, 0, tf.strings.length(data)), length)


def _numbers(
    data: tf.Tensor, starts: tf.Tensor, length: int, little_endian: tf.Tensor | bool = False
) -> tf.Tensor:
    """The integers of `length` bytes at these places. Those of four bytes are signed."""
    starts = tf.clip_by_value(starts, 0, tf.strings.length(data))
    parts = tf.strings.substr(data, starts, tf.fill(tf.shape(starts), length))
    digits = tf.cast(tf.io.decode_raw(parts, tf.uint8, fixed_length=length), tf.int64)
    powers = 256 ** np.arange(length)
    return tf.cast(tf.reduce_sum(digits * tf.where(little_endian, powers, powers[::-1]), axis=-1), tf.int32)


def _number(
    data: tf.Tensor, start: tf.Tensor | int, length: int, little_endian: tf.Tensor | bool = False
) -> tf.Tensor:
    return _numbers(data, tf.reshape(start, [1]), length, little_endian)[0]


def _orientation(exif: tf.Tensor, xmp: tf.Tensor) -> tf.Tensor:
    little_endian = _part(exif, 0, 2) == "II"
    directory = _number(exif, 4, 4, little_endian)
    entries = directory + 2 + 12 * tf.range(tf.maximum(_number(exif, directory, 2, little_endian), 1))
    is_wanted = _numbers(exif, entries, 2, little_endian) == _ORIENTATION_TAG
    stated = tf.reduce_max(tf.where(is_wanted, _numbers(exif, entries + 8, 2, little_endian), -1))
    pattern = r'(?s).*?tiff:Orientation(?:="|>)(\d).*'
    in_xmp = tf.where(
        tf.strings.regex_full_match(xmp, pattern), tf.strings.regex_replace(xmp, pattern, r"\1"), "1"
    )
    return tf.where(stated >= 0, stated, tf.strings.to_number(in_xmp, tf.int32))


def upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Flip and turn an image as its orientation says.

    Args:
        image: Its pixels, of shape (height, width, 3).
        orientation: That of its `Header`.

    Returns:
        The image as a viewer shows it.
    """
    image = tf.cond(_is_among(orientation, 5, 6, 7, 8), lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    mirrored = tf.stack([_is_among(orientation, 3, 4, 7, 8), _is_among(orientation, 2, 3, 6, 7)])
    return tf.reverse(image, tf.boolean_mask([0, 1], mirrored))


def _is_among(value: tf.Tensor, *choices: int) -> tf.Tensor:
    return tf.reduce_any(value == tf.constant(choices))


def in_srgb(image: tf.Tensor, profile: tf.Tensor) -> tf.Tensor:
    """Convert an image's colours, as `tfrecords_tools.colour.in_srgb` does.

    Cameras and phones describe their colours by three curves and a matrix. The graph refuses any other kind
    of profile, such as a printer's.

    Args:
        image: uint8 RGB, of shape (height, width, 3).
        profile: That of its `Header`.

    Returns:
        The image in sRGB.
    """

    def converted() -> tf.Tensor:
        curves = tf.stack([_curve(profile, _tag(profile, f"{colour}TRC")) for colour in "rgb"])
        primaries = tf.stack([_decimals(profile, _tag(profile, f"{colour}XYZ") + 8, 3) for colour in "rgb"])
        srgb: Any = ImageCms.createProfile("sRGB")
        to_srgb = np.linalg.inv(
            [one[0] for one in (srgb.red_colorant, srgb.green_colorant, srgb.blue_colorant)]
        )
        matrix = tf.floor(primaries @ to_srgb * _ONE + 0.5)

        def convert(colours: tf.Tensor) -> tf.Tensor:
            levels = tf.gather(tf.reshape(curves, [-1]), tf.cast(colours, tf.int32) + [0, 256, 512])
            linear = tf.floor(tf.floor(levels * _ONE + 0.5) @ matrix / _ONE + 0.5)
            return tf.gather(_srgb_levels(), tf.cast(tf.clip_by_value(linear, 0, _ONE), tf.int32))

        moved = tf.abs(tf.cast(convert(PROBE_COLOURS), tf.int32) - PROBE_COLOURS.astype(np.int32))
        is_known = (_tag(profile, "rXYZ") > 0) & (_tag(profile, "rTRC") > 0) & (_tag(profile, "A2B0") == 0)
        refusal = "serving_jpeg cannot apply this JPEG's kind of colour profile. Convert it to sRGB."
        with tf.control_dependencies([tf.debugging.Assert(is_known, [refusal])]):
            return tf.where(tf.reduce_max(moved) > 1, convert(image), image)

    return tf.cond(profile != "", converted, lambda: image)


def _tag(profile: tf.Tensor, name: str) -> tf.Tensor:
    """Where a tag's data starts in a profile, or 0 if it has no such tag."""
    entries = 132 + 12 * tf.range(tf.clip_by_value(_number(profile, 128, 4), 1, 100))
    is_wanted = _numbers(profile, entries, 4) == int.from_bytes(name.encode())
    return tf.reduce_max(tf.where(is_wanted, _numbers(profile, entries + 4, 4), 0))


def _decimals(profile: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
    return tf.cast(_numbers(profile, start + 4 * tf.range(count), 4), tf.float64) / 65536


def _curve(profile: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """The linear light, from 0 to 1, of each of a channel's 256 levels. ICC.1 defines these forms."""
    level = tf.constant(np.arange(256) / 255)

    def parametric() -> tf.Tensor:
        form = _number(profile, start + 8, 2)
        g, a, b, c, d, e, f = tf.unstack(_decimals(profile, start + 12, 7))
        power = tf.maximum(a * level + b, 0) ** g
        forms = level**g, power, power + c, tf.where(level >= d, power, c * level)
        return tf.stack([*forms, tf.where(level >= d, power + e, c * level + f)])[tf.minimum(form, 4)]

    def tabulated() -> tf.Tensor:
        count = tf.clip_by_value(_number(profile, start + 8, 4), 0, 1 << 16)
        table = tf.cast(_numbers(profile, start + 12 + 2 * tf.range(count + 1), 2), tf.float64)
        place = level * tf.cast(tf.maximum(count - 1, 0), tf.float64)
        before, after = (
            tf.gather(table, tf.cast(side(place), tf.int32)) for side in (tf.floor, tf.math.ceil)
        )
        between = tf.floor(before + (after - before) * (place - tf.floor(place)) + 0.5) / 65535
        return tf.where(count > 1, between, tf.where(count == 1, level ** (table[0] / 256), level))

    return tf.cond(_part(profile, start, 4) == "para", parametric, tabulated)


def _srgb_levels() -> np.ndarray:
    """The 8-bit level of each amount of linear light in fixed point. Little CMS rounds to 16 bits first."""
    linear = np.arange(_ONE + 1) / _ONE
    encoded = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return np.asarray(np.floor(np.floor(encoded * 65535 + 0.5) / 257 + 0.5), np.uint8)

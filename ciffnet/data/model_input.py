"""From what a source loaded to what a model takes, in `keras.ops`, so that it runs on any engine's device.

The functions take one image. Each engine maps them over a batch in the way that suits its devices.
"""

from collections.abc import Mapping

import numpy as np
from keras import ops

from ciffnet.layers.base import Tensor


def only_casts(loaded: Mapping[str, Tensor]) -> bool:
    """Whether the stored values are the input already, but for their type."""
    return set(loaded) == {"stored"}


def model_input(loaded: Mapping[str, Tensor]) -> Tensor:
    """One row of a `sources.Loaded`, as float32."""
    image = loaded["stored"]
    if "taps" in loaded:
        image = resize(image, loaded["taps"], loaded["tap_weights"])
    if "warp" in loaded:
        image = warp(image, loaded["warp"])
    image = ops.cast(image, "float32")
    if "colours" in loaded:
        image = distort(image, loaded["colours"], loaded["kept"])
    if "scale" in loaded:
        image = image * loaded["scale"] + loaded["offset"]
    if "mask" in loaded:
        mask = warp(loaded["mask"], loaded["warp"]) if "warp" in loaded else loaded["mask"]
        image = ops.concatenate([image, ops.cast(mask, "float32") / 255], axis=-1)
    return image


def resize(image: Tensor, taps: Tensor, weights: Tensor) -> Tensor:
    """Apply `augment.resizing` to both axes of a square image."""
    for axis, shape in (0, (-1, 1, 1)), (1, (1, -1, 1)):
        image = sum(
            ops.cast(ops.take(image, taps[:, n], axis), "float32") * ops.reshape(weights[:, n], shape)
            for n in range(taps.shape[1])
        )
    return image


def warp(image: Tensor, matrix: Tensor) -> Tensor:
    """Sample a square image bilinearly at the points of one of `augment.transforms`, mirrored at the edges.

    Keras's own `affine_transform` has no XLA kernel under TensorFlow, and finds each point anew for each
    channel, which takes twice as long.
    """
    size = image.shape[0]
    steps = ops.arange(size, dtype="float32")

    def along(row: Tensor) -> tuple[Tensor, Tensor]:
        """For each new pixel, the old one before its point on this axis, and how far the point is past it."""
        point = row[0] * steps + row[1] * steps[:, None] + row[2] + 0.5
        point -= 2 * size * ops.floor(point / (2 * size))
        point = ops.clip(size - ops.abs(point - size) - 0.5, 0, size - 1)
        before = ops.minimum(ops.floor(point), size - 2)
        return ops.cast(before, "int32"), (point - before)[..., None]

    (x, across), (y, down) = along(matrix[:3]), along(matrix[3:])
    pixels = ops.reshape(image, (size * size, -1))
    top_left, top_right, bottom_left, bottom_right = (
        ops.cast(ops.take(pixels, y * size + x + step, 0), "float32") for step in (0, 1, size, size + 1)
    )
    top = top_left + (top_right - top_left) * across
    bottom = bottom_left + (bottom_right - bottom_left) * across
    return top + (bottom - top) * down


def distort(image: Tensor, colours: Tensor, kept: Tensor) -> Tensor:
    """Apply one of `augment.distortions`. An accelerator would round a matrix product to fewer bits."""
    image = sum(image[..., n, None] * colours[n] for n in range(3)) + colours[3]
    size = image.shape[0]
    cells = ((np.arange(size) + 0.5) * kept.shape[0] / size).astype(np.int32)
    return ops.clip(image, 0, 255) * ops.take(ops.take(kept, cells, 0), cells, 1)

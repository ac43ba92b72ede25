"""Augmentation: the numbers that describe each view of an image, and applying them on the device.

A view is one augmented form of an image. It is named by one integer, so any process can draw it again.
Keras's augmentation layers keep seeds of their own, and so could not repeat a view. The loader's threads draw
the numbers in NumPy. `model_input` applies them to one image, and each engine maps it over a batch.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np
from keras import ops

from ciffnet.config import MOST_TEST_TIME_VIEWS, Config
from ciffnet.layers.base import Tensor

PLAIN = 0  # the view that leaves an image as it is
DIHEDRAL = MOST_TEST_TIME_VIEWS  # Views below this are flips and quarter turns. Others seed a random warp.
_CELLS = 8  # along each side, for coarse dropout
_LUMA = np.array([0.299, 0.587, 0.114])
_FLIPS_AND_TURNS = np.array(
    [np.linalg.matrix_power([[0, -1], [1, 0]], turns) * [flip, 1] for turns in range(4) for flip in (1, -1)]
)


def transforms(views: np.ndarray, size: int, config: Config) -> np.ndarray:
    """Return each view's affine transform: flip, rotation, zoom and shift about the image's centre."""
    # All but the draws is done for the batch at once, since the loader's threads share one interpreter.
    draws = np.array([np.random.default_rng(view).uniform(-1, 1, 6) for view in views.tolist()])
    angle = np.radians(config.rotation) * draws[:, 0]
    linear = np.column_stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)]).reshape(-1, 2, 2)
    flips = np.sign(draws[:, 2:4]) if config.flip else 1
    linear *= ((1 + config.zoom * draws[:, 1:2]) * flips)[:, None]
    shift = config.shift * size * draws[:, 4:]
    dihedral = views < DIHEDRAL
    linear[dihedral], shift[dihedral] = _FLIPS_AND_TURNS[views[dihedral]], 0
    centre = np.full(2, (size - 1) / 2)
    return np.dstack([linear, centre + shift - linear @ centre]).reshape(-1, 6).astype(np.float32)


def distortions(views: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Return each view's colour transform (a 3×3 matrix and a row of offsets), and the cells it keeps."""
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


@cache
def resizing(side: int, size: int, largest_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the input pixels (taps) that make each output pixel along one axis, and their weights.

    The filter is a triangle, which widens when an image shrinks, so that it does not alias. Both arrays
    have the shape (size, taps), with as many taps as `largest_side` needs, so that sides can share a batch.
    """
    step = side / size
    radius, taps = max(step, 1), int(np.ceil(2 * max(largest_side / size, 1)))
    centres = (np.arange(size)[:, None] + 0.5) * step - 0.5
    pixels = np.floor(centres - radius) + 1 + np.arange(taps)
    weights = np.maximum(1 - np.abs(pixels - centres) / radius, 0)
    weights[(pixels < 0) | (pixels >= side)] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    return pixels.clip(0, side - 1).astype(np.int32), weights.astype(np.float32)


def only_casts(loaded: Mapping[str, Tensor]) -> bool:
    """Whether the stored values are the input already, but for their type."""
    return set(loaded) == {"stored"}


def model_input(loaded: Mapping[str, Tensor]) -> Tensor:
    """Turn one row of what a source loaded into what a model takes, as float32."""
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
    """Apply `resizing` to both axes of a square image."""
    for axis, shape in (0, (-1, 1, 1)), (1, (1, -1, 1)):
        image = sum(
            ops.cast(ops.take(image, taps[:, n], axis), "float32") * ops.reshape(weights[:, n], shape)
            for n in range(taps.shape[1])
        )
    return image


def warp(image: Tensor, matrix: Tensor) -> Tensor:
    """Sample a square image bilinearly at the points of one of `transforms`, mirrored at the edges.

    Keras's own `affine_transform` has no XLA kernel under TensorFlow, and finds each point anew for each
    channel, which takes twice as long.
    """
    size = image.shape[0]
    steps = ops.arange(size, dtype="float32")

    def along(row: Tensor) -> tuple[Tensor, Tensor]:
        """On one axis, return the input pixel before each sampled point, and the point's offset from it."""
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
    """Apply one of `distortions`. An accelerator would round a matrix product to fewer bits."""
    image = sum(image[..., n, None] * colours[n] for n in range(3)) + colours[3]
    size = image.shape[0]
    cells = ((np.arange(size) + 0.5) * kept.shape[0] / size).astype(np.int32)
    return ops.clip(image, 0, 255) * ops.take(ops.take(kept, cells, 0), cells, 1)

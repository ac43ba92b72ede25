"""The numbers that describe each view of an image. `model_input` applies them, on the device.

A view is named by one integer, so any process can draw it again. Keras's augmentation layers keep seeds of
their own, and so could not.
"""

from functools import cache

import numpy as np

from ciffnet.config import Config

PLAIN = 0  # the view that leaves an image as it is
DIHEDRAL = 8  # views below this are the flips and quarter turns; any other seeds a random warp
_CELLS = 8  # along each side, for coarse dropout
_LUMA = np.array([0.299, 0.587, 0.114])
_FLIPS_AND_TURNS = np.array(
    [np.linalg.matrix_power([[0, -1], [1, 0]], turns) * [flip, 1] for turns in range(4) for flip in (1, -1)]
)


def transforms(views: np.ndarray, size: int, config: Config) -> np.ndarray:
    """The affine transform of each view: flip, rotation, zoom and shift about the image's centre."""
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


@cache
def resizing(side: int, size: int, largest_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, the old pixels of which each new one is made, and their weights.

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

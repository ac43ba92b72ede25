"""An image's signature: a small description by which its copies can be recognised.

It has two parts. The *patches* describe the centre of a grey thumbnail, and the surroundings of a few
distinct spots, which a crop moves but keeps. The *detail* has a bit for each pixel that is lighter than its
neighbours. Neither changes with the image's brightness. Records and runs store signatures, so their meaning
is fixed.
"""

from functools import cache

import numpy as np
from PIL import Image

SIDE = 64  # of the thumbnail, whose pixels are the unit of all lengths here
CENTRE = (SIDE - 1) / 2
SPOTS = 8
# The first patches describe the centre, squeezed by these factors of height and width. They match a frame
# that was squashed from 4:3, 3:2, 16:9 or 3:4 with a copy of its centre square.
SQUEEZES = ((1, 1), (1, 3 / 4), (1, 2 / 3), (1, 9 / 16), (3 / 4, 1))
PATCHES = len(SQUEEZES) + SPOTS
# The eight flips and quarter turns, as matrices that act on (row, column).
_MIRRORS = [np.diag([down, across]) for down in (1, -1) for across in (1, -1)]
TURNS = np.array([*_MIRRORS, *(mirror[::-1] for mirror in _MIRRORS)], np.float32)
_RADII = (3.0, 5.5, 9.0, 14.0)  # A patch is sampled on these circles.
_ANGLES = 16
_REACH = 18  # of a patch, from its spot
_SPOT_MARGIN = 12  # Spots lie this far from the edges, so that a crop keeps them.
_FINE, _MEDIUM, _COARSE = 0.7, 1.8, 4.0  # deviations of the blurs whose differences are described
_FLAT = 0.05  # Detail fainter than this many grey levels counts as none.
_IMAGES_AT_ONCE = 32  # A batch of this size fits in the processor's cache.

SIGNATURE = np.dtype(
    [
        ("detail", np.uint8, (SIDE, SIDE // 8)),
        ("patches", np.int8, (PATCHES, len(_RADII) * _ANGLES)),  # each of length 127
        ("spots", np.uint8, (SPOTS, 2)),  # each one's row and column
        ("turns", np.uint8, (PATCHES,)),  # which of TURNS made each patch upright
    ]
)


def thumbnail(square: Image.Image) -> np.ndarray:
    """The grey levels from which `describe` works.

    Args:
        square: An image as the records hold it.

    Returns:
        A float array of shape (SIDE, SIDE).
    """
    grey = square.convert("L")
    grey = grey.reduce(max(grey.width // (2 * SIDE), 1))
    return np.asarray(grey.convert("F").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def describe(thumbnails: np.ndarray) -> np.ndarray:
    """Describe some images.

    Args:
        thumbnails: An array of shape (images, SIDE, SIDE).

    Returns:
        An array of one SIGNATURE for each image.
    """
    parts = np.array_split(thumbnails, len(thumbnails) // _IMAGES_AT_ONCE + 1)
    return np.concatenate([_describe(part) for part in parts])


def _describe(thumbnails: np.ndarray) -> np.ndarray:
    found = np.zeros(len(thumbnails), SIGNATURE)
    fine, medium, coarse = (blurred(thumbnails, deviation) for deviation in (_FINE, _MEDIUM, _COARSE))
    found["detail"] = np.packbits(fine - medium > _FLAT, axis=2)
    blobs = medium - coarse
    found["spots"] = spots = _strongest_spots(np.abs(blobs))
    # Dividing by the local contrast gives faint skin as much say as the lesion's edge.
    relief = blobs / np.sqrt(blurred(blobs * blobs, _COARSE) + _FLAT)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(relief, [(0, 0), (_REACH, _REACH), (_REACH, _REACH)]), (2 * _REACH + 1,) * 2, axis=(1, 2)
    )
    around_spots = windows[np.arange(len(found))[:, None], spots[..., 0], spots[..., 1]]
    of_spots = around_spots.reshape(len(found) * SPOTS, -1) @ _spot_sampling()
    of_centre = thumbnails.reshape(len(found), -1) @ _centre_sampling()
    patches = np.hstack([of_centre, of_spots.reshape(len(found), -1)])
    found["patches"], found["turns"] = _upright(patches.reshape(len(found), PATCHES, len(_RADII), _ANGLES))
    return found


def blurred(images: np.ndarray, deviation: float) -> np.ndarray:
    """Apply a Gaussian blur.

    Args:
        images: An array of shape (images, SIDE, SIDE).
        deviation: The Gaussian's, in pixels.

    Returns:
        An array of the same shape.
    """
    matrix = _blur_matrix(deviation)
    return np.asarray(matrix @ images @ matrix.T)


@cache
def _blur_matrix(deviation: float) -> np.ndarray:
    """At this size, two matrix products are quicker than a filter."""
    return _gaussians(np.arange(SIDE), np.arange(SIDE), deviation)


def _gaussians(centres: np.ndarray, pixels: np.ndarray, deviation: np.ndarray | float) -> np.ndarray:
    """For each centre, a row of weights that add up to 1."""
    weights = np.exp(-0.5 * ((pixels - centres[:, None]) / np.reshape(deviation, (-1, 1))) ** 2)
    weights[weights < 1e-6] = 0  # Products with subnormal numbers are very slow.
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _circles(pixels: np.ndarray, scale: float = 1) -> list[np.ndarray]:
    """The weights of the rows, and of the columns, in each sample of a patch. `pixels` count from its middle.

    Samples are blurred in proportion to their radius, so a patch changes little with the image's scale.
    """
    radius = scale * np.repeat(_RADII, _ANGLES)
    angle = np.resize(np.arange(_ANGLES) * 2 * np.pi / _ANGLES, len(radius))
    return [_gaussians(radius * wave(angle), pixels, 0.15 * radius) for wave in (np.sin, np.cos)]


def _as_matrix(down: np.ndarray, across: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("sy,sx->yxs", down, across).reshape(-1, len(down)))


@cache
def _spot_sampling() -> np.ndarray:
    """The matrix from the pixels around a spot to its patch."""
    return _as_matrix(*_circles(np.arange(-_REACH, _REACH + 1)))


@cache
def _centre_sampling() -> np.ndarray:
    """The matrix from a thumbnail to its centre's patches: squeezing, a band-pass filter and sampling."""
    pixels = np.arange(SIDE) - CENTRE
    down, across = _circles(pixels, scale=1.8)  # These patches cover most of the frame.
    matrices = []
    for height, width in SQUEEZES:
        medium, coarse = (
            _as_matrix(
                down @ _gaussians(height * pixels, pixels, height * blur),
                across @ _gaussians(width * pixels, pixels, width * blur),
            )
            for blur in (_MEDIUM, _COARSE)
        )
        matrices.append(medium - coarse)
    matrix = np.hstack(matrices)
    return np.where(np.abs(matrix) < 1e-9, 0, matrix)


def _strongest_spots(strength: np.ndarray) -> np.ndarray:
    """The rows and columns of each image's highest local maxima."""
    inner = strength[:, _SPOT_MARGIN - 1 : 1 - _SPOT_MARGIN, _SPOT_MARGIN - 1 : 1 - _SPOT_MARGIN]
    highest = np.maximum(np.maximum(inner[:, :-2], inner[:, 1:-1]), inner[:, 2:])
    highest = np.maximum(np.maximum(highest[..., :-2], highest[..., 1:-1]), highest[..., 2:])
    # An image with too few maxima makes up the number with other pixels, which rank below them all.
    peaks = np.where(inner[:, 1:-1, 1:-1] == highest, highest, highest - 1000).reshape(len(strength), -1)
    chosen = np.argpartition(peaks, -SPOTS, axis=1)[:, -SPOTS:]
    return np.stack(np.divmod(chosen, highest.shape[1]), axis=-1) + _SPOT_MARGIN


def _upright(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each patch in the one of its flips and turns that best fits a fixed template, and which one that is.

    `patches` has the shape (images, patches, circles, angles).
    """
    patches = patches - 0.7 * patches.mean(axis=-1, keepdims=True)  # Most spots have similar halos.
    patches /= np.sqrt(np.linalg.norm(patches, axis=-1, keepdims=True) + 1e-6)  # This evens out the circles.
    angle = np.arange(_ANGLES) * 2 * np.pi / _ANGLES
    circle = np.stack([np.sin(angle), np.cos(angle)])
    orders = np.einsum("ia,tij,jb->tab", circle, TURNS, circle).argmax(axis=1)  # of the samples, once turned
    template = sum(np.cos(harmonic * (angle - np.pi / 8)) for harmonic in (1, 2, 3))
    turns = (patches.sum(axis=2)[..., orders] @ template).argmax(axis=-1)
    upright = np.take_along_axis(patches, orders[turns][:, :, None], axis=-1).reshape(*turns.shape, -1)
    return np.rint(127 * upright / (np.linalg.norm(upright, axis=-1, keepdims=True) + 1e-6)), turns

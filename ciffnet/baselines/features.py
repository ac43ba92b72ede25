"""Images as bags: of colour statistics, or of a frozen backbone's feature map.

A backbone's instance is one of 4×4 cells of its map at 224 px, reduced to 32 principal components. The paper
never tried that.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ciffnet import backend
from ciffnet.config import Config, check_backbone
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.images.pixels import eight_bit_rgb, from_array

GRID = 4
_COLOUR_SIZE = 128
_BACKBONE_SIZE = 224
_COMPONENTS = 32
_BATCH_SIZE = 32


def colour_features(image: Image.Image | ArrayLike, grid: int = GRID) -> np.ndarray:
    """Turn an image into a bag of colour statistics.

    The image, at 128×128, is cut into grid×grid cells. An instance is an interior cell's means and
    variances of R, G and B, then by how much those of the cells above, below, left and right exceed them.

    Args:
        image: A Pillow image, or an RGB array: integers from 0 to 255, uint16, or floats from 0 to 1.
        grid: The number of cells along each side, from 3 to 128.

    Returns:
        An array of shape ((grid − 2)², 30).

    Examples:
        >>> from PIL import Image
        >>> colour_features(Image.new("RGB", (600, 450), "tan")).shape
        (4, 30)
    """
    pixels = np.asarray(eight_bit_rgb(image) if isinstance(image, Image.Image) else image)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not 3 <= grid <= _COLOUR_SIZE:
        raise ValueError(f"Needs an RGB image and a grid from 3 to 128, not shape {pixels.shape} and {grid}.")
    if pixels.dtype == np.uint16:
        pixels = np.asarray(from_array(pixels))
    if np.issubdtype(pixels.dtype, np.integer):
        pixels = pixels / 255
    if not -1 < pixels.min() <= pixels.max() < 2:  # Resizing may have taken floats a little past 0 and 1.
        raise ValueError("Needs integers from 0 to 255, uint16, or floats from 0 to 1. Scale the image.")
    side = _COLOUR_SIZE // grid
    pixels = _resized(pixels, side * grid)
    blocks = pixels.reshape(grid, side, grid, side, 3).transpose(0, 2, 4, 1, 3).reshape(grid, grid, 3, -1)
    cells = np.dstack([blocks.mean(axis=-1, dtype=float), blocks.var(axis=-1, dtype=float)])
    own = cells[1:-1, 1:-1]
    neighbours = cells[:-2, 1:-1], cells[2:, 1:-1], cells[1:-1, :-2], cells[1:-1, 2:]
    return np.dstack([own, *(cell - own for cell in neighbours)]).reshape(-1, 30)


def _resized(pixels: np.ndarray, size: int) -> np.ndarray:
    """Pillow resizes floats only one channel at a time."""
    if pixels.shape[:2] == (size, size):
        return pixels
    channels = [Image.fromarray(pixels[..., n].astype(np.float32)) for n in range(3)]
    return np.dstack([np.asarray(one.resize((size, size), Image.Resampling.BICUBIC)) for one in channels])


class FeatureExtractor(NamedTuple):
    """Turns images into bags, by their colours or by a backbone."""

    name: str
    size: int  # the side of the images that it takes
    cells: list[tuple[int, int]]  # each instance's row and column in the GRID
    components: int | None  # for the BagScaler
    extract: Callable[[np.ndarray], np.ndarray]  # maps a batch of images from 0 to 1 to their bags

    def bags(self, image: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        """The bags of `image(0)` to `image(count - 1)`."""
        batches = []
        with progress(f"Computing {self.name} features", count) as advance:
            for start in range(0, count, _BATCH_SIZE):
                rows = range(start, min(start + _BATCH_SIZE, count))
                batches.append(self.extract(np.stack([image(row) for row in rows])))
                advance(len(rows))
        return np.concatenate(batches)


class LabelledImages(NamedTuple):
    """The images that an experiment learns from, by row."""

    names: Sequence[str]
    labels: np.ndarray
    read: Callable[[int], np.ndarray]  # from 0 to 1, at the extractor's size


def make_extractor(backbone: str | None, seed: int, depths: int = 1) -> FeatureExtractor:
    """The features of this backbone, or of colours if there is none."""
    if not 1 <= depths <= (9 if backbone else 1):
        raise InputError("--depths must be from 1 to 9, and goes with --backbone.")
    if backbone is None:
        interior = list(product(range(1, GRID - 1), range(1, GRID - 1)))
        return FeatureExtractor("colour", _COLOUR_SIZE, interior, None, _colour_bags)
    config = Config().updated({"backbone": backbone})
    check_backbone(config)
    engine = backend.start()
    # This imports Keras, which must wait until the backend has been chosen.
    from ciffnet.baselines.backbone_cells import BackboneCells

    cells = BackboneCells(
        engine, config.updated({"size": _BACKBONE_SIZE, "depths": depths, "seed": seed}), GRID
    )
    all_cells = list(product(range(GRID), range(GRID)))
    name = backbone.rstrip("/").rpartition("/")[2]
    if depths > 1:
        name += f"-{depths}-depths"
    return FeatureExtractor(name, _BACKBONE_SIZE, all_cells, _COMPONENTS, cells)


def _colour_bags(images: np.ndarray) -> np.ndarray:
    return np.stack([colour_features(image) for image in images])

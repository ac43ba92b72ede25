"""Images as bags: of colour statistics, or of a frozen backbone's feature map."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ciffnet.config import Config, check_backbone
from ciffnet.runtime import engines
from ciffnet_support.errors import InputError
from ciffnet_support.terminal import progress

GRID = 4
_COLOUR_SIZE = 128
_BACKBONE_SIZE = 224
_COMPONENTS = 32


def colour_features(image: Image.Image | ArrayLike, grid: int = GRID) -> np.ndarray:
    """A bag of shape ((grid − 2)², 30) from a Pillow image, or an RGB array in uint8 or from 0 to 1.

    The image, at 128×128, is cut into grid×grid cells. An instance is an interior cell's means and
    variances of R, G and B, then by how much those of the cells above, below, left and right exceed them.
    """
    pixels = np.asarray(image.convert("RGB") if isinstance(image, Image.Image) else image)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not 3 <= grid <= _COLOUR_SIZE:
        raise ValueError(f"Needs an RGB image and a grid from 3 to 128, not shape {pixels.shape} and {grid}.")
    pixels = pixels / 255 if np.issubdtype(pixels.dtype, np.integer) else pixels
    side = _COLOUR_SIZE // grid
    if pixels.shape[:2] != (side * grid,) * 2:
        planes = (Image.fromarray(pixels[..., n].astype(np.float32)) for n in range(3))
        pixels = np.dstack(
            [np.asarray(plane.resize((side * grid,) * 2, Image.Resampling.BICUBIC)) for plane in planes]
        )
    blocks = pixels.reshape(grid, side, grid, side, 3).transpose(0, 2, 4, 1, 3).reshape(grid, grid, 3, -1)
    cells = np.dstack([blocks.mean(axis=-1, dtype=float), blocks.var(axis=-1, dtype=float)])
    own = cells[1:-1, 1:-1]
    neighbours = cells[:-2, 1:-1], cells[2:, 1:-1], cells[1:-1, :-2], cells[1:-1, 2:]
    return np.dstack([own, *(cell - own for cell in neighbours)]).reshape(-1, 30)


class Describer(NamedTuple):
    """One kind of features."""

    name: str
    size: int
    cells: list[tuple[int, int]]  # each instance's row and column in the GRID
    components: int | None  # for the BagScaler
    describe: Callable[[np.ndarray], np.ndarray]  # images from 0 to 1, to bags

    def bags(self, image: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        found = []
        with progress(f"Computing {self.name} features", count) as advance:
            for start in range(0, count, 32):
                found.append(
                    self.describe(np.stack([image(n) for n in range(start, min(start + 32, count))]))
                )
                advance(len(found[-1]))
        return np.concatenate(found)


def describer(backbone: str | None, seed: int, depths: int = 1) -> Describer:
    if not 1 <= depths <= (9 if backbone else 1):
        raise InputError("--depths must be from 1 to 9, and goes with --backbone.")
    if backbone is None:
        interior = list(product(range(1, GRID - 1), range(1, GRID - 1)))
        return Describer(
            "colour", _COLOUR_SIZE, interior, None, lambda x: np.stack(list(map(colour_features, x)))
        )
    config = Config().updated({"backbone": backbone})
    check_backbone(config)
    engine = engines.start()
    from ciffnet.baselines.backbone_cells import BackboneCells

    cells = BackboneCells(
        engine, config.updated({"size": _BACKBONE_SIZE, "depths": depths, "seed": seed}), GRID
    )
    every = list(product(range(GRID), range(GRID)))
    name = backbone.rstrip("/").rpartition("/")[2] + f"-{depths}-depths" * (depths > 1)
    return Describer(name, _BACKBONE_SIZE, every, _COMPONENTS, cells)

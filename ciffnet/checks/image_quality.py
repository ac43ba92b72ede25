"""How sharp an image is, how much it shows, and what grain it has."""

from typing import NamedTuple

import numpy as np
from PIL import Image

LARGEST_SIDE = 128  # Finer detail than this tells more of the camera than of the focus.
_COARSER = 4
# Rounding and JPEG give even a smooth image about this variance of the Laplacian, before any shrinking.
_STORAGE_NOISE = 2.5
_QUANTILES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_GREY_UNIT = 64  # In these, brightness varies about as much as the logarithms do.
_FAINTEST = 0.3  # grey levels, which keep the logarithm of a flat area finite


class Quality(NamedTuple):
    """What the grey levels and their Laplacian say, at one side and at a quarter of it.

    Attributes:
        sharpness: The fine Laplacian's spread over the coarse one's. A faint lesion lowers both, and blur
            lowers the first far more.
        contrast: The standard deviation of the coarse grey levels.
        texture: Five quantiles each of the coarse grey levels, and of the logarithm of the size of four
            Laplacians: those two, and the coarse ones of red less green and green less blue. Skin has some
            grain everywhere, where a page or a scene has flat areas and hard edges. Hue plays no part.
        colours: The mean red, green and blue of the frame without its edges, and then of its centre.
    """

    sharpness: float
    contrast: float
    texture: np.ndarray
    colours: np.ndarray


def measure_quality(pixels: np.ndarray, side: int) -> Quality:
    """Measure a square RGB image, which is first resized to `side` so that all sizes are comparable."""
    image = Image.fromarray(pixels)
    grey = image.convert("L").convert("F").resize((side, side), Image.Resampling.BILINEAR)
    coarse_grey = np.asarray(grey.reduce(_COARSER))
    fine, coarse = _laplacian(np.asarray(grey)), _laplacian(coarse_grey)
    fine_detail = max(float(fine.var()) - _STORAGE_NOISE * side / len(pixels), 0)
    coarse_detail = float(coarse.var())
    sharpness = (fine_detail / coarse_detail) ** 0.5 if coarse_detail else 0.0
    colours = np.asarray(image.resize(coarse_grey.shape, Image.Resampling.BOX, reducing_gap=1), np.float32)
    edges = fine[::2, ::2], coarse, *np.moveaxis(_laplacian(np.diff(colours, axis=-1)), -1, 0)
    grain = [np.log(_quantiles(np.abs(one)) + _FAINTEST) for one in edges]
    texture = np.concatenate([_quantiles(coarse_grey) / _GREY_UNIT, *grain])
    margins = len(colours) // 8, len(colours) * 5 // 16
    inner = (colours[margin : len(colours) - margin, margin : len(colours) - margin] for margin in margins)
    means = np.array([part.mean(axis=(0, 1)) for part in inner])
    return Quality(sharpness, float(coarse_grey.std()), texture, means)


def _laplacian(grey: np.ndarray) -> np.ndarray:
    around = grey[2:, 1:-1] + grey[:-2, 1:-1] + grey[1:-1, 2:] + grey[1:-1, :-2]
    return np.asarray(around - 4 * grey[1:-1, 1:-1])


def _quantiles(values: np.ndarray) -> np.ndarray:
    """Sorting takes a fraction of the time of `np.quantile`."""
    return np.asarray(np.sort(values, axis=None)[(_QUANTILES * values.size).astype(int)])

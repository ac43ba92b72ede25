"""The measures of a heat map, and the maps that need no model. Arrays hold square images, one to a row."""

import numpy as np
from PIL import Image
from scipy.stats import spearmanr

CROP = 2 / 3  # of the side, which takes the image's centre to a quarter of the crop's side from two edges
DELETED = (0.1, 0.3)  # shares of the image
_COVER = (0.03, 0.5)  # the least and most of a crop that its lesion may cover
_LEAST_OFFSET = 0.15  # of the lesion's centroid from the crop's centre, as a share of the side
_BLOB = 0.2  # the standard deviation of the fixed blob, as a share of the side
REACH = 0.08  # the standard deviation of the surroundings that fill a hole, and of random heat's patches


def resized(picture: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize((side, side), Image.Resampling.BILINEAR))


def gaussian_weights(length: int, deviation: float) -> np.ndarray:
    """Each row averages the places about its own, with no cut-off. The deviation is a share of the length."""
    places = np.arange(length) / length
    weights = np.exp(-0.5 * ((places[:, None] - places) / deviation) ** 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def blurred(maps: np.ndarray, deviation: float) -> np.ndarray:
    """Over the last two axes."""
    weights = gaussian_weights(maps.shape[-1], deviation)
    return np.asarray(weights @ maps @ weights.T)


def corner(picture: np.ndarray, number: int) -> np.ndarray:
    """One picture's crop at a corner, from 0 at the top left to 3. A crop adds no border and no pixel."""
    side = round(CROP * len(picture))
    top, left = (np.array(divmod(number, 2)) * (len(picture) - side)).tolist()
    return picture[top : top + side, left : left + side]


def is_off_centre(mask: np.ndarray) -> bool:
    """Whether one mask, of booleans, lies away from the centre, and leaves room to miss it."""
    if not _COVER[0] <= mask.mean() <= _COVER[1]:
        return False
    centroid = (np.argwhere(mask).mean(axis=0) + 0.5) / len(mask)
    return bool(np.hypot(*(centroid - 0.5)) >= _LEAST_OFFSET)


def share_inside(heat: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """A map without heat counts as even heat, here and in the pointing game."""
    heat = np.where(heat.any(axis=(1, 2), keepdims=True), heat, 1)
    return np.asarray((heat * masks).sum(axis=(1, 2)) / heat.sum(axis=(1, 2)))


def points_inside(heat: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """The pointing game: whether the hottest place is in the mask. Places that tie share the point."""
    return share_inside(heat == heat.max(axis=(1, 2), keepdims=True), masks)


def hottest(heat: np.ndarray, share: float, tie_breaker: np.ndarray) -> np.ndarray:
    """Where the hottest `share` of each map's places are. Every map gives up the same area."""
    flat = len(heat), -1
    ranks = np.lexsort((-tie_breaker.reshape(flat), -heat.reshape(flat))).argsort(axis=1)
    return np.asarray(ranks < round(share * ranks.shape[1])).reshape(heat.shape)


def deleted(images: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """The images with their holes filled from the surroundings, since a flat patch's edge moves a score."""
    kept = 1 - np.array([resized(one.astype(np.float32), images.shape[1]) for one in holes])[:, None]
    planes = np.moveaxis(images, -1, 1)
    filling = blurred(planes * kept, REACH) / blurred(kept, REACH)
    return np.asarray(np.moveaxis(kept * planes + (1 - kept) * filling, 1, -1).round(), np.uint8)


def rank_correlations(heat: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of each pair of maps in which neither is flat."""
    pairs = zip(heat, other, strict=True)
    return np.array([spearmanr(a.ravel(), b.ravel())[0] for a, b in pairs if np.ptp(a) and np.ptp(b)])


def random_heat(count: int, side: int, rng: np.random.Generator) -> np.ndarray:
    """Smooth noise. It is cut from a larger field, since a blur leaves more variance at the edges."""
    noise = blurred(rng.normal(size=(count, 2 * side, 2 * side)), REACH / 2)
    return noise[:, side // 2 : side // 2 + side, side // 2 : side // 2 + side]


def baselines(images: np.ndarray, side: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Maps that know nothing of the model. As in a model's, what is negative is no heat."""
    bell = np.exp(-0.5 * (np.linspace(-0.5, 0.5, side) / _BLOB) ** 2)
    brightness = blurred(np.array([resized(one, side) for one in images]).mean(axis=-1), 0.03)
    return {
        "blob": np.broadcast_to(np.outer(bell, bell), brightness.shape),
        "random": random_heat(len(images), side, rng),
        "darkness": brightness.mean(axis=(1, 2), keepdims=True) - brightness,
    }

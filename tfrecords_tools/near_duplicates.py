"""Finding the pictures of one set that are resized or re-encoded copies of another's.

A copy keeps its original's coarse outline almost exactly. Since lesions are alike in outline, the fine detail
of the whole frame, such as pores and hairs, must agree too. A plain disc or ramp has no such detail, and
agrees with any other as well as with its own mirror image, so a copy must agree better than that.
"""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from joblib import cpu_count
from PIL import Image
from scipy.fft import dctn

from ciffnet_support.terminal import progress
from tfrecords_tools.records import Records

SIDE = 32
# A picture's framings are its whole, and its centre square if it was squashed from 4:3, 3:2 or 16:9.
FRAMING_WIDTHS = (1, 3 / 4, 2 / 3, 9 / 16)
# A copy reaches either of these pairs of cosines, of outline and of detail. The first allows for detail that
# compression wore away, and the second for a frame cut a little differently.
# experiments/near_duplicates.py measures what they find.
THRESHOLDS = ((0.997, 0.2), (0.95, 0.7))
_BEYOND_SYMMETRY = 0.2
_FREQUENCIES = 8
_FLAT = 0.1  # Detail fainter than this many grey levels counts as none.
_ORDERS = 12
_NEIGHBOURS = 3
_MOST_DIFFERING_BITS = 16
_IMAGES_AT_ONCE = 128
_PAIRS_AT_ONCE = 1 << 16


class Signatures(NamedTuple):
    """What is compared of each framing of each picture.

    Attributes:
        outline: (pictures, framings, 63) unit vectors of the lowest spatial frequencies.
        detail: (pictures, framings, 2, words) bits for the pixels that are lighter, and darker, than their
            neighbours. Signs give faint skin as much say as the lesion's edge.
        symmetry: (pictures, framings) cosines of the detail with that of its likest mirror image.
    """

    outline: np.ndarray
    detail: np.ndarray
    symmetry: np.ndarray


def copies_between(ours: Records, theirs: Records) -> np.ndarray:
    """Pairs of a row of `ours` and a row of `theirs` that show the same picture."""
    side = min(SIDE, ours.manifest.size, theirs.manifest.size)
    return matches(signatures(ours.jpeg, len(ours), side), signatures(theirs.jpeg, len(theirs), side))


def signatures(jpeg: Callable[[int], bytes], count: int, side: int = SIDE) -> Signatures:
    """The signatures of `jpeg(0)` to `jpeg(count - 1)`, from grey thumbnails of `side` pixels."""

    def some(start: int) -> Signatures:
        rows = range(start, min(start + _IMAGES_AT_ONCE, count))
        return _describe(np.array([_thumbnails(jpeg(row), side) for row in rows]))

    parts = []
    with ThreadPoolExecutor(min(cpu_count(), 8)) as pool, progress("Looking for copies", count) as advance:
        for part in pool.map(some, range(0, count, _IMAGES_AT_ONCE)):
            parts.append(part)
            advance(len(part.outline))
    return Signatures(*map(np.concatenate, zip(*parts, strict=True)))


def _thumbnails(jpeg: bytes, side: int) -> np.ndarray:
    image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
    reduced = image.draft("L", (3 * side, 3 * side))
    _, _, width, height = reduced[1] if reduced else (0, 0, *image.size)
    grey = image.convert("F")
    boxes = [(width * (1 - share) / 2, 0, width * (1 + share) / 2, height) for share in FRAMING_WIDTHS]
    return np.array([np.asarray(grey.resize((side, side), Image.Resampling.BICUBIC, box)) for box in boxes])


def _describe(thumbnails: np.ndarray) -> Signatures:
    """`thumbnails` has the shape (pictures, framings, side, side)."""
    detail = _detail(thumbnails)
    mirrored = [_correlation(detail, _detail(np.flip(thumbnails, axis))) for axis in (2, 3)]
    return Signatures(_outline(thumbnails), detail, np.maximum(*mirrored))


def _outline(thumbnails: np.ndarray) -> np.ndarray:
    low = dctn(thumbnails, axes=(2, 3), norm="ortho")[..., :_FREQUENCIES, :_FREQUENCIES]
    # Weighting by frequency keeps the dark spot in the middle, which all pictures have, from dominating.
    weights = np.hypot(*np.mgrid[:_FREQUENCIES, :_FREQUENCIES]).astype(np.float32)
    outline = (low * weights).reshape(*thumbnails.shape[:2], -1)[..., 1:]  # The first is the brightness.
    outline /= np.maximum(np.linalg.norm(outline, axis=2, keepdims=True), 1e-6)
    return np.asarray(outline)


def _detail(thumbnails: np.ndarray) -> np.ndarray:
    above, below = thumbnails[..., :-2, 1:-1], thumbnails[..., 2:, 1:-1]
    left, right = thumbnails[..., 1:-1, :-2], thumbnails[..., 1:-1, 2:]
    relief = thumbnails[..., 1:-1, 1:-1] - (above + below + left + right) / 4
    relief = relief.reshape(*thumbnails.shape[:2], 1, -1)
    bits = np.concatenate([relief > _FLAT, relief < -_FLAT], axis=2)
    to_whole_words = -bits.shape[3] % 64
    bits = np.pad(bits, [(0, 0), (0, 0), (0, 0), (0, to_whole_words)])
    return np.packbits(bits, axis=3).view(np.uint64)


def matches(ours: Signatures, theirs: Signatures) -> np.ndarray:
    """The sorted pairs of pictures, ours first, of which one is a framing of the other."""
    found = [_framings_among(ours, theirs), _framings_among(theirs, ours)[:, ::-1]]
    return np.unique(np.concatenate(found), axis=0)


def _framings_among(framed: Signatures, whole: Signatures) -> np.ndarray:
    """Pairs of a picture of `framed`, and a picture of `whole` that is one of its framings."""
    # These have a row for each framing of each picture.
    outline = framed.outline.reshape(-1, *framed.outline.shape[2:])
    detail = framed.detail.reshape(-1, *framed.detail.shape[2:])
    pairs = _candidates(outline, whole.outline[:, 0])
    is_copy = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        framing, other = pairs[part].T
        coarse = np.einsum("ij,ij->i", outline[framing], whole.outline[other, 0])
        fine = _correlation(detail[framing], whole.detail[other, 0])
        for least_coarse, least_fine in THRESHOLDS:
            is_copy[part] |= (coarse >= least_coarse) & (fine >= least_fine)
        symmetry = np.minimum(framed.symmetry.ravel()[framing], whole.symmetry[other, 0])
        is_copy[part] &= fine >= symmetry + _BEYOND_SYMMETRY
    framing, other = pairs[is_copy].T
    return np.column_stack([framing // framed.outline.shape[1], other])


def _candidates(queries: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Pairs of outlines that are close enough for some threshold, found without trying all.

    Outlines are sorted by their sides of random hyperplanes, and each query meets a fixed number of
    neighbours in that order. So the work is n log n, however alike the pictures are.
    """
    rng = np.random.default_rng(0)
    among = np.ascontiguousarray(among)
    least = min(outline for outline, _ in THRESHOLDS)
    found = []
    for _ in range(_ORDERS):
        planes = rng.standard_normal((queries.shape[1], 64), np.float32)
        codes, query_codes = _sides(among, planes), _sides(queries, planes)
        order = np.argsort(codes, kind="stable")
        query_order = np.argsort(query_codes)  # Sorted queries are quicker to look up.
        codes, query_codes = codes[order], query_codes[query_order]
        places = np.searchsorted(codes, query_codes)
        for step in range(-_NEIGHBOURS, _NEIGHBOURS):
            near = (places + step).clip(0, len(codes) - 1)
            hopeful = np.bitwise_count(codes[near] ^ query_codes) <= _MOST_DIFFERING_BITS
            query, other = query_order[hopeful], order[near[hopeful]]
            close = np.einsum("ij,ij->i", queries[query], among[other]) >= least
            # Each pair becomes one number, so that repeats are quick to remove.
            found.append(query[close] * len(among) + other[close])
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), len(among)))


def _sides(vectors: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """For each vector, a number whose 64 bits say on which side of each plane it lies."""
    return np.packbits(vectors @ planes > 0, axis=1).view(">u8")[:, 0].astype(np.uint64)


def _correlation(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The cosine of two details' signs. A picture that is nearly blank correlates with nothing."""

    def count(bits: np.ndarray) -> np.ndarray:
        return np.bitwise_count(bits).sum(axis=(-2, -1), dtype=np.int64)

    agreeing = count(one & other)
    opposed = count(one & other[..., ::-1, :])
    quarter_of_the_bits = one.shape[-1] * 64 / 4
    return (agreeing - opposed) / np.maximum(np.sqrt(count(one) * count(other)), quarter_of_the_bits)

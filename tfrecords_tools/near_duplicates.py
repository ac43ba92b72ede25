"""Finding the pictures of one set that are resized or re-encoded copies of another's.

A copy keeps its original's coarse outline almost exactly. Since lesions are alike in outline, the fine detail
of the whole frame, such as pores and hairs, must agree too.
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
# A picture is viewed whole, and as the centre square of a 4:3, 3:2 or 16:9 frame that was squashed.
VIEW_WIDTHS = (1, 3 / 4, 2 / 3, 9 / 16)
# A copy reaches either of these pairs of cosines, of outline and of detail. The first allows for detail that
# compression wore away, and the second for a frame cut a little differently.
# experiments/near_duplicates.py measures what they find.
THRESHOLDS = ((0.997, 0.2), (0.95, 0.7))
_FREQUENCIES = 8
_FLAT = 0.1  # Detail fainter than this many grey levels counts as none.
_ORDERS = 12
_NEIGHBOURS = 3
_MOST_DIFFERING_BITS = 16
_IMAGES_AT_ONCE = 128


class Signatures(NamedTuple):
    """Of each view of each picture.

    Attributes:
        outline: (pictures, views, 63) unit vectors of the lowest spatial frequencies.
        detail: (pictures, views, 2, words) bits for the pixels that are lighter, and darker, than their
            neighbours. Signs give faint skin as much say as the lesion's edge.
    """

    outline: np.ndarray
    detail: np.ndarray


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
    boxes = [(width * (1 - share) / 2, 0, width * (1 + share) / 2, height) for share in VIEW_WIDTHS]
    return np.array([np.asarray(grey.resize((side, side), Image.Resampling.BICUBIC, box)) for box in boxes])


def _describe(views: np.ndarray) -> Signatures:
    low = dctn(views, axes=(2, 3), norm="ortho")[..., :_FREQUENCIES, :_FREQUENCIES]
    # Weighting by frequency keeps the dark spot in the middle, which all pictures have, from dominating.
    weights = np.hypot(*np.mgrid[:_FREQUENCIES, :_FREQUENCIES]).astype(np.float32)
    outline = (low * weights).reshape(*views.shape[:2], -1)[..., 1:]
    outline /= np.maximum(np.linalg.norm(outline, axis=2, keepdims=True), 1e-6)
    around = views[..., :-2, 1:-1] + views[..., 2:, 1:-1] + views[..., 1:-1, :-2] + views[..., 1:-1, 2:]
    relief = (views[..., 1:-1, 1:-1] - around / 4).reshape(*views.shape[:2], 1, -1)
    bits = np.concatenate([relief > _FLAT, relief < -_FLAT], axis=2)
    bits = np.pad(bits, [(0, 0)] * 3 + [(0, -bits.shape[3] % 64)])
    return Signatures(outline, np.packbits(bits, axis=3).view(np.uint64))


def matches(ours: Signatures, theirs: Signatures) -> np.ndarray:
    """The sorted pairs of pictures, ours first, of which one is a view of the other."""
    found = [_views_among(ours, theirs), _views_among(theirs, ours)[:, ::-1]]
    return np.unique(np.concatenate(found), axis=0)


def _views_among(viewed: Signatures, whole: Signatures) -> np.ndarray:
    """Pairs of a picture of `viewed`, and a picture of `whole` that is one of its views."""
    outline, detail = (array.reshape(-1, *array.shape[2:]) for array in viewed)
    pairs = _candidates(outline, whole.outline[:, 0])
    kept = [pairs[:0]]
    for start in range(0, len(pairs), 1 << 16):
        view, other = (part := pairs[start : start + (1 << 16)]).T
        coarse = np.einsum("ij,ij->i", outline[view], whole.outline[other, 0])
        fine = _correlation(detail[view], whole.detail[other, 0])
        kept.append(part[np.any([(coarse >= least[0]) & (fine >= least[1]) for least in THRESHOLDS], axis=0)])
    return np.concatenate(kept) // [viewed.outline.shape[1], 1]


def _candidates(queries: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Pairs of outlines that are close enough for some threshold, found without trying all.

    Outlines are sorted by their sides of random hyperplanes, and each query meets a fixed number of
    neighbours in that order. So the work is n log n, however alike the pictures are.
    """
    rng, found = np.random.default_rng(0), []
    among, least = np.ascontiguousarray(among), min(outline for outline, _ in THRESHOLDS)
    for _ in range(_ORDERS):
        planes = rng.standard_normal((queries.shape[1], 64), np.float32)
        asked, codes = (
            np.packbits(vectors @ planes > 0, axis=1).view(">u8")[:, 0].astype(np.uint64)
            for vectors in (queries, among)
        )
        order, turns = np.argsort(codes, kind="stable"), np.argsort(asked)
        codes, asked = codes[order], asked[turns]
        places = np.searchsorted(codes, asked)
        for step in range(-_NEIGHBOURS, _NEIGHBOURS):
            near = (places + step).clip(0, len(codes) - 1)
            hopeful = np.bitwise_count(codes[near] ^ asked) <= _MOST_DIFFERING_BITS
            query, other = turns[hopeful], order[near[hopeful]]
            close = np.einsum("ij,ij->i", queries[query], among[other]) >= least
            found.append(query[close] * len(among) + other[close])
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), len(among)))


def _correlation(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The cosine of two details' signs. A picture that is nearly blank correlates with nothing."""

    def count(bits: np.ndarray) -> np.ndarray:
        return np.bitwise_count(bits).sum(axis=(1, 2), dtype=np.int64)

    fewest = one.shape[2] * 64 / 4
    return (count(one & other) - count(one & other[:, ::-1])) / np.maximum(
        np.sqrt(count(one) * count(other)), fewest
    )

"""Finding copies of an image that were saved again, resized, flipped, turned, brightened or cropped.

Similar patches suggest, for each image, one other to compare it with, and how the two might lie on each
other. Lesions are alike in outline, so the pair counts only if, once aligned, their fine detail agrees over
the whole frame. `python -m experiments.copies` measures what is found, and at what cost.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
from joblib import cpu_count
from numpy.fft import irfft2, rfft2
from threadpoolctl import threadpool_limits

from tfrecords_tools.links.groups import connected
from tfrecords_tools.links.signatures import CENTRE, PATCHES, SIDE, SPOTS, SQUEEZES, TURNS, blurred

# Copies mostly correlate by over 0.7, and different lesions by under 0.35.
_LEAST_CORRELATION = 0.42
_BEYOND_SYMMETRY = 0.1  # A copy must correlate by this much more than the image's own mirror image does.
# Something that many images share, such as a printed scale, could chain them all together. So in a set of
# more copies than this, only the sure pairs count.
_MOST_LIKELY_COPIES, _SURE_CORRELATION = 50, 0.75
_LEAST_SIMILARITY = 0.6  # of two patches that suggest a pair
_LEAST_SUPPORT = 2.0  # with which a suggested pair is worth aligning
_PLACE_WEIGHT = 0.3  # of a patch's place beside its values, since a crop moves it only a little
_MOST_ZOOM = 0.17  # that a crop of 15% gives
_TREES, _LEAF = 5, 512  # Each patch meets about so many others in each of so many random trees.
_WINDOWS = (7, 12, 20, 40)  # The alignment grows from the patch outwards, over windows of these deviations.
_STEP = 1.5  # Differences between neighbours overstate the slopes of noisy detail, so steps are lengthened.
_FULL_GRAIN = 0.03  # Stronger grain counts no more than this.
_LEAST_VARIANCE = 0.15  # A frame with less grain than this is nearly blank, and its correlations are lowered.
_MOST_THREADS = 8


class _Patches(NamedTuple):
    """Patches of some images. Places and squeezes are those in the image as `turn` has made it upright."""

    signatures: np.ndarray  # of all the set's images
    image: np.ndarray
    number: np.ndarray  # within the image

    @classmethod
    def of(cls, signatures: np.ndarray, images: np.ndarray) -> Self:
        return cls(signatures, images.repeat(PATCHES), np.tile(np.arange(PATCHES), len(images)))

    def take(self, chosen: np.ndarray | slice) -> "_Patches":
        return _Patches(self.signatures, self.image[chosen], self.number[chosen])

    @property
    def values(self) -> np.ndarray:
        return self.signatures["patches"][self.image, self.number]

    @property
    def turn(self) -> np.ndarray:
        return self.signatures["turns"][self.image, self.number]

    @property
    def place(self) -> np.ndarray:
        """The row and column, from the frame's centre."""
        spot = self.number - len(SQUEEZES)
        stored = self.signatures["spots"][self.image, spot] - np.float32(CENTRE)
        return np.einsum("ni,nij->nj", stored * (spot >= 0)[:, None], TURNS[self.turn])

    @property
    def squeeze(self) -> np.ndarray:
        stored = np.array([*SQUEEZES, *[(1, 1)] * SPOTS], np.float32)[self.number]
        return np.einsum("ni,nij->nj", stored, np.abs(TURNS)[self.turn])

    def vectors(self) -> np.ndarray:
        """As int8. The product of two is the greater, the more alike their values and places are."""
        angle = self.place * (np.pi / SIDE)
        place = 127 * _PLACE_WEIGHT * np.hstack([np.sin(angle), np.cos(angle)])
        return np.hstack([self.values, np.rint(place).astype(np.int8)])


def copies_among(signatures: np.ndarray) -> np.ndarray:
    """Find the copies within one set of images.

    Args:
        signatures: One for each image.

    Returns:
        Pairs of rows, of shape (pairs, 2). They connect all the copies of an image, but not each with each.
    """
    searching = copy_of = np.arange(len(signatures))
    everything = _Patches.of(signatures, searching)
    pairs, correlations = np.empty((0, 2), int), np.empty(0)
    # An image finds only its closest copy. So those that found one search again, among the images that are
    # not yet connected to them, until none finds any more.
    while len(searching):
        new, correlation = _closest_copies(_Patches.of(signatures, searching), everything, copy_of)
        pairs, correlations = np.concatenate([pairs, new]), np.concatenate([correlations, correlation])
        copy_of = connected(len(signatures), pairs)
        searching = np.flatnonzero(np.isin(copy_of, copy_of[new[:, 0]]))
    is_small = np.bincount(copy_of)[copy_of[pairs[:, 0]]] <= _MOST_LIKELY_COPIES
    return pairs[is_small | (correlations >= _SURE_CORRELATION)]


def copies_between(known: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Find the images of one set that are copies of another set's.

    Args:
        known: The signatures of the images to search among.
        new: Those of the images to look for.

    Returns:
        Pairs of a row of `known` and a row of `new`, of shape (pairs, 2).
    """
    ours, theirs = (_Patches.of(one, np.arange(len(one))) for one in (new, known))
    return _closest_copies(ours, theirs)[0][:, ::-1]


def _closest_copies(
    ours: _Patches, theirs: _Patches, copy_of: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of one of our images and its copy, and their correlations. Equal `copy_of` rules a pair out."""
    with ThreadPoolExecutor(min(cpu_count(), _MOST_THREADS)) as pool, threadpool_limits(1, "blas"):

        def measure(function: Callable[[_Patches, _Patches], np.ndarray], at_once: int) -> np.ndarray:
            parts = [slice(start, start + at_once) for start in range(0, len(ours.image), at_once)]
            return np.concatenate([[], *pool.map(function, map(ours.take, parts), map(theirs.take, parts))])

        own, nearest = _nearest_patches(ours, theirs, copy_of, pool)
        ours, theirs = ours.take(own), theirs.take(nearest)
        support = measure(_support, 1024)
        order = np.lexsort((-support, ours.image))
        best = order[np.unique(ours.image[order], return_index=True)[1]]
        best = best[support[best] >= _LEAST_SUPPORT]
        ours, theirs = ours.take(best), theirs.take(best)
        correlation = measure(_correlation, 64)
    is_copy = correlation >= _LEAST_CORRELATION
    return np.column_stack([ours.image, theirs.image])[is_copy], correlation[is_copy]


def _nearest_patches(
    ours: _Patches, theirs: _Patches, copy_of: np.ndarray | None, pool: ThreadPoolExecutor
) -> tuple[np.ndarray, np.ndarray]:
    """Those of our patches that have a similar one among theirs, and which that is.

    Random projection trees put similar patches into one leaf, so that the work for each stays nearly the same
    however many there are.
    """
    queries, known = ours.vectors(), theirs.vectors()

    def search(leaf: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        own, among = leaf
        products = queries[own].astype(np.float32) @ known[among].astype(np.float32).T
        if copy_of is not None:
            products[copy_of[ours.image[own], None] == copy_of[theirs.image[among]]] = -np.inf
        best = products.argmax(axis=1)
        return among[best], products[np.arange(len(own)), best]

    nearest = np.zeros(len(queries), int)
    highest = np.full(len(queries), 127**2 * (_LEAST_SIMILARITY + 2 * _PLACE_WEIGHT**2))
    found = np.zeros(len(queries), bool)
    rng = np.random.default_rng(0)
    for _ in range(_TREES):
        leaves = list(_leaves(queries, known, rng))
        for (own, _), (best, product) in zip(leaves, pool.map(search, leaves), strict=True):
            better = product > highest[own]
            nearest[own[better]], highest[own[better]], found[own[better]] = (
                best[better],
                product[better],
                True,
            )
        if len(leaves) == 1:  # Then all pairs were tried.
            break
    return np.flatnonzero(found), nearest[found]


def _leaves(
    queries: np.ndarray, known: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split both sets of vectors by the same planes, until few enough pairs lie in each part."""
    depth = max((len(known) // _LEAF).bit_length(), 1)
    planes = np.subtract(*known[rng.integers(len(known), size=(2, depth))], dtype=np.float32)

    def heights(vectors: np.ndarray) -> np.ndarray:
        parts = np.array_split(vectors, len(vectors) // 4096 + 1)  # All at once would need much memory.
        return np.hstack([planes @ part.astype(np.float32).T for part in parts])

    ours, theirs = heights(queries), heights(known)
    pending = [(np.arange(len(queries)), np.arange(len(known)), 0)]
    while pending:
        own, among, level = pending.pop()
        if level < depth and len(own) * len(among) > _LEAF * (len(own) + len(among)):
            half = len(among) // 2
            among = among[np.argpartition(theirs[level, among], half)]
            low = ours[level, own] < theirs[level, among[half]]
            pending += [(own[low], among[:half], level + 1), (own[~low], among[half:], level + 1)]
        else:  # Equal patches all fall on one side, so a leaf can hold any number of ours.
            yield from ((own[start : start + 4 * _LEAF], among) for start in range(0, len(own), 4 * _LEAF))


def _support(ours: _Patches, theirs: _Patches) -> np.ndarray:
    """For each pair of patches, about how many of their images' others agree with its overlay."""

    def spots(patches: _Patches) -> tuple[np.ndarray, np.ndarray]:
        """The spots' patches as unit vectors, and their places as seen from the given patch."""
        values = patches.signatures["patches"][patches.image, len(SQUEEZES) :] / np.float32(127)
        places = (patches.signatures["spots"][patches.image] - np.float32(CENTRE)) @ TURNS[patches.turn]
        return values, ((places - patches.place[:, None]) / patches.squeeze[:, None]).swapaxes(1, 2)

    (our_values, here), (their_values, there) = spots(ours), spots(theirs)
    near = np.abs(here[..., None] - there[..., None, :]) <= 1.5 + _MOST_ZOOM * np.abs(here[..., None])
    similarity = (our_values @ their_values.swapaxes(1, 2) * (near[:, 0] & near[:, 1])).max(axis=2).clip(0)
    own = np.einsum("ij,ij->i", ours.values, theirs.values, dtype=np.float32) / 127**2
    # High powers count only what is very similar. A pair that is nearly identical needs no other support.
    return np.asarray((similarity**4).sum(axis=1) + 2 * own**4 + 3 * own**32)


def _detail(patches: _Patches) -> np.ndarray:
    """The upright images' detail, without the broad areas of one sign that any smooth shape has."""
    bits, turns = np.unpackbits(patches.signatures["detail"][patches.image], axis=2), patches.turn
    for number, turn in enumerate(TURNS):
        own = bits[turns == number] if turn[0, 0] else bits[turns == number].swapaxes(1, 2)
        down, across = turn.sum(axis=0).astype(int)
        bits[turns == number] = own[:, ::down, ::across]
    detail = bits.astype(np.float32)
    return blurred(detail, 1.0) - blurred(detail, 3.0)


def _correlation(ours: _Patches, theirs: _Patches) -> np.ndarray:
    """Of each pair's detail, once Lucas and Kanade's method has fitted each axis's shift and scale."""
    whole, moving = _detail(ours), _detail(theirs)
    inner = slice(1, -1, 2)  # Every other pixel is enough, since the detail is blurred.
    fixed = whole[:, inner, inner]
    down = (whole[:, 2::2, inner] - whole[:, :-2:2, inner]) / 2
    across = (whole[:, inner, 2::2] - whole[:, inner, :-2:2]) / 2
    pixels = np.arange(SIDE, dtype=np.float32) - np.float32(CENTRE)
    # These have a row for each pair and each axis.
    offsets = pixels[inner] - ours.place[..., None]
    shift, scale = theirs.place, theirs.squeeze / ours.squeeze

    def overlay(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their detail at our pixels, and the product of the axes' `weights`, or 0 outside their frame."""
        points = shift[..., None] + scale[..., None] * offsets
        bilinear = np.maximum(1 - np.abs(points[..., None] - pixels), 0)
        inside = (np.abs(points) < CENTRE - 1) * weights
        return bilinear[:, 0] @ moving @ bilinear[:, 1].swapaxes(1, 2), inside[:, 0, :, None] * inside[
            :, 1, None
        ]

    for window in _WINDOWS:
        warped, weights = overlay(np.exp(-0.5 * (offsets / window) ** 2))
        for axis, slopes, onto in (0, down, "nyx,nyx->ny"), (1, across, "nyx,nyx->nx"):
            weighted = weights * slopes
            errors, energies = np.einsum(onto, weighted, fixed - warped), np.einsum(onto, weighted, slopes)
            basis = np.stack([np.ones_like(errors), offsets[:, axis]], axis=1)
            normal = (basis * energies[:, None]) @ basis.swapaxes(1, 2) + np.diag([1e-3, 1])
            step = _STEP * scale[:, axis, None] * np.linalg.solve(normal, basis @ errors[..., None])[..., 0]
            shift[:, axis] += step[:, 0]
            scale[:, axis] += step[:, 1]
    warped, inside = overlay(np.ones_like(offsets))
    fixed, warped = _grain(fixed) * inside[:, 1:-1, 1:-1], _grain(warped) * inside[:, 1:-1, 1:-1]
    spread = np.sqrt(_products(fixed, fixed) * _products(warped, warped))
    correlation = _products(fixed, warped) / np.maximum(spread, _LEAST_VARIANCE * fixed[0].size)
    likely = np.flatnonzero(correlation >= _LEAST_CORRELATION)
    correlation[likely] *= correlation[likely] >= _symmetry(whole[likely]) + _BEYOND_SYMMETRY
    return np.asarray(correlation)


def _grain(detail: np.ndarray) -> np.ndarray:
    """Its finest part, limited so that faint skin has as much say as the lesion's edge."""
    around = detail[:, 2:, 1:-1] + detail[:, :-2, 1:-1] + detail[:, 1:-1, 2:] + detail[:, 1:-1, :-2]
    return np.asarray(np.clip((detail[:, 1:-1, 1:-1] - around / 4) / _FULL_GRAIN, -1, 1))


def _products(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("nyx,nyx->n", one, other))


def _symmetry(detail: np.ndarray) -> np.ndarray:
    """How well each image agrees with a mirror image of itself, at the best shift.

    A drawn disc or ramp agrees with any other as well as with its own mirror image, so a copy must do better.
    """
    inner = detail[:, 4:-4, 4:-4]  # All frames have similar edges.
    spectrum = rfft2(inner, (SIDE, SIDE))
    mirrored = (rfft2(np.flip(inner, axes), (SIDE, SIDE)) for axes in (1, 2, (1, 2)))
    best = np.max([irfft2(spectrum * one.conj()).max(axis=(1, 2)) for one in mirrored], axis=0)
    return np.asarray(best / _products(inner, inner))

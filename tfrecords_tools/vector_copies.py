"""Finding the feature vectors that are copies of one another, under whatever names.

Equal vectors need not be copies: many lesions have the same few clinical grades. So a pair counts only where
its values have so much detail that no two of the vectors should agree by chance.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import rankdata

_ROUNDING = 0.01  # of a column's deviation. Text and float16 keep a value more exactly than this.
_MOST_COLUMNS = 32  # are searched and weighed, and the others only checked
_MOST_COPIES = 4  # of one vector are sought
_FEWEST_DISTINCT = 0.4  # Vectors that are distinct less often describe groups of images.
_NEIGHBOURHOOD = 0.25  # of a deviation on each side, in which values' density is measured
_BY_CHANCE = 0.01  # that any pair at all is false
_PAIRS_AT_ONCE = 1024


def copies_between(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Pairs of a row of `ours` and a row of `theirs` that are one vector, apart from rounding."""
    columns = _telling_columns(ours)
    both = np.concatenate([ours[:, columns], theirs[:, columns]]).astype(float)
    if not (len(columns) and _tell_images_apart(ours[:, columns])):
        return np.empty((0, 2), int)
    both /= both.std(axis=0)
    tree = KDTree(both[: len(ours)])
    distance, nearest = tree.query(both[len(ours) :], _MOST_COPIES, p=np.inf, distance_upper_bound=_ROUNDING)
    pairs = np.column_stack([nearest[np.isfinite(distance)], np.nonzero(np.isfinite(distance))[0]])
    pairs = pairs[_beyond_chance(both, pairs + [0, len(ours)], len(ours) * len(theirs))]
    return pairs[_agree_everywhere(ours, theirs, pairs)]


def have_copies(vectors: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Which of one set's vectors are exact copies of another of them. Equal vectors have equal `digests`."""
    _, first, kind, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    repeated = first[counts > 1]
    if not len(repeated):
        return np.zeros(len(vectors), bool)
    telling = vectors[:, _telling_columns(vectors)].astype(float)
    if not (telling.size and _tell_images_apart(telling)):
        return np.zeros(len(vectors), bool)
    pairs = np.column_stack([repeated, repeated])
    is_copy = _beyond_chance(telling / telling.std(axis=0), pairs, len(vectors) ** 2 // 2)
    is_copy &= _agree_everywhere(vectors, vectors, pairs)
    return np.isin(kind, kind[repeated[is_copy]])


def _telling_columns(vectors: np.ndarray) -> np.ndarray:
    """Those with the most distinct values. Ties go by spread, so that their order decides nothing."""
    distinct = np.array([len(np.unique(column)) for column in vectors.T])
    order = np.lexsort((-vectors.std(axis=0), -distinct))[:_MOST_COLUMNS]
    return np.asarray(order[distinct[order] > 1])


def _tell_images_apart(vectors: np.ndarray) -> bool:
    return len(np.unique(vectors, axis=0)) >= _FEWEST_DISTINCT * len(vectors)


def _beyond_chance(vectors: np.ndarray, pairs: np.ndarray, possible_pairs: int) -> np.ndarray:
    """Which pairs of these standardised vectors agree too well for any of the possible pairs to do so."""
    if not len(pairs):
        return np.zeros(0, bool)
    evidence = np.zeros(len(pairs))
    for column in vectors.T:
        one, other = column[pairs[:, 0]], column[pairs[:, 1]]
        evidence -= np.log(_chance_of_agreeing(np.sort(column), one, np.abs(one - other)))
    # Columns that follow from each other, as a probability and its logit do, are one piece of evidence.
    correlations = np.atleast_2d(np.corrcoef(rankdata(vectors, axis=0), rowvar=False))
    independent_share = vectors.shape[1] / (correlations**2).sum()
    return np.asarray(evidence * independent_share >= np.log(max(possible_pairs, 1) / _BY_CHANCE))


def _chance_of_agreeing(column: np.ndarray, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """That another value of a sorted column lies within its gap of each value."""

    def within(reach: np.ndarray | float) -> np.ndarray:
        return np.searchsorted(column, values + reach, "right") - np.searchsorted(column, values - reach)

    half_step = np.diff(np.unique(column)).min() / 2  # Values that were rounded agree no better than this.
    wide = max(_NEIGHBOURHOOD, half_step)
    expected = within(wide) * np.maximum(gaps, half_step) / wide
    observed = within(gaps) - 2  # The pair itself is among them.
    return np.asarray(np.maximum(expected, observed) / len(column))


def _agree_everywhere(ours: np.ndarray, theirs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A vector of one value, as a failed model gives, is a copy of nothing."""
    allowed, found = _ROUNDING * np.linalg.norm(ours.std(axis=0)), np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        one, other = ours[pairs[part, 0]], theirs[pairs[part, 1]]
        found[part] = (np.linalg.norm(one - other, axis=1) <= allowed) & (np.ptp(one, axis=1) > 0)
    return found

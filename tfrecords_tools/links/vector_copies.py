"""Finding the rows of numbers that are copies of one another: feature vectors, or a table's measurements.

Equal rows need not be copies, since many lesions have the same few clinical grades. So a pair counts only
where its values have so much detail that no two of the rows should agree by chance.
"""

import numpy as np
import pandas as pd
import scipy  # It imports each part on first use, and images need none of these.

from tfrecords_tools.links.groups import NO_PAIRS

_MOST_COLUMNS = 64  # are compared
_SEARCHED_COLUMNS = 32
# Copies may differ by this share of a column's deviation, as after a few decimals of text. Values far from 0
# may differ by the rounding of a 16-bit float, up to a limit.
_ROUNDING, _HALF_PRECISION, _MOST_ROUNDING = 0.05, 2.0**-8, 0.25
_NEIGHBOURS = 4
_FEWEST_DISTINCT = 0.1  # Rows that are distinct less often describe groups of images, such as their clinics.
_NEIGHBOURHOOD = 0.25  # of a deviation on each side, in which values' density is measured
_BY_CHANCE = 0.01  # that any pair at all is false


def telling_columns(numbers: pd.DataFrame) -> pd.DataFrame:
    """Choose the columns by which rows are compared.

    Args:
        numbers: A row for each image, with NaN where a value is unknown.

    Returns:
        Those with the most distinct values. Ties go by spread, so that the columns' order decides nothing.
    """
    distinct = numbers.nunique().to_numpy()
    order = np.lexsort((-numbers.std().to_numpy(), -distinct))[:_MOST_COLUMNS]
    return numbers.iloc[:, order[distinct[order] > 1]].astype(np.float32)


def copies_among(numbers: pd.DataFrame) -> np.ndarray:
    """Find the copies within one set of rows.

    Args:
        numbers: A row for each image.

    Returns:
        Pairs of positions, of shape (pairs, 2). They connect all the copies of a row, but not each with each.
    """
    values = _filled(telling_columns(numbers))
    return _copies(values, len(values), np.arange(len(values)))


def copies_between(known: pd.DataFrame, new: pd.DataFrame) -> np.ndarray:
    """Find the rows of one set that are copies of another set's.

    Args:
        known: The rows to search among, as `telling_columns` gives them.
        new: The rows to look for. The columns that both have are compared.

    Returns:
        Pairs of a position in `known` and a position in `new`, of shape (pairs, 2).
    """
    shared = [name for name in known if name in new]
    values = _filled(pd.concat([known[shared], new[shared]]))
    return _copies(values, len(known), np.arange(len(known), len(values))) - [0, len(known)]


def _filled(numbers: pd.DataFrame) -> np.ndarray:
    return np.asarray(numbers.fillna(numbers.median()).to_numpy(float))


def _copies(values: np.ndarray, known: int, wanted: np.ndarray) -> np.ndarray:
    """Pairs of one of the first `known` rows, and another among `wanted` that equals it but for rounding."""
    if not values.size:
        return NO_PAIRS
    distinct = np.flatnonzero(~pd.DataFrame(values[:known]).duplicated())
    if len(distinct) < _FEWEST_DISTINCT * known:
        return NO_PAIRS
    standardised = values / values.std(axis=0)
    tolerance = np.clip(_HALF_PRECISION * np.abs(standardised).max(axis=0), _ROUNDING, _MOST_ROUNDING)
    searched = (standardised / tolerance)[:, :_SEARCHED_COLUMNS]
    tree = scipy.spatial.KDTree(searched[distinct], leafsize=32, balanced_tree=False)
    distance, nearest = tree.query(
        searched[wanted], _NEIGHBOURS, p=np.inf, distance_upper_bound=1, workers=-1
    )
    found = np.isfinite(distance)
    pairs = np.column_stack([distinct[nearest[found]], wanted[np.nonzero(found)[0]]])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    one, other = pairs.T
    agree = (np.abs(standardised[one] - standardised[other]) <= tolerance).all(axis=1)
    pairs = pairs[agree & (np.ptp(values[one], axis=1) > 0)]  # A failed model gives vectors of one value.
    return pairs[_beyond_chance(standardised, pairs, known * len(wanted))]


def _beyond_chance(vectors: np.ndarray, pairs: np.ndarray, possible_pairs: int) -> np.ndarray:
    """Which pairs of these standardised vectors agree too well for any of the possible pairs to do so."""
    if not len(pairs):
        return np.zeros(0, bool)
    evidence, inexact = np.zeros((2, len(pairs)))
    for column in vectors.T:
        one, other = column[pairs[:, 0]], column[pairs[:, 1]]
        evidence -= np.log(_chance_of_agreeing(np.sort(column), one, np.abs(one - other)))
        inexact += one != other
    # Columns that follow from each other, as a probability and its logit do, are one piece of evidence.
    correlations = np.atleast_2d(np.corrcoef(scipy.stats.rankdata(vectors, axis=0), rowvar=False))
    independent_share = vectors.shape[1] / (correlations**2).sum()
    # Small gaps can multiply to one small chance in many ways, which Fisher's method allows for.
    chance = scipy.special.gammaincc(np.maximum(inexact * independent_share, 1), evidence * independent_share)
    return np.asarray(chance * possible_pairs <= _BY_CHANCE)


def _chance_of_agreeing(column: np.ndarray, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """That another value of a sorted column lies within its gap of each value."""

    def within(reach: np.ndarray | float) -> np.ndarray:
        return np.searchsorted(column, values + reach, "right") - np.searchsorted(column, values - reach)

    half_step = np.diff(np.unique(column)).min() / 2  # Values that were rounded agree no better than this.
    wide = max(_NEIGHBOURHOOD, half_step)
    expected = within(wide) * np.maximum(gaps, half_step) / wide
    observed = within(gaps) - 2  # The pair itself is among them.
    return np.asarray(np.maximum(expected, observed) / len(column))

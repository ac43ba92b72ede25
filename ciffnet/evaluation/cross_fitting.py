"""Cross-fitting: each part of the data is predicted by a fit on the others, never on its own labels."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from ciffnet.evaluation.intervals import patient_numbers
from tfrecords_tools.folds import balanced_split

_PARTS = 5


def parts(rows: pd.DataFrame) -> np.ndarray:
    """Give each row a part: its fold if the folds keep patients whole, and else one of a new split."""
    if _folds_hold_whole_patients(rows):
        return rows["fold"].to_numpy()
    return balanced_split(patient_numbers(rows), rows["label"].to_numpy(), _PARTS, 0)


def _folds_hold_whole_patients(rows: pd.DataFrame) -> bool:
    if "fold" not in rows or rows["fold"].nunique() < 2:
        return False
    return bool(rows.groupby(patient_numbers(rows))["fold"].nunique().max() == 1)


def can_cross_fit(labels: np.ndarray, part: np.ndarray) -> bool:
    """Whether both classes remain, whichever part is held out."""
    return all(len(np.unique(labels[part != one])) >= 2 for one in np.unique(part))


def cross_predict(
    fit_and_predict: Callable[[np.ndarray, np.ndarray], np.ndarray | float], part: np.ndarray
) -> np.ndarray:
    """A value for each row, from a fit that did not see the row's part.

    Args:
        fit_and_predict: Called once for each part with two masks of rows, `training` and `held_out`. It fits
            on the first, and returns a value for each row of the second, or one value for them all.
        part: Each row's part, as `parts` gives it.
    """
    predicted = np.zeros(len(part))
    for one in np.unique(part):
        held_out = part == one
        predicted[held_out] = fit_and_predict(~held_out, held_out)
    return predicted

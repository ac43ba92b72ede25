"""95% intervals from resampling patients, since one patient's lesions are not independent.

Here a patient is a group of linked images, so copies, and images of one lesion, are drawn together too.
`python -m experiments.coverage` simulates how often they hold the truth. docs/results.md has its figures.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtri, stdtrit

Interval = list[float] | None
# No interval is given with fewer patients of either class. With one or two, coverage falls far under 90%.
FEWEST_PATIENTS = 5
_SMALLEST_STRATUM = 10
_RESAMPLES_AT_ONCE = 100
# How many of `share_interval`'s trials one image can be worth. In a plain share it is one trial. Partial AUC
# rests on the lowest fifth of the positives, so an image tells less about it than about AUC.
_MOST_TRIALS_PER_IMAGE = {"pauc": 1, "share": 1}
_USUAL_TRIALS_PER_IMAGE = 4


def patient_numbers(rows: pd.DataFrame) -> np.ndarray:
    """Number each row's `group`, or else its `patient_id`, from 0. These are the units that are resampled."""
    return np.asarray(
        pd.factorize(rows["group" if "group" in rows else "patient_id"].to_numpy(), sort=True)[0]
    )


def patients_of_rarer_class(patient: np.ndarray, positive: np.ndarray) -> int:
    return min(len(np.unique(patient[positive])), len(np.unique(patient[~positive])))


def strata(patient: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """Each patient's fold, or 0 for all where the folds split a patient or are too small to resample."""
    fold_of_patient = np.zeros(patient.max() + 1, dtype=int)
    fold_of_patient[patient] = fold
    patients_are_whole = (fold_of_patient[patient] == fold).all()
    if patients_are_whole and np.bincount(fold_of_patient).min() >= _SMALLEST_STRATUM:
        return fold_of_patient
    return np.zeros_like(fold_of_patient)


def patient_weights(stratum: np.ndarray, resamples: int, seed: int, block: int) -> Iterator[np.ndarray]:
    """How often each patient (a row) is drawn into each resample (a column), `block` resamples at a time."""
    rng = np.random.default_rng(seed)
    # The patients are sorted by stratum, and each is replaced by a draw from their own stratum's range.
    order = np.argsort(stratum, kind="stable")
    sizes = np.bincount(stratum)
    first = np.repeat(sizes.cumsum() - sizes, sizes)
    size = np.repeat(sizes, sizes)
    for start in range(0, resamples, block):
        width = min(block, resamples - start)
        drawn = order[first + (rng.random((width, len(order))) * size).astype(int)]
        cells = drawn * width + np.arange(width)[:, None]
        yield np.bincount(cells.ravel(), minlength=cells.size).reshape(-1, width).astype(float)


def resampled_sums(by_patient: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """Sum over the last axis, which holds the patients: once for the data, and then for each resample."""
    one_stratum = np.zeros(by_patient.shape[-1], int)
    draws = patient_weights(one_stratum, resamples, seed, _RESAMPLES_AT_ONCE)
    sums = [by_patient.sum(axis=-1, keepdims=True), *(by_patient @ weights for weights in draws)]
    return np.concatenate(sums, axis=-1)


def margin(patients: int, *terms: np.ndarray) -> float:
    """Half the interval of a figure that is the sum of these terms' means over seeds.

    Each term has a row for each of its seeds: the value on the data themselves, and then on each resample.
    `patients` counts those of the rarer class, who limit the precision.

    The patients and each term's seeds get Student's interval of their own, and these are added in squares
    (Banerjee's rule). Drawing from a few seeds as from the patients would give far too narrow an interval.
    """
    resampled = np.sum([term[:, 1:].mean(axis=0) for term in terms], axis=0)
    margins = [_student(resampled[~np.isnan(resampled)].std(ddof=1), patients)]
    for term in terms:
        if (seeds := len(term)) > 1:
            margins.append(_student(term[:, 0].std(ddof=1) / math.sqrt(seeds), seeds))
    return math.hypot(*margins)


def _student(standard_error: float, sample_size: int) -> float:
    return float(stdtrit(max(sample_size - 1, 1), 0.975) * standard_error)


def share_interval(share: float, half_width: float, images: int, figure: str = "auc") -> list[float]:
    """Korn and Graubard's interval: Clopper and Pearson's, on as many trials as give that `half_width`.

    A small sample that happens to hold no hard case has resamples that hardly vary. So the trials are
    limited by the `images` of the rarer class, and even a perfect score gets an interval of some width.
    """
    trials = float(_MOST_TRIALS_PER_IMAGE.get(figure, _USUAL_TRIALS_PER_IMAGE) * images)
    share = min(round(share, 12), 1)
    if half_width and 0 < share < 1:
        trials = min(trials, share * (1 - share) * (ndtri(0.975) / half_width) ** 2)
    hits, misses = trials * share, trials * (1 - share)
    return [
        float(betaincinv(hits, misses + 1, 0.025)) if hits else 0.0,
        float(betaincinv(hits + 1, misses, 0.975)) if misses else 1.0,
    ]

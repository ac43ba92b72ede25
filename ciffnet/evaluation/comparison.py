"""Models' figures on the same images, and their differences.

Each fold has its own model and its own calibration, so a pair of images from two folds says nothing about
ranking. A difference in AUC therefore counts only the positive-negative pairs within a fold.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from ciffnet.evaluation import intervals
from ciffnet.evaluation.intervals import FEWEST_PATIENTS, Interval
from ciffnet.evaluation.metrics import LARGEST, MEASURES, Ranking, defined, measures, ordered_pairs, ratio

WITHIN = "auc_within_folds"
WHY_NO_INTERVAL = (
    f"with fewer than {FEWEST_PATIENTS} patients of each class, a 95% interval cannot be trusted to hold the "
    "truth even 90% of the time"
)
_BLOCK_CELLS = 500_000  # Resamples are measured a block at a time, so that memory does not grow with them.


class ClassSize(NamedTuple):
    """The size of the rarer class."""

    patients: int
    images: int


class _Tally:
    """Counts each resample's images by class and level, as one product with the patients' weights."""

    def __init__(self, positive: np.ndarray, patient: np.ndarray, level: np.ndarray, levels: int) -> None:
        self._levels = levels
        cell = np.where(positive, levels + level, level)
        shape = (2 * levels, patient.max() + 1)
        self._images = csr_array((np.ones(len(level)), (cell, patient)), shape=shape)

    def counts(self, weights: np.ndarray) -> np.ndarray:
        """From weights by patient and resample, to counts by class, level and resample."""
        return (self._images @ weights).reshape(2, self._levels, -1)


class Comparison:
    """Any number of models, measured on the same resamples of patients, so that differences are paired.

    `rows` has `label`, `patient_id` and, if there are folds, `fold`. `scores` has each model's scores in
    that order. With fewer than `fewest` patients of either class, intervals are None.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        scores: Mapping[str, ArrayLike],
        resamples: int = 1000,
        seed: int = 0,
        fewest: int = FEWEST_PATIENTS,
    ) -> None:
        self._fewest = fewest
        self._positive = rows["label"].to_numpy() == 1
        self._patient = pd.factorize(rows["patient_id"].to_numpy(), sort=True)[0]
        self._fold = np.unique(rows.get("fold", np.zeros(len(rows))), return_inverse=True)[1]

        folds_with_pairs = np.intersect1d(self._fold[self._positive], self._fold[~self._positive])
        self.pooled_size = self._rarer_class(np.ones(len(rows), bool))
        self.paired_size = self._rarer_class(np.isin(self._fold, folds_with_pairs))

        self._by_fold = _Tally(self._positive, self._patient, self._fold, self._fold.max() + 1)
        self._pooled: dict[str, _Tally] = {}
        self._fold_after_fold: dict[str, _Tally] = {}
        for name, values in scores.items():
            rank = np.unique(np.asarray(values, dtype=float), return_inverse=True)[1]
            self._pooled[name] = self._tally_by(rank)
            # This ranking puts all of fold 0 first, then all of fold 1, and so on.
            self._fold_after_fold[name] = self._tally_by(rank - self._fold * len(rank))

        if self.pooled_size.patients < fewest:
            resamples = 0  # No interval will be given.
        self._values = self._resample(resamples, seed)

    def _rarer_class(self, chosen: np.ndarray) -> ClassSize:
        positives = self._patient[chosen & self._positive]
        negatives = self._patient[chosen & ~self._positive]
        return ClassSize(
            patients=min(len(np.unique(positives)), len(np.unique(negatives))),
            images=min(len(positives), len(negatives)),
        )

    def _tally_by(self, rank: np.ndarray) -> _Tally:
        ranking = Ranking(self._positive, rank)
        return _Tally(self._positive, self._patient, ranking.level, ranking.levels)

    def _resample(self, resamples: int, seed: int) -> dict[str, dict[str, np.ndarray]]:
        """By model and figure, the value on the data themselves, followed by that of each resample."""
        stratum = intervals.strata(self._patient, self._fold)
        # A resample has a weight for each patient, and a tally of about four cells for each positive.
        cells = max(len(stratum), 4 * int(self._positive.sum()))
        draws = intervals.patient_weights(stratum, resamples, seed, block=max(_BLOCK_CELLS // cells, 1))
        blocks = [self._measure(np.ones((len(stratum), 1))), *map(self._measure, draws)]
        values = {}
        for name, figures in blocks[0].items():
            values[name] = {key: np.concatenate([block[name][key] for block in blocks]) for key in figures}
        return values

    def _measure(self, weights: np.ndarray) -> dict[str, dict[str, np.ndarray]]:
        """By model and figure, the value under each column of the patients' `weights`."""
        fold_counts = self._by_fold.counts(weights)
        negatives, positives = fold_counts
        pairs_within_folds = (negatives * positives).sum(axis=0)
        # Ranked fold after fold, a pair from two folds is in order if its positive has the earlier fold,
        # whatever the scores. Taking those pairs away leaves the ordered pairs within folds.
        ordered_across_folds = ordered_pairs(fold_counts) - pairs_within_folds / 2
        found = {}
        for name, pooled in self._pooled.items():
            ordered = ordered_pairs(self._fold_after_fold[name].counts(weights)) - ordered_across_folds
            found[name] = measures(pooled.counts(weights)) | {WITHIN: ratio(ordered, pairs_within_folds)}
        return found

    def figures(self, name: str, keys: tuple[str, ...] = ("auc", WITHIN)) -> dict[str, Any]:
        """The model's value of each key, and its interval as `KEY_ci`."""
        found: dict[str, Any] = {}
        for key in keys:
            values = self._values[name][key]
            size = self.paired_size if key == WITHIN else self.pooled_size
            bounds: Interval = None
            if size.patients >= self._fewest:
                largest = LARGEST.get(key, 1)  # The interval is that of a share of this.
                half_width = intervals.margin(values[1:], size.patients) / largest
                shares = intervals.share_interval(values[0] / largest, half_width, size.images, key)
                bounds = [share * largest for share in shares]
            found |= {key: defined(values[0]), f"{key}_ci": bounds}
        return found

    def gain(self, name: str, over: str) -> dict[str, Any]:
        """One model's `gain` over another in AUC within folds, and its interval `gain_ci`."""
        gains = self._values[name][WITHIN] - self._values[over][WITHIN]
        patients = self.paired_size.patients
        if patients < self._fewest:
            return {"gain": defined(gains[0]), "gain_ci": None}
        gain = float(gains[0])
        half_width = intervals.margin(gains[1:], patients)
        return {"gain": gain, "gain_ci": [max(gain - half_width, -1.0), min(gain + half_width, 1.0)]}


def with_intervals(rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any]:
    """The counts and ranking measures of one model's `score`, each measure with its interval."""
    positives = rows[rows["label"] == 1]
    compared = Comparison(rows, {"model": rows["score"]}, resamples, seed)
    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": len(positives),
        "positive_patients": positives["patient_id"].nunique(),
        **compared.figures("model", (*MEASURES, WITHIN)),
    }

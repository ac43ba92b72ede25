"""Models' figures on the same images, and their differences.

Each fold has its own model and its own calibration, so a pair of images from two folds says nothing about
ranking. A difference in AUC therefore counts only the positive-negative pairs within a fold.
"""

from collections.abc import Callable, Mapping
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
        self._positive = positive = rows["label"].to_numpy() == 1
        self._patient = pd.factorize(rows["patient_id"].to_numpy(), sort=True)[0]
        fold = np.unique(rows.get("fold", np.zeros(len(rows))), return_inverse=True)[1]
        has_pairs = np.isin(fold, np.intersect1d(fold[positive], fold[~positive]))
        self.pooled_size, self.paired_size = self._rarer(np.ones(len(rows), bool)), self._rarer(has_pairs)

        by_fold, pooled, within = self._tally(fold, fold.max() + 1), {}, {}
        for name, values in scores.items():
            rank = np.unique(np.asarray(values, dtype=float), return_inverse=True)[1]
            # The second ranking puts all of fold 0 first, then all of fold 1, and so on.
            one, other = Ranking(positive, rank), Ranking(positive, rank - fold * len(rank))
            pooled[name], within[name] = (self._tally(r.level, r.levels) for r in (one, other))

        stratum = intervals.strata(self._patient, fold)
        block = max(_BLOCK_CELLS // max(len(stratum), 4 * int(positive.sum())), 1)
        enough = self.pooled_size.patients >= fewest
        found: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in scores}

        def measure(weights: np.ndarray) -> None:
            folds = by_fold(weights)
            pairs = (folds[0] * folds[1]).sum(axis=0)
            across_folds = ordered_pairs(folds) - pairs / 2
            for name in scores:
                ordered = ordered_pairs(within[name](weights)) - across_folds
                found[name].append(measures(pooled[name](weights)) | {WITHIN: ratio(ordered, pairs)})

        measure(np.ones((len(stratum), 1)))
        for weights in intervals.patient_weights(stratum, resamples * enough, seed, block):
            measure(weights)
        # Each figure's first value is that of the data themselves, and the rest are the resamples'.
        self._values = {
            name: {key: np.concatenate([one[key] for one in blocks]) for key in blocks[0]}
            for name, blocks in found.items()
        }

    def _rarer(self, chosen: np.ndarray) -> ClassSize:
        classes = [self._patient[chosen & side] for side in (self._positive, ~self._positive)]
        return ClassSize(min(len(np.unique(one)) for one in classes), min(map(len, classes)))

    def _tally(self, level: np.ndarray, levels: int) -> Callable[[np.ndarray], np.ndarray]:
        """A function from patients' weights to the counts of images, by class, level and resample."""
        cells = level + levels * self._positive, self._patient
        images = csr_array((np.ones(len(level)), cells), shape=(2 * levels, self._patient.max() + 1))
        return lambda weights: (images @ weights).reshape(2, levels, -1)

    def figures(self, name: str, keys: tuple[str, ...] = ("auc", WITHIN)) -> dict[str, Any]:
        """The model's value of each key, and its interval as `KEY_ci`."""
        found: dict[str, Any] = {}
        for key in keys:
            values, largest = self._values[name][key], LARGEST.get(key, 1)
            size = self.paired_size if key == WITHIN else self.pooled_size
            bounds: Interval = None
            if size.patients >= self._fewest:
                half_width = intervals.margin(values[1:], size.patients) / largest
                shares = intervals.share_interval(values[0] / largest, half_width, size.images, key)
                bounds = [share * largest for share in shares]
            found |= {key: defined(values[0]), f"{key}_ci": bounds}
        return found

    def gain(self, name: str, over: str) -> dict[str, Any]:
        """One model's `gain` over another in AUC within folds, and its interval `gain_ci`."""
        gains, patients = self._values[name][WITHIN] - self._values[over][WITHIN], self.paired_size.patients
        if patients < self._fewest:
            return {"gain": defined(gains[0]), "gain_ci": None}
        gain, half_width = float(gains[0]), intervals.margin(gains[1:], patients)
        return {"gain": gain, "gain_ci": [max(gain - half_width, -1.0), min(gain + half_width, 1.0)]}


def with_intervals(rows: pd.DataFrame, resamples: int, seed: int) -> dict[str, Any]:
    """The counts and ranking measures of one model's `score`, each measure with its interval."""
    positives = rows[rows["label"] == 1]
    return {
        "images": len(rows),
        "patients": rows["patient_id"].nunique(),
        "positives": len(positives),
        "positive_patients": positives["patient_id"].nunique(),
        **Comparison(rows, {"": rows["score"]}, resamples, seed).figures("", (*MEASURES, WITHIN)),
    }

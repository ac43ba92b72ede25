"""Exact ranking metrics. A metric that one class cannot define is None."""

import numpy as np
from numpy.typing import ArrayLike

LEAST_SENSITIVITY = 0.8  # of ISIC 2024's partial AUC
MEASURES = ("auc", "average_precision", "pauc")
LARGEST = {"pauc": 1 - LEAST_SENSITIVITY}  # The other measures reach 1.


class Ranking:
    """Labels sorted by score once, so that a resample only needs its count of images at each level."""

    def __init__(self, labels: ArrayLike, scores: ArrayLike) -> None:
        self.positive = np.asarray(labels) == 1
        scores = np.asarray(scores, dtype=float)
        # Only the scores of positives bend the curves. Level 2i+1 ties with the i-th highest of them, and
        # the even levels hold the negatives in between.
        steps = np.unique(-scores[self.positive])
        self.level = np.searchsorted(steps, -scores, "left") + np.searchsorted(steps, -scores, "right")
        self.levels = 2 * len(steps) + 1
        cell = np.where(self.positive, self.levels + self.level, self.level)
        self.counts = np.bincount(cell, minlength=2 * self.levels).reshape(2, -1)

    def curve(self) -> tuple[np.ndarray, np.ndarray] | None:
        """False and true positives at each falling threshold, from (0, 0)."""
        false, true = np.concatenate([np.zeros((2, 1)), self.counts.cumsum(axis=1)], axis=1)
        has_both_classes = false[-1] and true[-1]
        return (false, true) if has_both_classes else None

    def measure(self) -> dict[str, float | None]:
        return {name: defined(values[0]) for name, values in measures(self.counts[..., None]).items()}


def measures(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each resample's MEASURES, or NaN. `counts` has images by class, `Ranking`'s level and resample."""
    negatives, positives = counts.sum(axis=1)
    # The ROC curve is a staircase. Each step has an odd level, with the positives `found` there and the
    # negatives `tied` with them, and then an even level, with the negatives `after` them.
    found = counts[1, 1::2]
    tied = counts[0, 1::2]
    after = counts[0, 2::2]
    true_positives = found.cumsum(axis=0)
    false_positives = counts[0, 0] + (tied + after).cumsum(axis=0) - after
    area = (tied * (true_positives - found / 2) + after * true_positives).sum(axis=0)

    # Ties make a step a slope, which rises from `low` to `high` above the least sensitivity.
    high = np.maximum(true_positives - LEAST_SENSITIVITY * positives, 0)
    low = np.maximum(high - found, 0)
    share_above = np.where(found > 0, (high - low) / np.maximum(found, 1), 1)
    area_above = (tied * share_above * (high + low) / 2 + after * high).sum(axis=0)

    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    average_precision = ratio((found * precision).sum(axis=0), positives)
    return {
        "auc": ratio(area, positives * negatives),
        "average_precision": np.where(negatives > 0, average_precision, np.nan),
        "pauc": ratio(area_above, positives * negatives),
    }


def mean_curve(labels: ArrayLike, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """False and true positives along the ROC curve of `scores`, which has a row for each seed.

    The false positives are the seeds' mean at each sensitivity, so the area is their mean AUC.
    """
    each = []
    for own in scores:
        if (curve := Ranking(labels, own).curve()) is None:
            return None
        false, true = curve
        found = np.arange(1, true[-1] + 1)
        after = np.searchsorted(true, found)
        per_positive = (false[after] - false[after - 1]) / (true[after] - true[after - 1])  # 0 but for ties
        reached = false[after - 1] + per_positive * (found - true[after - 1])
        each.append([0, *np.column_stack([reached - per_positive, reached]).ravel(), false[-1]])
    return np.mean(each, axis=0), np.repeat(np.arange(true[-1] + 1), 2)


def ordered_pairs(counts: np.ndarray) -> np.ndarray:
    """The pairs whose positive is on an earlier level than their negative. A tie counts a half."""
    negatives, positives = counts
    return (negatives * (positives.cumsum(axis=0) - positives / 2)).sum(axis=0)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    return Ranking(labels, scores).measure()["auc"]


def confusion(labels: ArrayLike, called: ArrayLike) -> dict[str, float | None]:
    """Accuracy, sensitivity and specificity of yes-or-no calls."""
    positive = np.asarray(labels) == 1
    right = positive == np.asarray(called, dtype=bool)
    among = {"accuracy": right, "sensitivity": right[positive], "specificity": right[~positive]}
    return {name: float(own.mean()) if len(own) else None for name, own in among.items()}


def threshold_for(labels: ArrayLike, scores: ArrayLike, sensitivity: float) -> float | None:
    """The highest threshold at which `score >= threshold` finds that share of the positives."""
    positives = np.sort(np.asarray(scores, dtype=float)[np.asarray(labels) == 1])[::-1]
    if not len(positives):
        return None
    # Rounding can put a whole product just above itself, as in 0.55 × 100, which must not ask for one more.
    needed = max(int(np.ceil(sensitivity * len(positives) - 1e-9)), 1)
    return float(positives[needed - 1])


def shown(value: float | None, digits: int = 3) -> str:
    return "undefined" if value is None else f"{value:z.{digits}f}"

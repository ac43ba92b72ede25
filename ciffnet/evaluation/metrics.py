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
        cell = self.level + self.levels * self.positive
        self.counts = np.bincount(cell, minlength=2 * self.levels).reshape(2, -1)

    def curve(self) -> tuple[np.ndarray, np.ndarray] | None:
        """False and true positives at each falling threshold, from (0, 0)."""
        false, true = np.concatenate([np.zeros((2, 1)), self.counts.cumsum(axis=1)], axis=1)
        return (false, true) if false[-1] and true[-1] else None

    def measure(self) -> dict[str, float | None]:
        return {name: defined(values[0]) for name, values in measures(self.counts[..., None]).items()}


def measures(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each resample's MEASURES, or NaN. `counts` has images by class, `Ranking`'s level and resample."""
    # Each odd level holds positives, and is followed by an even one that holds none.
    tied, after, found = counts[0, 1::2], counts[0, 2::2], counts[1, 1::2]
    false, true = counts[0, 0] + (tied + after).cumsum(axis=0) - after, found.cumsum(axis=0)
    negatives, positives = counts.sum(axis=1)
    high = np.maximum(true - LEAST_SENSITIVITY * positives, 0)
    low = np.maximum(high - found, 0)
    share_above = np.where(found > 0, (high - low) / np.maximum(found, 1), 1)
    area_above = (tied * share_above * (high + low) / 2 + after * high).sum(axis=0)
    precision = true / np.maximum(true + false, 1)
    return {
        "auc": ratio((tied * (true - found / 2) + after * true).sum(axis=0), positives * negatives),
        "average_precision": ratio((found * precision).sum(axis=0), positives * (negatives > 0)),
        "pauc": ratio(area_above, positives * negatives),
    }


def ordered_pairs(counts: np.ndarray) -> np.ndarray:
    """The pairs whose positive is on an earlier level than their negative. A tie counts a half."""
    negatives, positives = counts
    return (negatives * (positives.cumsum(axis=0) - positives / 2)).sum(axis=0)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def defined(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    return Ranking(labels, scores).measure()["auc"]


def confusion(labels: ArrayLike, called: ArrayLike) -> dict[str, float | None]:
    """Accuracy, sensitivity and specificity of yes-or-no calls."""
    positive = np.asarray(labels) == 1
    right = positive == np.asarray(called, dtype=bool)
    parts = {"accuracy": right, "sensitivity": right[positive], "specificity": right[~positive]}
    return {name: float(part.mean()) if len(part) else None for name, part in parts.items()}


def threshold_for(labels: ArrayLike, scores: ArrayLike, sensitivity: float) -> float | None:
    """The highest threshold at which `score >= threshold` finds that share of the positives."""
    positives = np.sort(np.asarray(scores, dtype=float)[np.asarray(labels) == 1])[::-1]
    if not len(positives):
        return None
    return float(positives[max(int(np.ceil(sensitivity * len(positives) - 1e-9)), 1) - 1])


def shown(value: float | None, digits: int = 3) -> str:
    return "undefined" if value is None else f"{value:.{digits}f}"

"""Exact ranking metrics. A metric that one class cannot define is None."""

import numpy as np
from numpy.typing import ArrayLike

LEAST_SENSITIVITY = 0.8  # of ISIC 2024's partial AUC
MEASURES = ("auc", "average_precision", "pauc")


class Ranking:
    """Labels sorted by score once, so that each weighting of the rows, as in a bootstrap, is one pass."""

    def __init__(self, labels: ArrayLike, scores: ArrayLike) -> None:
        self.positive = np.asarray(labels) == 1
        scores = np.asarray(scores, dtype=float)
        # Only the scores of positives bend the curves. Level 2i+1 ties with the i-th highest of them, and
        # the even levels hold the negatives in between.
        steps = np.unique(-scores[self.positive])
        self.level = np.searchsorted(steps, -scores, "left") + np.searchsorted(steps, -scores, "right")
        self.levels = 2 * len(steps) + 1
        self._cell = self.level + self.levels * self.positive

    def curve(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        """False and true positives at each falling threshold, from (0, 0)."""
        counts = np.bincount(self._cell, weights, 2 * self.levels).reshape(2, -1)
        false, true = np.concatenate([np.zeros((2, 1)), counts.cumsum(axis=1)], axis=1)
        return (false, true) if false[-1] and true[-1] else None

    def measure(self, weights: np.ndarray | None = None) -> dict[str, float | None]:
        curve = self.curve(weights)
        if curve is None:
            return dict.fromkeys(MEASURES)
        false, true = curve
        fpr, tpr = false / false[-1], true / true[-1]
        precision = true[1:] / np.maximum(true[1:] + false[1:], np.finfo(float).tiny)
        return {
            "auc": float(np.trapezoid(tpr, fpr)),
            "average_precision": float(np.diff(tpr) @ precision),
            "pauc": _area_above(fpr, tpr, LEAST_SENSITIVITY),
        }


def _area_above(fpr: np.ndarray, tpr: np.ndarray, floor: float) -> float:
    after = int(np.searchsorted(tpr, floor, "right"))
    crossing = np.interp(floor, tpr[after - 1 : after + 1], fpr[after - 1 : after + 1])
    return float(np.trapezoid(np.append(floor, tpr[after:]) - floor, np.append(crossing, fpr[after:])))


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
